"""What a worker hosts: each stage runs one model, and they take turns on the cores."""

"""The models that a server has: their names, what each can do, and which a request means."""

"""The plain reference for every op, run eagerly in PyTorch."""

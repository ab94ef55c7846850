"""Reads a request's body, checks its fields, and refuses what cannot be honoured."""

"""Turns requests into tokens, one planned step at a time."""

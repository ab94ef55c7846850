"""Stretto: a fast, exact inference engine and server."""

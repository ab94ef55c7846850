"""Decides which sequence holds which memory. It touches no array."""

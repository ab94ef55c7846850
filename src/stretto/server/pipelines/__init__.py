"""A pipeline as a chat model."""

"""Presents a GGUF file as the model that it was converted from."""

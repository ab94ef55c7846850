"""Reads a tokenizer and chat templates from a GGUF file's metadata, to give llama.cpp's ids."""

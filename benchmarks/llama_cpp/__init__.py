"""The llama.cpp peer: its build, its model files and its logits."""

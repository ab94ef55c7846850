"""The text side of a request: prompts become token ids, and the engine's updates become outputs."""

"""ONNX Runtime, as a peer for embeddings."""

"""CTranslate2, the peer for encoder-decoder models."""

"""Turns logits into tokens: the persistent batch, logits processors and the sampler."""

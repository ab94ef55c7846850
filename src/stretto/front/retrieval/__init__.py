"""Embeds and scores texts: `inputs` makes their tokens, and `jobs` makes sense of their vectors."""

from stretto.front.retrieval.local import embed, score

__all__ = ["embed", "score"]

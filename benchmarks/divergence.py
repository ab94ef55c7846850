"""Measures how far one model's next-token distributions lie from another's."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

_ROWS_AT_ONCE = 64  # bounds the float64 copies, which are a vocabulary wide


def mean_kl(reference_logits: ArrayLike, logits: ArrayLike) -> float:
    """KL(reference ‖ other) in nats, averaged over the rows of two [tokens, vocabulary] arrays."""
    reference, other = np.asarray(reference_logits), np.asarray(logits)
    if reference.shape != other.shape or reference.ndim != 2 or reference.size == 0:
        raise ValueError(
            f"Both logits must be [tokens, vocabulary], not {reference.shape} and {other.shape}."
        )
    total = 0.0
    for start in range(0, len(reference), _ROWS_AT_ONCE):
        log_p = _log_softmax(reference[start : start + _ROWS_AT_ONCE])
        log_q = _log_softmax(other[start : start + _ROWS_AT_ONCE])
        # A token that the reference rules out adds nothing, whatever the other side gives it.
        gap = np.subtract(log_p, log_q, out=np.zeros_like(log_p), where=~np.isneginf(log_p))
        total += float((np.exp(log_p) * gap).sum())
    return total / len(reference)


def _log_softmax(logits: NDArray[np.floating]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64)
    shifted -= shifted.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted

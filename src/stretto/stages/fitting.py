"""Shortens a context, or an answer, so that every accepted request can finish in the cache."""

import logging
from dataclasses import replace

from stretto.backends.state import BLOCK_TOKENS
from stretto.cache.adapters import CachedAdapter
from stretto.cache.cache import Cache
from stretto.config import format_bytes
from stretto.engine.request import Request
from stretto.errors import ConfigError, ModelError

logger = logging.getLogger("stretto")


def fit_context(asked: int | None, trained: int, cache: Cache) -> int:
    """One sequence of the returned length always fits, so every accepted request can finish."""
    if asked is not None and asked > trained:
        raise ConfigError(f"max_model_len is {asked}, but this model takes at most {trained}.")
    wanted = asked or trained
    longest = cache.longest_sequence(wanted)
    if wanted == longest:
        return wanted
    needed = format_bytes(cache.bytes_for(wanted))
    if longest == 0:
        least = format_bytes(cache.bytes_for(BLOCK_TOKENS))
        raise ConfigError(f"The cache cannot hold one block. Raise cache_memory above {least}.")
    if asked is not None:
        raise ConfigError(
            f"A context of {asked} tokens needs {needed} of cache, and there is room for "
            f"{longest}. Raise cache_memory, or lower max_model_len."
        )
    logger.warning(
        "The context is shortened from %d to %d tokens to fit the cache. "
        "The whole of it needs a cache_memory of %s.",
        wanted,
        longest,
        needed,
    )
    return longest


def fit_beside(adapter: CachedAdapter, request: Request, cache: Cache) -> Request:
    """Clamps the answer to the room that its adapter leaves, or it might never finish."""
    params, tokens = request.params, len(request.prompt_token_ids) + len(request.encoder_token_ids)
    assert params.max_tokens is not None
    room = cache.longest_sequence(tokens + params.max_tokens, adapter.nbytes) - tokens
    if room == params.max_tokens:
        return request
    if room < 1:
        raise ModelError(
            f"The adapter takes {format_bytes(adapter.nbytes)}, and the cache cannot hold it "
            f"beside a prompt of {tokens} tokens. Raise cache_memory."
        )
    return replace(
        request, params=replace(params, max_tokens=room, min_tokens=min(params.min_tokens, room))
    )

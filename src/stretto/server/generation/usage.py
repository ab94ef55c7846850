"""Counts a reply's tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from stretto.front.open_request import OpenRequest
from stretto.front.record import ChoiceRecord
from stretto.outputs import RequestMetrics
from stretto.server.core.exchange import Tokens
from stretto.text.tokenizer import Tokenizer


def usage(metrics: Sequence[RequestMetrics]) -> dict[str, Any]:
    tokens = Tokens.of(metrics)
    return {
        "prompt_tokens": tokens.prompt,
        "completion_tokens": tokens.completion,
        "total_tokens": tokens.prompt + tokens.completion,
        "prompt_tokens_details": {"cached_tokens": tokens.cached},
    }


def reasoning_tokens(request: OpenRequest) -> int:
    """Each choice's tokens, up to the last one of its thinking."""
    return sum(_thought(choice, request.codec.tokenizer) for choice in request.record.choices)


def _thought(choice: ChoiceRecord, tokenizer: Tokenizer) -> int:
    if not (thinking := choice.reasoning.encode()):
        return 0
    spelt = list(map(tokenizer.token_bytes, choice.token_ids))
    end = max(0, b"".join(spelt).find(thinking)) + len(thinking)
    return min(len(spelt), 1 + bisect_left(list(accumulate(map(len, spelt))), end))

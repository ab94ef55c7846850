"""The token budget of a step, which follows measured step time."""

_TARGET_S = 0.15  # the longest that a stream should wait behind other requests' prompts
_LEAST_PROMPT_TOKENS = 32  # smaller chunks are bound by reading the weights, and save no time


class TokenBudget:
    def __init__(self, most_tokens: int) -> None:
        self.most_tokens = most_tokens
        self._tokens_in_target = most_tokens

    def tokens(self, streams: int) -> int:
        """With no stream to keep waiting, a prompt gets the largest chunks."""
        if not streams:
            return self.most_tokens
        return min(self.most_tokens, max(self._tokens_in_target, streams + _LEAST_PROMPT_TOKENS))

    def observe(self, tokens: int, seconds: float) -> None:
        if tokens >= _LEAST_PROMPT_TOKENS and seconds > 0:
            self._tokens_in_target = int(tokens * _TARGET_S / seconds)

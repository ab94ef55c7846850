"""Writes the engine's scores in the three shapes that clients read."""

import codecs
from collections.abc import Sequence
from typing import Any

import msgspec

from stretto.engine.request import TokenScore
from stretto.front.record import RequestRecord
from stretto.text.stream import TextStream
from stretto.text.tokenizer import Tokenizer

_LOWEST = -9999.0  # JSON has no infinity, and this is OpenAI's stand-in


def _encoded(position: object) -> msgspec.Raw:
    """At once, since the collector would hold up the whole server to walk a reply's worth."""
    return msgspec.Raw(msgspec.json.encode(position))


def chat_logprobs(scores: Sequence[TokenScore], tokenizer: Tokenizer) -> dict[str, Any]:
    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        return {
            "token": tokenizer.token_text(token_id),
            "logprob": max(_LOWEST, logprob),
            "bytes": list(tokenizer.token_bytes(token_id)),
        }

    def position(score: TokenScore) -> msgspec.Raw:
        top = list(map(entry, score.top_ids, score.top_logprobs))
        return _encoded(entry(score.token_id, score.logprob) | {"top_logprobs": top})

    return {"content": list(map(position, scores)), "refusal": None}


def prompt_logprobs(
    scores: Sequence[TokenScore], count: int, tokenizer: Tokenizer
) -> list[msgspec.Raw | None]:
    """vLLM's shape: for each position, its token and the `count` likeliest, by id."""

    def entry(token_id: int, logprob: float, rank: int) -> dict[str, Any]:
        text = tokenizer.token_text(token_id)
        return {"logprob": max(_LOWEST, logprob), "rank": rank, "decoded_token": text}

    positions: list[msgspec.Raw | None] = [None]
    for score in scores:
        entries = {score.token_id: entry(score.token_id, score.logprob, score.rank)}
        for rank, token_id in enumerate(score.top_ids[:count]):
            entries.setdefault(token_id, entry(token_id, score.top_logprobs[rank], rank + 1))
        positions.append(_encoded(entries))
    return positions


class CompletionLogprobs:
    """The shape of /v1/completions for one choice, whose text offsets run on across chunks."""

    def __init__(self, tokenizer: Tokenizer, count: int, record: RequestRecord) -> None:
        self._tokenizer = tokenizer
        self._count = count
        self._output = TextStream(
            tokenizer,
            record.request.prompt_token_ids,
            stop=[],
            min_tokens=0,
            skip_special_tokens=record.request.params.skip_special_tokens,
            include_stop_str_in_output=False,
            continues_prompt=record.continues_prompt,
        )
        self._offset = 0
        self._columns = _empty_columns()

    def add_prompt(self, first_id: int, scores: Sequence[TokenScore], text: str) -> None:
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        spell = self._tokenizer.token_bytes
        self._add(first_id, None, None, decode(spell(first_id)))  # nothing before it predicts it
        for score in scores:
            self._add(
                score.token_id, score.logprob, self._top(score), decode(spell(score.token_id))
            )
        self._offset = len(text)

    def add_output(self, scores: Sequence[TokenScore]) -> None:
        for score in scores:
            text = self._output.push(score.token_id)
            self._add(score.token_id, score.logprob, self._top(score), text)

    def take(self) -> dict[str, list[Any]]:
        columns, self._columns = self._columns, _empty_columns()
        return columns

    def _add(
        self, token_id: int, logprob: float | None, top: dict[str, float] | None, text: str
    ) -> None:
        self._columns["tokens"].append(self._name(token_id))
        self._columns["token_logprobs"].append(None if logprob is None else max(_LOWEST, logprob))
        self._columns["top_logprobs"].append(_encoded(top))
        self._columns["text_offset"].append(self._offset)
        self._offset += len(text)

    def _top(self, score: TokenScore) -> dict[str, float]:
        """The likeliest tokens, and as at OpenAI the chosen one, even if it is not among them."""
        pairs = list(zip(score.top_ids, score.top_logprobs, strict=True))[: self._count]
        top: dict[str, float] = {}
        for token_id, logprob in (*pairs, (score.token_id, score.logprob)):
            top.setdefault(self._name(token_id), max(_LOWEST, logprob))
        return top

    def _name(self, token_id: int) -> str:
        """Spells part of a character as OpenAI does, so that no two such tokens share a key."""
        data = self._tokenizer.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _empty_columns() -> dict[str, list[Any]]:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}

"""Describes a request to Python callers, as `RequestOutput`s of the kind that it asked for."""

import time

import numpy as np

from stretto.engine.request import Request, TokenScore
from stretto.errors import RequestError
from stretto.front.open_request import OpenRequest, Piece
from stretto.front.record import ChoiceRecord, RequestRecord
from stretto.front.transfer import describe_state
from stretto.outputs import CompletionOutput, Logprob, RequestOutput
from stretto.params import RequestOutputKind, SamplingParams
from stretto.text.tokenizer import Tokenizer

PromptLogprobs = list[dict[int, Logprob] | None]


class Reporter:
    """Makes one request's outputs. No output changes after it has been returned."""

    def __init__(self, request: OpenRequest) -> None:
        self._request = request
        self._record = request.record
        self._params = request.record.request.params
        # Kept, so that a cumulative stream decodes each token's alternatives once.
        self._logprobs: list[list[dict[int, Logprob]]] = [[] for _ in request.record.choices]
        self._totals = [0.0] * len(request.record.choices)
        self._prompt_logprobs: PromptLogprobs | None = None

    def output(self) -> RequestOutput:
        """With `DELTA`, holds what is new since the last call, however many steps that was."""
        tokenizer = self._request.codec.tokenizer
        pieces = self._request.take()
        for piece in pieces:
            for score in piece.scores:
                self._logprobs[piece.choice].append(name_logprobs(score, tokenizer))
                self._totals[piece.choice] += score.logprob

        is_delta = self._params.output_kind is RequestOutputKind.DELTA
        prompt_logprobs = None if is_delta else self._prompt_logprobs
        if self._prompt_logprobs is None and self._record.prompt_scores is not None:
            named = [name_logprobs(score, tokenizer) for score in self._record.prompt_scores]
            prompt_logprobs = self._prompt_logprobs = [None, *named]

        if not is_delta:
            pieces = [_whole(index, choice) for index, choice in enumerate(self._record.choices)]
        return _describe(self._record, list(map(self._completion, pieces)), prompt_logprobs)

    def _completion(self, piece: Piece) -> CompletionOutput:
        scored = self._params.logprobs is not None
        logprobs = self._logprobs[piece.choice]
        hidden = self._record.choices[piece.choice].hidden_states
        hidden = hidden[len(hidden) - len(piece.token_ids) :]
        return CompletionOutput(
            index=piece.choice,
            text=piece.text,
            token_ids=piece.token_ids,
            cumulative_logprob=self._totals[piece.choice] if scored else None,
            logprobs=logprobs[len(logprobs) - len(piece.token_ids) :] if scored else None,
            finish_reason=piece.finish_reason,
            stop_reason=piece.stop_reason,
            multimodal_output={"hidden_states": np.stack(hidden)} if hidden else {},
            reasoning=piece.reasoning or None,
            tool_calls=piece.tool_calls,
        )


def name_logprobs(score: TokenScore, tokenizer: Tokenizer) -> dict[int, Logprob]:
    """The scored token comes first, then the likeliest ones in order."""
    named = {
        score.token_id: Logprob(score.logprob, score.rank, tokenizer.token_text(score.token_id))
    }
    for rank, (token_id, logprob) in enumerate(zip(score.top_ids, score.top_logprobs, strict=True)):
        if token_id not in named:
            named[token_id] = Logprob(logprob, rank + 1, tokenizer.token_text(token_id))
    return named


def refused_output(client_id: str, error: RequestError) -> RequestOutput:
    """Holds the place of a refused request among the outputs of its batch."""
    now_s = time.monotonic()
    record = RequestRecord(
        request=Request(client_id, [], SamplingParams()),
        client_id=client_id,
        prompt=None,
        continues_prompt=False,
        arrived_at_s=now_s,
        choices=[ChoiceRecord(finish_reason="error")],
        ended_at_s=now_s,
        error=str(error),
    )
    nothing = CompletionOutput(index=0, text="", token_ids=[], finish_reason="error")
    return _describe(record, [nothing], None)


def _whole(index: int, choice: ChoiceRecord) -> Piece:
    return Piece(
        index,
        choice.text,
        choice.token_ids.copy(),
        choice.scores,
        choice.finish_reason,
        choice.stop_reason,
        choice.reasoning,
        choice.tool_calls.copy(),
    )


def _describe(
    record: RequestRecord, outputs: list[CompletionOutput], prompt_logprobs: PromptLogprobs | None
) -> RequestOutput:
    metrics = record.metrics()
    state = describe_state(record.state, record.fingerprint) if record.is_exported else None
    return RequestOutput(
        request_id=record.client_id,
        prompt=record.prompt,
        prompt_token_ids=record.request.prompt_token_ids,
        prompt_logprobs=prompt_logprobs,
        outputs=outputs,
        finished=record.finished,
        status=record.status,
        metrics=metrics,
        num_cached_tokens=metrics.cached_tokens,
        seed=record.seed,
        error=record.error,
        encoder_prompt_token_ids=record.request.encoder_token_ids or None,
        kv_transfer_params=state,
        multimodal_output=dict(record.multimodal_output),
    )

"""Follows one request: the engine's updates go in, and pieces of text come out."""

import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from stretto.engine.request import StepResult, TokenScore, Update
from stretto.front.codec import Codec
from stretto.front.record import ChoiceRecord, RequestRecord
from stretto.outputs import FinishReason, ToolCall
from stretto.text.answer import AnswerParser
from stretto.text.layout import marker_ids
from stretto.text.stream import TextStream

Abort = Callable[[str, int | None], None]  # a stage's `abort`


class Piece(NamedTuple):
    """What one choice has gained since the client was last given any of it."""

    choice: int
    text: str
    token_ids: list[int]
    scores: list[TokenScore]
    finish_reason: FinishReason | None
    stop_reason: int | str | None
    reasoning: str
    tool_calls: list[ToolCall]  # each with the part of its arguments that is new


class OpenRequest:
    """Keeps a record up to date. It holds nothing that cannot be made again from that record."""

    def __init__(self, record: RequestRecord, codec: Codec) -> None:
        self.record = record
        self.codec = codec
        self._streams = [self._new_stream() for _ in record.choices]
        self._parsers = [AnswerParser(record.layout) for _ in record.choices]
        for choice, stream, parser in zip(
            record.choices, self._streams, self._parsers, strict=True
        ):
            parser.push("".join(map(stream.push, choice.token_ids)))

    def apply(self, update: Update, result: StepResult, abort: Abort) -> None:
        """Takes in a step's update, and aborts whatever the stage would go on computing in vain."""
        record, landed_at_s = self.record, result.landed_at_s
        choice = record.choices[update.choice]
        if choice.finish_reason is not None:
            return  # it was in flight when the choice was aborted
        if record.started_at_s is None:
            record.started_at_s = update.started_at_s
        if update.prompt_scores is not None:
            record.prompt_scores = update.prompt_scores
        if arrays := (result.multimodal_outputs or {}).get(update.request_id):
            choice.hidden_states.extend(arrays.pop("hidden_states", ()))
            record.multimodal_output |= arrays
        choice.prefill_tokens = update.prefill_tokens
        choice.cached_tokens = update.cached_tokens
        choice.pauses = update.pauses
        choice.draft_tokens = update.draft_tokens
        choice.accepted_tokens = update.accepted_tokens
        if update.token_ids:
            if choice.first_token_at_s is None:
                choice.first_token_at_s = landed_at_s
            choice.last_token_at_s = landed_at_s
            self._extend(update)
            del choice.hidden_states[len(choice.token_ids) :]

        if update.error is not None:
            record.refused = update.refused
            self.end(update.error)
            abort(update.request_id, None)
        elif update.finish_reason is not None:
            record.is_exported = update.request_id in (result.kv_extracted_req_ids or ())
            self._finish(update.choice, update.finish_reason)
        elif self._streams[update.choice].stop_string is not None:
            self._finish(update.choice, "stop")
            abort(update.request_id, update.choice)

    def end(self, error: str | None = None) -> None:
        """Ends every unfinished choice: as failed if there is an error, else as cancelled."""
        if self.record.finished:
            return
        self.record.error = error
        for index, choice in enumerate(self.record.choices):
            if choice.finish_reason is None:
                self._finish(index, "abort" if error is None else "error")

    def take(self) -> list[Piece]:
        """Returns a piece, which may be empty, of each choice whose end has not been taken."""
        pieces = []
        for index, choice in enumerate(self.record.choices):
            if choice.sent_end:
                continue
            pieces.append(
                Piece(
                    index,
                    choice.text[choice.sent_characters :],
                    choice.token_ids[choice.sent_tokens :],
                    choice.scores[choice.sent_tokens :],
                    choice.finish_reason,
                    choice.stop_reason,
                    choice.reasoning[choice.sent_reasoning :],
                    _take_calls(choice) if choice.tool_calls else [],
                )
            )
            choice.sent_characters = len(choice.text)
            choice.sent_reasoning = len(choice.reasoning)
            choice.sent_tokens = len(choice.token_ids)
            choice.sent_end = choice.finish_reason is not None
        return pieces

    def _extend(self, update: Update) -> None:
        choice = self.record.choices[update.choice]
        stream = self._streams[update.choice]
        last = len(update.token_ids) - 1
        for position, token_id in enumerate(update.token_ids):
            choice.token_ids.append(token_id)
            if update.scores is not None:
                choice.scores.append(update.scores[position])
            if position == last and update.finish_reason == "stop":
                if token_id not in self.codec.end_token_ids:
                    choice.stop_reason = token_id
                return
            self._write(update.choice, stream.push(token_id))
            if stream.stop_string is not None:
                return  # how far the engine ran past a stop string is a matter of timing

    def _write(self, index: int, text: str, is_last: bool = False) -> None:
        choice = self.record.choices[index]
        calls = choice.tool_calls
        for kind, new in self._parsers[index].push(text, is_last):
            if kind == "text":
                choice.text += new
            elif kind == "reasoning":
                choice.reasoning += new
            elif kind == "arguments":
                calls[-1] = replace(calls[-1], arguments=calls[-1].arguments + new)
            else:
                call_id = f"call_{uuid.uuid4().hex[:24]}"
                calls.append(
                    ToolCall(index=len(calls), id=call_id, name=new, arguments="", type=kind)
                )

    def _finish(self, index: int, reason: FinishReason) -> None:
        record = self.record
        choice = record.choices[index]
        stream = self._streams[index]
        self._write(index, stream.flush(), is_last=True)
        choice.finish_reason = reason
        if stream.stop_string is not None:
            choice.finish_reason = "stop"
            choice.stop_reason = stream.stop_string
        if choice.finish_reason == "stop" and self._parsers[index].has_whole_calls:
            choice.finish_reason = "tool_calls"
        if all(other.finish_reason is not None for other in record.choices):
            record.ended_at_s = time.monotonic()

    def _new_stream(self) -> TextStream:
        request, layout = self.record.request, self.record.layout
        return TextStream(
            self.codec.tokenizer,
            request.prompt_token_ids,
            stop=list(request.params.stop or ()),
            min_tokens=request.params.min_tokens,
            skip_special_tokens=request.params.skip_special_tokens,
            include_stop_str_in_output=request.params.include_stop_str_in_output,
            continues_prompt=self.record.continues_prompt,
            kept_ids=frozenset() if layout.is_plain else marker_ids(self.codec.tokenizer),
            may_tidy=request.grammar is None,
            may_strip=not layout.is_structured,
        )


def _take_calls(choice: ChoiceRecord) -> list[ToolCall]:
    sent = choice.sent_arguments
    new = [
        replace(call, arguments=call.arguments[count:])
        for call, count in zip(choice.tool_calls, sent, strict=False)
        if len(call.arguments) > count
    ]
    choice.sent_arguments = [len(call.arguments) for call in choice.tool_calls]
    return new + choice.tool_calls[len(sent) :]

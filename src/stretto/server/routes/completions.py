"""/v1/completions."""

import dataclasses
from typing import Annotated, Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from stretto.errors import RequestError
from stretto.front.async_engine import AsyncEngine
from stretto.front.intake import new_seed
from stretto.front.open_request import OpenRequest, Piece
from stretto.front.prompts import RawPrompt
from stretto.front.record import RequestRecord
from stretto.front.submission import Submission
from stretto.params import MAX_LOGPROBS, SamplingParams
from stretto.server.core.exchange import Exchange
from stretto.server.generation.logprobs import CompletionLogprobs, prompt_logprobs
from stretto.server.generation.params import GenerationBody, read_params, receive_generation
from stretto.server.generation.refusals import refuse_tools, refuse_unsupported
from stretto.server.generation.reply import OpenAIReply, finish_fields
from stretto.server.limits import MOST_SEQUENCES
from stretto.server.reading.fields import (
    Contents,
    Fields,
    read_body,
    split_contents,
)
from stretto.server.reading.unsupported import refuse_listed, unsupported
from stretto.server.router import Router
from stretto.server.sending.delivery import Delivery

router = Router()

_OF_A_CHAT = "it is a field of /v1/chat/completions"
_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_LOGPROBS)]


class CompletionBody(GenerationBody, frozen=True, kw_only=True):
    prompt: Contents
    echo: bool = False
    logprobs: _Count | None = None
    prompt_logprobs: _Count | None = None
    add_special_tokens: bool = True


@router.post("/v1/completions")
async def create_completion(request: Request) -> Response:
    exchange = Exchange.of(request)
    fields = await receive_generation(request)
    body = read_body(fields, CompletionBody)
    client_id = exchange.name("cmpl", body)
    model = await exchange.model(body.model, "generate")
    engine = model.engine
    if body.echo and engine.intake.info.decoder_start_id is not None:
        raise unsupported("echo", True, "an encoder-decoder model does not continue its prompt")

    def prepare() -> list[OpenRequest]:
        params = _read_params(fields, body)  # it may list a whole vocabulary
        seed = new_seed() if params.seed is None else params.seed
        adapter = model.source()
        return [
            engine.intake.open(
                client_id, prompt, _seeded(params, seed, index), body.priority, adapter
            )
            for index, prompt in enumerate(
                _read_prompts(body, params.n, exchange.salt(body.cache_salt))
            )
        ]

    submission = await engine.submit(client_id, prepare, exchange.follow(engine))
    reply = CompletionReply(engine, submission, model.name, body)
    return Delivery(engine, submission, reply, body.stream)


def _read_params(fields: Fields, body: CompletionBody) -> SamplingParams:
    refuse_unsupported(fields)
    refuse_tools(fields, _OF_A_CHAT)
    refuse_listed(fields, {"reasoning_effort": (_OF_A_CHAT, ("none",))})
    if count := fields.get("top_logprobs"):
        raise unsupported("top_logprobs", count, "on this route, logprobs is the count")
    counts = (body.prompt_logprobs, body.logprobs if body.echo else None)
    most = max((count for count in counts if count is not None), default=None)
    return read_params(fields, body, logprobs=body.logprobs, prompt_logprobs=most)


def _read_prompts(body: CompletionBody, n: int, cache_salt: str | None) -> list[RawPrompt]:
    contents = split_contents("prompt", body.prompt) or [[]]  # an empty list is an empty prompt
    if len(contents) * n > MOST_SEQUENCES:
        raise RequestError(
            f"prompt has {len(contents)} entries and n is {n}, but a request may ask for at most "
            f"{MOST_SEQUENCES} choices. Send several requests.",
            "prompt",
        )
    return [RawPrompt(content, cache_salt, body.add_special_tokens) for content in contents]


def _seeded(params: SamplingParams, seed: int, index: int) -> SamplingParams:
    """Each prompt has its own seed, or equal prompts in one request would get equal answers."""
    return dataclasses.replace(params, seed=(seed + index) % 2**64 if index else seed)


class CompletionReply(OpenAIReply):
    OBJECT = CHUNK_OBJECT = "text_completion"
    HAS_NULL_USAGE = False

    def __init__(
        self, engine: AsyncEngine, submission: Submission, model_name: str, body: CompletionBody
    ) -> None:
        super().__init__(engine, submission, model_name, body)
        self._body = body
        self._begun: set[int] = set()
        self._logprobs: dict[int, CompletionLogprobs] = {}

    def new_choices(self) -> list[dict[str, Any]]:
        choices = []
        for number, request in enumerate(self.requests):
            record = request.record
            if self._body.echo and not _has_read_prompt(record):
                continue
            for piece in request.take():
                if piece.text or piece.scores or piece.finish_reason:
                    index = number * len(record.choices) + piece.choice
                    choices.append(self._choice(index, piece, record))
        return choices

    def whole_choices(self) -> list[dict[str, Any]]:
        return self.new_choices()

    def _choice(self, index: int, piece: Piece, record: RequestRecord) -> dict[str, Any]:
        echoed = "" if index in self._begun else self._begin(index, record)
        choice = {
            "index": index,
            "text": echoed + piece.text,
            "logprobs": None,
        } | finish_fields(piece.finish_reason, piece.stop_reason)
        if logprobs := self._logprobs.get(index):
            logprobs.add_output(piece.scores)
            choice["logprobs"] = logprobs.take()
        if (count := self._body.prompt_logprobs) is not None:
            scores = record.prompt_scores or []
            choice["prompt_logprobs"] = prompt_logprobs(scores, count, self.tokenizer)
        return choice

    def _begin(self, index: int, record: RequestRecord) -> str:
        """Prepares for a choice's first chunk, and returns the text to put in front of it."""
        self._begun.add(index)
        token_ids = record.request.prompt_token_ids
        echoed = ""
        if self._body.echo:
            echoed = record.prompt or self.tokenizer.decode(token_ids, skip_special_tokens=False)
        if (count := self._body.logprobs) is not None:
            self._logprobs[index] = CompletionLogprobs(self.tokenizer, count, record)
            if self._body.echo:
                self._logprobs[index].add_prompt(token_ids[0], record.prompt_scores or [], echoed)
        return echoed


def _has_read_prompt(record: RequestRecord) -> bool:
    """The prompt's scores come with choice 0, and every choice's echo needs them."""
    first = record.choices[0]
    return bool(first.token_ids) or first.finish_reason is not None

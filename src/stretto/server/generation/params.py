"""Reads the fields that all routes for generating text share."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from starlette.requests import Request

from stretto.errors import RequestError
from stretto.front.transfer import KEY
from stretto.params import RequestOutputKind, SamplingParams
from stretto.server.generation.response_format import read_response_format
from stretto.server.reading.fields import Fields, receive_fields

# These go to `SamplingParams` as they come, and it checks them. The rest differ on the wire.
PLAIN_PARAMS = {field.name for field in dataclasses.fields(SamplingParams)} - {
    "extra_args",
    "logit_bias",
    "logprobs",
    "output_kind",
}

CAPS = ("max_tokens", "thinking_token_budget")
NO_CAP = -1  # as clients of llama.cpp and vLLM write it


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None


class GenerationBody(msgspec.Struct, frozen=True, kw_only=True):
    """The shared fields, other than those of `PLAIN_PARAMS`."""

    model: str | None = None
    max_completion_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logit_bias: dict[str, float] = {}
    extra_args: dict[str, Any] = {}
    vllm_xargs: dict[str, Any] = {}
    priority: int = 0
    cache_salt: str | None = None
    request_id: str | None = None


async def receive_generation(request: Request) -> Fields:
    """A cap that asks for none is left out, as if it had not been sent."""
    fields = await receive_fields(request)
    for name in CAPS:
        if fields.get(name) == NO_CAP:
            del fields[name]
    return fields


def read_params(fields: Fields, body: GenerationBody, **overrides: Any) -> SamplingParams:
    """`overrides` are the values that the route has read from its own dialect's fields."""
    if body.stream and "prompt_logprobs" in fields:
        raise RequestError(
            "prompt_logprobs cannot be streamed. Leave it out, or set stream to false.",
            "prompt_logprobs",
        )
    if KEY in body.vllm_xargs | body.extra_args:
        raise RequestError(f"extra_args cannot hold {KEY} over HTTP. Leave it out.", "extra_args")
    values = {name: fields[name] for name in PLAIN_PARAMS & fields.keys()} | overrides
    if body.max_completion_tokens is not None:
        values["max_tokens"] = body.max_completion_tokens
    params = SamplingParams(
        **values,
        logit_bias=_read_biases(body.logit_bias),
        extra_args=(body.vllm_xargs | body.extra_args) or None,
        output_kind=RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY,
    )
    if (format := read_response_format(fields.get("response_format"))) is None:
        return params
    if params.structured_outputs is not None:
        raise RequestError(
            "response_format and structured_outputs are both set. Leave one out.", "response_format"
        )
    return dataclasses.replace(params, structured_outputs=format)


def _read_biases(biases: Mapping[str, float]) -> dict[int, float]:
    try:
        return {int(token_id): bias for token_id, bias in biases.items()}
    except ValueError as error:
        raise RequestError(
            f"logit_bias must have token ids as its keys, but is {biases!r:.80}.", "logit_bias"
        ) from error

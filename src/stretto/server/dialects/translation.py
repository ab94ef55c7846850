"""A request of another dialect as the fields of a chat, whose errors go back under its names."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.requests import Request

from stretto.errors import RequestError
from stretto.front.submission import Submission
from stretto.server.core.exchange import Exchange
from stretto.server.generation.chat_body import ChatBody
from stretto.server.generation.chat_request import find_chat_model, submit_chat, tokenize_chat
from stretto.server.reading.fields import Fields, read_body, without_nulls
from stretto.server.reading.unsupported import Refusals
from stretto.server.served.model import ServedModel

_IMAGE_PLACE = re.compile(r"messages\[(\d+)\]\.content\[(\d+)\]")
_OF_A_CHAT = "it is a field of /v1/chat/completions"
# Clients of vLLM send these in any dialect, and each would change the answer.
CHAT_ONLY: Refusals = {
    "n": (_OF_A_CHAT, (1,)),
    "skip_special_tokens": (_OF_A_CHAT, (True,)),
    "include_stop_str_in_output": (_OF_A_CHAT, (False,)),
    "thinking_token_budget": (_OF_A_CHAT, ()),
    **dict.fromkeys(("structured_outputs", "logit_bias"), (_OF_A_CHAT, ({},))),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "stop_token_ids"), (_OF_A_CHAT, ([],))),
}


class SharedBody(msgspec.Struct, frozen=True, kw_only=True):
    """The fields that mean in every dialect what they mean in a chat. Most are extensions."""

    model: str | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    seed: int | None = None
    priority: int | None = None
    cache_salt: str | None = None
    request_id: str | None = None
    extra_args: dict[str, Any] | None = None
    vllm_xargs: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def chat_fields(self, **translated: object) -> Fields:
        shared = {name: getattr(self, name) for name in SharedBody.__struct_fields__}
        return without_nulls(shared | translated)


@dataclass(frozen=True)
class Translation:
    body: SharedBody
    fields: Fields
    names: Mapping[str, str]  # what the dialect calls each field of a chat, where that differs

    async def submit(self, request: Request, id_prefix: str) -> tuple[ServedModel, Submission]:
        client_id = Exchange.of(request).name(id_prefix, self.body)  # before a model has to load
        with self._own_names():
            model = await find_chat_model(request, self.body.model)
            body = read_body(fields := self._fitted(model), ChatBody)
            return model, await submit_chat(request, client_id, model, fields, body)

    async def count(self, request: Request) -> int:
        with self._own_names():
            model = await find_chat_model(request, self.body.model)
            return len(await tokenize_chat(request, model, self._fitted(model)))

    def _fitted(self, model: ServedModel) -> Fields:
        """Coding agents ask every model to think, so one that cannot is not refused."""
        if model.engine.intake.codec.template.thinking is not None:
            return self.fields
        return without_nulls(self.fields | {"reasoning_effort": None})

    @contextmanager
    def _own_names(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            param = error.param and self.names.get(error.param, error.param)
            raise RequestError(self._reword(error), param, error.code) from error

    def _reword(self, error: RequestError) -> str:
        message = str(error)
        if _IMAGE_PLACE.search(message):
            return _IMAGE_PLACE.sub(self._place, message, count=1)
        for name, own in self.names.items():
            if name == error.param or "_" in name:  # "stop" and "messages" are also plain words
                message = re.sub(rf"(?<!these )(?<!user )(?<!The )\b{name}\b", own, message)
        return message

    def _place(self, found: re.Match[str]) -> str:
        try:
            return str(self.fields["messages"][int(found[1])]["content"][int(found[2])]["where"])
        except LookupError:  # the client's own text, quoted
            return found[0]

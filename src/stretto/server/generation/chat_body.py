"""The body of a request for a chat completion, whether a model or a pipeline answers it."""

from typing import Annotated, Any, Literal

import msgspec

from stretto.errors import RequestError
from stretto.params import MAX_LOGPROBS, SamplingParams
from stretto.server.generation.params import GenerationBody, read_params
from stretto.server.generation.refusals import refuse_unsupported
from stretto.server.reading.fields import Fields
from stretto.server.reading.unsupported import Refusals, refuse_listed, unsupported
from stretto.text.chat import ChatTemplate
from stretto.text.effort import effort_variables

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# Beside `messages`, the fields that a prompt's tokens depend on.
PROMPT_FIELDS = (
    *("add_generation_prompt", "continue_final_message", "chat_template_kwargs"),
    *("tools", "tool_choice", "parallel_tool_calls", "reasoning_effort"),
)
# The tokens that each effort may think for. Those that are not listed have no limit.
_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}
_OF_A_COMPLETION = "it is a field of /v1/completions"
_UNSUPPORTED: Refusals = {
    "echo": (_OF_A_COMPLETION, (False,)),
    "add_special_tokens": (_OF_A_COMPLETION, (False,)),
    "include_reasoning": ("thinking is always returned, apart from the content", (True,)),
}


class ChatBody(GenerationBody, frozen=True, kw_only=True):
    messages: list[Any]  # the chat template checks them
    logprobs: bool = False
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=MAX_LOGPROBS)] = 0
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    tools: list[Any] | None = None  # these two are checked with the messages
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None


def read_template_kwargs(body: ChatBody, template: ChatTemplate) -> dict[str, Any] | None:
    """`chat_template_kwargs`, with what `reasoning_effort` asks of the template."""
    if (effort := body.reasoning_effort) is None:
        return body.chat_template_kwargs
    if effort != "none" and template.thinking is None:
        raise unsupported("reasoning_effort", effort, "this model's chat template has no thinking")
    return effort_variables(effort, template.efforts) | (body.chat_template_kwargs or {})


def read_chat_params(fields: Fields, body: ChatBody) -> SamplingParams:
    refuse_unsupported(fields)
    refuse_listed(fields, _UNSUPPORTED)
    if body.top_logprobs and not body.logprobs:
        raise RequestError(
            f"top_logprobs is {body.top_logprobs}, but logprobs is off. Set logprobs to true.",
            "top_logprobs",
        )
    return read_params(
        fields,
        body,
        logprobs=body.top_logprobs if body.logprobs else None,
        thinking_token_budget=fields.get(
            "thinking_token_budget", _BUDGETS.get(body.reasoning_effort or "")
        ),
    )

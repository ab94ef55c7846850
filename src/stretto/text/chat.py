"""Turns a chat into a prompt, with the model's own template."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from stretto.errors import ConfigError, ModelError, RequestError
from stretto.text.calls.briefing import with_briefing, with_tool_list
from stretto.text.calls.formats import FORMATS, HERMES, recognise_format
from stretto.text.control import ControlGuard, new_mark
from stretto.text.effort import EFFORTS, effort_variables
from stretto.text.habits import Habits
from stretto.text.markup import ImageMarkup
from stretto.text.messages import Message, map_strings, read_messages
from stretto.text.parts import IMAGE_MARK, ImagePart
from stretto.text.source import TextSource
from stretto.text.templates import DEFAULT, TOOL_USE, is_jinja, read_override
from stretto.text.thinking import recognise_thinking
from stretto.text.tokenizer import Tokenizer, check_prompt_size, starting_with, well_formed

logger = logging.getLogger("stretto")

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")
_TOOL_VARIABLES = ("tools", "xml_tools")  # the second is in the first templates of SmolLM3
_UNSET = {"tools": None, "documents": None, "add_generation_prompt": False}

_ABSENT = "This model has no chat template."

# Returns the text that replaces each image's marker, or refuses the images.
ShowImages = Callable[[Sequence[ImagePart]], list[str]]


class ChatTemplate:
    """Safe to share between threads."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        sources: Mapping[str, str],
        trust_control_tokens: bool = False,
        markup: ImageMarkup | None = None,
        why_none: str = _ABSENT,
    ) -> None:
        """Compiles `sources`, the templates by name. Without one, chats get `why_none`."""
        self._templates: dict[str, _Template] = {}
        for name in filter(sources.__contains__, (DEFAULT, TOOL_USE)):
            try:
                self._templates[name] = _Template(
                    sources[name], tokenizer, trust_control_tokens, markup
                )
            except ModelError as error:
                if DEFAULT not in self._templates:
                    raise
                logger.warning("The chat template %s is left out. %s", name, error)
        self._why_none = why_none
        self.sources = dict(sources)
        self.thinking = recognise_thinking(sources.get(DEFAULT, ""))
        for_tools = self._templates.get(self._name(has_tools=True))
        self.call_format = (for_tools and for_tools.call_format) or HERMES
        default, known = self._templates.get(DEFAULT), self.thinking and self.thinking.efforts
        self.efforts = known or (default.efforts if default else EFFORTS)

    @property
    def is_absent(self) -> bool:
        """False for a template that is there but broken: the model still expects a chat."""
        return DEFAULT not in self._templates and self._why_none == _ABSENT

    @classmethod
    def load(
        cls,
        model: TextSource,
        tokenizer: Tokenizer,
        override: str | None = None,
        trust_control_tokens: bool = False,
        markup: ImageMarkup | None = None,
    ) -> Self:
        """A model whose own template is missing or broken still loads, and serves raw prompts."""
        try:
            sources = model.templates() if override is None else read_override(override)
            return cls(tokenizer, sources, trust_control_tokens, markup)
        except ModelError as error:
            if override is not None:
                raise ConfigError(f"--chat-template cannot be used. {error}") from error
            return cls(tokenizer, {}, why_none=f"This model's chat template is broken. {error}")

    def encode(
        self,
        messages: object,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: object = None,
        show_images: ShowImages | None = None,
    ) -> tuple[str, list[int]]:
        """Checks the arguments, and returns the prompt's text and its token ids.

        `continue_final_message` ends the prompt with that message's last character, whatever
        `add_generation_prompt` says. The text keeps one marker for each image.
        """
        chat, images = read_messages(messages)
        check_prompt_size(sum(len(message["content"]) for message in chat), "messages")
        variables = _read_variables(chat_template_kwargs)
        template = self._choose(has_tools=bool(tools))
        variables["tools"] = tools or None
        variables["add_generation_prompt"] = add_generation_prompt and not continue_final_message
        if images and show_images is None:
            raise images[0].refuse("is an image, but only text is taken here. Remove it.")
        shown = show_images(images) if images and show_images else []
        return template.encode(chat, variables, continue_final_message, shown)

    def _name(self, has_tools: bool) -> str:
        made_for_tools = self._templates.get(TOOL_USE) if has_tools else None
        return TOOL_USE if made_for_tools and made_for_tools.call_format else DEFAULT

    def _choose(self, has_tools: bool) -> "_Template":
        name = self._name(has_tools)
        if name not in self._templates:
            raise RequestError(
                f"{self._why_none} Give one with --chat-template, or send a raw prompt.",
                param="messages",
            )
        return self._templates[name]


class _Template:
    """One compiled template, with what it expects and the tokens that it keeps for itself."""

    def __init__(
        self,
        source: str,
        tokenizer: Tokenizer,
        trust_control_tokens: bool,
        markup: ImageMarkup | None,
    ) -> None:
        from jinja2 import TemplateSyntaxError

        from stretto.text.jinja import compile_template

        if not is_jinja(source):  # such as an empty file, or the name of one of llama.cpp's own
            raise ModelError(f"It is {source!r:.80}, which is not Jinja.")
        try:
            self._template, names = compile_template(source)
        except (TemplateSyntaxError, SyntaxError) as error:
            raise ModelError(f"Line {error.lineno} is not valid Jinja ({error}).") from error
        self._tools_variable = next((name for name in _TOOL_VARIABLES if name in names), None)
        format = recognise_format(source)
        is_told = self._tools_variable or format == FORMATS["phi4-mini"]
        self.call_format = format if is_told else None
        self._named_tokens = tokenizer.named_tokens
        self._start = tokenizer.conventions.before_chat
        self._markup = markup
        habits = Habits.probe(source, self._render_probe)
        self._habits = replace(habits, call_format=self.call_format or HERMES)
        reads_effort = "reasoning_effort" in names
        self.efforts = tuple(filter(self._takes_effort, EFFORTS)) if reads_effort else EFFORTS
        control_ids = () if trust_control_tokens else self._control_ids(tokenizer, source)
        self._guard = ControlGuard(tokenizer, control_ids)
        self._end_mark = new_mark()

    def encode(
        self, chat: list[Message], variables: dict[str, Any], continues: bool, images: list[str]
    ) -> tuple[str, list[int]]:
        chat = self._marked(chat, "messages")
        variables = {
            name: self._marked(value, "tools" if name == "tools" else "chat_template_kwargs")
            for name, value in variables.items()
        }
        habits = self._habits
        if tools := variables.pop("tools"):
            if self.call_format is None:
                chat, habits = with_briefing(chat, tools), habits.for_briefing()
            elif self._tools_variable is None:
                chat = with_tool_list(chat, tools)
            else:
                variables[self._tools_variable] = tools
        chat = habits.fit(
            self._with_end_mark(chat) if continues else chat,
            self._markup.written if self._markup else "",
        )
        try:
            text = well_formed(self._render(chat, variables))
        except Exception as error:  # a template is a program, and can fail in any way
            reason = well_formed(self._guard.unmark(str(error))).replace(self._end_mark, "")
            hint = " (It may take images only in user messages.)" if images else ""
            raise RequestError(
                f"The model's chat template refused these messages: {reason:.500}{hint}", "messages"
            ) from error
        if continues:
            text, found, _ = text.rpartition(self._end_mark)
            if not found:
                raise _cannot_continue("the chat template leaves out the last message's text")
            text = text.replace(self._end_mark, "")
        check_prompt_size(len(text), "messages")  # now with its tools, calls and thinking
        _, ids = self._guard.encode(self._with_images(text, images))
        return self._guard.unmark(text), starting_with(self._start, ids)

    def _with_images(self, marked: str, images: list[str]) -> str:
        if self._markup is None:
            return marked
        if (markers := marked.count(self._markup.marker)) != len(images):
            raise _misplaced_images(self._markup.marker, markers, len(images))
        return self._markup.expand(marked, images)

    def _render(self, chat: list[Message], variables: Mapping[str, Any]) -> str:
        return self._template.render(
            {**_UNSET, **self._named_tokens, **variables, "messages": chat}
        )

    def _render_probe(self, chat: list[Message], **variables: Any) -> str:
        try:
            return self._render(chat, variables)
        except TypeError:  # a template made for tools loops over them unasked
            return self._render(chat, variables | {"tools": []})

    def _takes_effort(self, effort: str) -> bool:
        render = partial(self._render_probe, **effort_variables(effort))
        return self._habits.attempt(render, [{"role": "user", "content": "."}]) is not None

    def _marked(self, value: Any, param: str) -> Any:
        def mark(text: str) -> str:
            # A template may take the images out, and put the texts between them side by side.
            return IMAGE_MARK.join(map(self._guard.mark, well_formed(text).split(IMAGE_MARK)))

        return map_strings(value, mark, param)

    def _with_end_mark(self, chat: list[Message]) -> list[Message]:
        """The mark shows where to cut, and keeps a template from trimming the space before it."""
        *earlier, last = chat
        if "tool_calls" in last:
            raise _cannot_continue("the last message has tool calls")
        return [*earlier, last | {"content": last["content"] + self._end_mark}]

    def _control_ids(self, tokenizer: Tokenizer, source: str) -> frozenset[int]:
        """The special tokens, and any markers that the vocabulary does not flag as such."""
        chat = [{"role": role, "content": "."} for role in ("user", "assistant", "user")]
        frame = self._habits.attempt(self._render_probe, chat) or ""
        frame += "".join(self._markup.controls) if self._markup else ""
        # A GGUF file leaves the flag off those that llama.cpp parses, such as Gemma 4's quote.
        frame += "".join(re.findall(r"<\|[^<>]+>|<[^<>]+\|>", source))
        declared = tokenizer.special_token_ids | tokenizer.conventions.control_token_ids
        return declared | {
            token_id
            for token_id, token in tokenizer.added_tokens.items()
            if token.content.startswith(("<", "["))
            and token.content in frame
            and "think" not in token.content  # templates look for these in an assistant's text
        }


def _cannot_continue(reason: str) -> RequestError:
    return RequestError(
        f"continue_final_message cannot be honoured, because {reason}. Leave it out.",
        param="continue_final_message",
    )


def _misplaced_images(marker: str, markers: int, images: int) -> RequestError:
    if markers < images:
        remedy = "The chat template leaves some out: put them in user messages"
    else:
        remedy = "A message or the chat template writes too many: take them out"
    return RequestError(
        f"The messages hold {images} image(s), but their prompt has {markers} {marker} marker(s). "
        f"{remedy}, or give another template with --chat-template.",
        param="messages",
    )


def _read_variables(kwargs: object) -> dict[str, Any]:
    param = "chat_template_kwargs"
    if kwargs is None:
        return {}
    if not isinstance(kwargs, Mapping):
        raise RequestError(f"{param} must be an object, but is {kwargs!r:.80}.", param=param)
    for name in _OWN_VARIABLES:
        if name in kwargs:
            raise RequestError(
                f"{param} may not set {name}. Send it as its own field.", param=param
            )
    return dict(kwargs)

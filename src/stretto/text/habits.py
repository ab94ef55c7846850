"""Finds what a chat template can render by trying it, and fits messages to that.

Templates meet a message that they do not expect by raising, by dropping it or by moving it, and
their source does not say which.
"""

import hashlib
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from stretto.text.calls.briefing import as_response
from stretto.text.calls.formats import HERMES, CallFormat
from stretto.text.calls.notation import as_json
from stretto.text.messages import REASONING_KEYS, Message
from stretto.text.parts import IMAGE_MARK, as_parts

Render = Callable[[list[Message]], str]

_SYSTEM_ROLES = ("system", "developer")
_PROBE_WORD = re.compile(r"probe\d")
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


@dataclass(frozen=True)
class Habits:
    """What one template expects. With the defaults, messages reach it as they are."""

    wants_parts: bool = False  # content as a list, never a string
    takes_parts: bool = True
    results_take_parts: bool = True
    knows_developer: bool = True
    takes_system: bool = True
    shows_first_system: bool = True
    shows_later_systems: bool = True  # each in its place
    shows_calls: bool = True
    call_format: CallFormat = HERMES  # in which calls are written for it, if it shows none
    takes_several_calls: bool = True  # in one message
    takes_text_with_calls: bool = True  # beside their thinking, and before their results
    wants_null_content: bool = False  # beside calls
    wants_string_arguments: bool = False
    wants_short_ids: bool = False  # nine letters and digits, in Mistral's templates
    shows_results: bool = True

    @classmethod
    def probe(cls, source: str, render: Render) -> Self:
        habits = cls(knows_developer=re.search(r"""['"]developer['"]""", source) is not None)
        if not habits._shows(render, _chat("user")):
            habits = replace(habits, wants_parts=True)
            if not habits._shows(render, _chat("user")):
                return cls(knows_developer=habits.knows_developer, takes_parts=False)

        if not habits._shows(render, _chat("developer", "user", "assistant", "user")):
            habits = replace(habits, knows_developer=False)
        # A template that refuses system messages outright is left to say so.
        first = habits.attempt(render, _chat("system", "user"))
        later = _chat("system", "system", "user", "assistant", "system", "user")
        habits = replace(
            habits,
            takes_system=first is not None,
            shows_first_system=first is None or "probe0" in first,
            shows_later_systems=habits._shows(render, later),
        )._probe_calls(render)
        result = habits.attempt(render, _tool_chat())
        habits = replace(habits, shows_results=result is not None and "probe3" in result)
        return habits._probe_text_with_calls(render)._probe_parts(render)

    def for_briefing(self) -> Self:
        """For tools that are described in a system message, whose calls and results are text."""
        shows_system = self.takes_system and self.shows_first_system
        return replace(
            self, shows_first_system=shows_system, shows_calls=False, shows_results=False
        )

    def fit(self, messages: list[Message], image_text: str = "") -> list[Message]:
        """Rewrites `messages` so that the template shows all of their text.

        `image_text` stands for an image where the template takes only strings.
        """
        if not self.knows_developer:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if self.shows_calls and not self.takes_text_with_calls:
            messages = _text_as_thinking(messages)
        if self.shows_calls and not self.takes_several_calls:
            messages = _one_call_each(messages)
        if self.wants_short_ids:
            messages = [_with_short_ids(message) for message in messages]
        messages = [self._fit_calls(m) if "tool_calls" in m else m for m in messages]
        if not self.shows_later_systems:
            leading = list(itertools.takewhile(lambda m: m["role"] in _SYSTEM_ROLES, messages))
            rest = messages[len(leading) :]
            if leading and self.shows_first_system:
                messages = [_join(leading), *_give_to_user(rest, _SYSTEM_ROLES)]
            else:
                messages = _give_to_user(messages, _SYSTEM_ROLES)
        if not self.shows_results:
            messages = [
                m | {"content": as_response(m["content"])} if m["role"] == "tool" else m
                for m in messages
            ]
            messages = _give_to_user(messages, ("tool",))
        return [self._fit_content(message, image_text) for message in messages]

    def attempt(self, render: Render, messages: list[Message]) -> str | None:
        """The rendered chat, or `None` if the template raises."""
        try:
            return render(self.fit(messages))
        except Exception:  # a template is a program, and can fail in any way
            return None

    def _shows(self, render: Render, chat: list[Message]) -> bool:
        text = self.attempt(render, chat) or ""
        in_order = _PROBE_WORD.findall(text) == [message["content"] for message in chat]
        return in_order and not _has_python_repr(text)

    def _probe_calls(self, render: Render) -> Self:
        for short, null, string in itertools.product((False, True), repeat=3):
            habits = replace(
                self, wants_short_ids=short, wants_null_content=null, wants_string_arguments=string
            )
            text = habits.attempt(render, _tool_chat()[:2]) or ""
            if "probe2" in text and not _has_python_repr(text):
                user, turn, _ = _tool_chat()
                twice = habits.attempt(
                    render, [user, turn | {"tool_calls": turn["tool_calls"] * 2}]
                )
                return replace(habits, takes_several_calls=(twice or "").count("probe2") > 1)
        return replace(self, shows_calls=False)

    def _probe_text_with_calls(self, render: Render) -> Self:
        """gpt-oss's refuses it beside thinking. Gemma 4's puts it last, and then ends the turn."""
        user, turn, result = _tool_chat()
        turn |= dict.fromkeys(REASONING_KEYS, "probe4")
        if "probe4" not in (self.attempt(render, [user, turn, result]) or ""):
            return self
        text = self.attempt(render, [user, turn | {"content": "probe5"}, result]) or ""
        return replace(self, takes_text_with_calls=0 <= text.find("probe5") < text.find("probe3"))

    def _probe_parts(self, render: Render) -> Self:
        in_parts = replace(self, wants_parts=True)
        *turns, last = _tool_chat()
        result = in_parts.attempt(render, [*turns, last]) or ""
        pictured = in_parts.attempt(render, [*turns, last | {"content": f"probe3{IMAGE_MARK}"}])
        shows_text = "probe3" in result and ": 'probe3'" not in result
        return replace(
            self,
            takes_parts=in_parts._shows(render, _chat("user")),
            results_take_parts=shows_text and pictured != result,
        )

    def _fit_content(self, message: Message, image_text: str) -> Message:
        content = message["content"]
        if not content and "tool_calls" in message:
            return message
        takes_parts = self.results_take_parts if message["role"] == "tool" else self.takes_parts
        if self.wants_parts or (takes_parts and IMAGE_MARK in content):
            return message | {"content": as_parts(content)}
        return message | {"content": content.replace(IMAGE_MARK, image_text)}

    def _fit_calls(self, message: Message) -> Message:
        message = dict(message)
        if not self.shows_calls:
            calls = self.call_format.write(call["function"] for call in message.pop("tool_calls"))
            message["content"] = "\n".join(filter(None, [message["content"], calls]))
            return message
        if self.wants_null_content:
            message["content"] = message["content"] or None
        if self.wants_string_arguments:
            message["tool_calls"] = [
                call | {"function": function | {"arguments": as_json(function["arguments"])}}
                for call in message["tool_calls"]
                for function in [call["function"]]
            ]
        return message


def _give_to_user(messages: list[Message], roles: tuple[str, ...]) -> list[Message]:
    """Moves the text of messages with `roles` into the user's turn at the same place.

    Turns still alternate, and the text before that place is unchanged, so it stays cached.
    """
    fitted: list[Message] = []
    for is_users, group in itertools.groupby(messages, lambda m: m["role"] in ("user", *roles)):
        run = list(group)
        if not is_users or all(message["role"] == "user" for message in run):
            fitted += run
        elif fitted and fitted[-1]["role"] == "tool" and all(m["role"] in roles for m in run):
            fitted[-1] = _join([fitted[-1], *run])  # strict templates allow no user turn here
        else:
            fitted.append({"role": "user", "content": _join(run)["content"]})
    return fitted


def _text_as_thinking(messages: list[Message]) -> list[Message]:
    """Leaves no calls with both. Before the user's last message, it is the thinking that goes."""
    last_user = max((i for i, m in enumerate(messages) if m["role"] == "user"), default=-1)
    fitted = list(messages)
    for index, message in enumerate(messages):
        if "tool_calls" not in message or not message["content"]:
            continue
        if index < last_user:
            fitted[index] = {key: message[key] for key in message if key not in REASONING_KEYS}
        else:
            thinking = "\n\n".join(
                map(str, filter(None, map(message.get, ("thinking", "content"))))
            )
            fitted[index] = message | dict.fromkeys(REASONING_KEYS, thinking) | {"content": ""}
    return fitted


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Gives each call a turn of its own, followed by its result."""
    fitted: list[Message] = []
    waiting: list[Message] = []  # turns whose results have not come
    for message in messages:
        if message["role"] != "tool":
            fitted += waiting
            waiting = []
        elif waiting:
            ids = [turn["tool_calls"][0].get("id") for turn in waiting]
            own = message.get("tool_call_id")
            fitted.append(waiting.pop(ids.index(own) if own in ids else 0))
        if len(calls := message.get("tool_calls", ())) > 1:
            bare = {"role": "assistant", "content": ""}
            waiting = [(bare if i else message) | {"tool_calls": [c]} for i, c in enumerate(calls)]
        else:
            fitted.append(message)
    return fitted + waiting


def _with_short_ids(message: Message) -> Message:
    def shorten(call_id: object) -> str:
        text = str(call_id)
        return text if _SHORT_ID.fullmatch(text) else hashlib.sha256(text.encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": shorten(message.get("tool_call_id"))}
    calls = [call | {"id": shorten(call.get("id"))} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _join(messages: list[Message]) -> Message:
    return messages[0] | {"content": "\n\n".join(message["content"] for message in messages)}


def _has_python_repr(text: str) -> bool:
    """Whether the template printed a dict or a list where it expected a string."""
    return re.search(r": 'probe\d'", text) is not None


def _chat(*roles: str) -> list[Message]:
    return [{"role": role, "content": f"probe{i}"} for i, role in enumerate(roles)]


def _tool_chat() -> list[Message]:
    function = {"name": "probe1", "arguments": {"key": "probe2"}}
    call = {"id": "call_1", "type": "function", "function": function}
    return [
        *_chat("user"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "probe3", "tool_call_id": "call_1", "name": "probe1"},
    ]

"""What a model can be asked for, what it reads and what it gives."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

from stretto.front.tasks import Use

Modality = Literal["text", "image", "audio"]

_MODALITIES: tuple[Modality, ...] = ("text", "image", "audio")
_GIVES: dict[Use, Modality] = {
    "generate": "text",
    "transcribe": "text",
    "speak": "audio",
    "diffuse": "image",
}


@dataclass(frozen=True)
class Abilities:
    tasks: tuple[Use, ...]  # the one that it is made for comes first
    inputs: tuple[Modality, ...]
    outputs: tuple[Modality, ...]  # a vector or a score is none of these

    @classmethod
    def of_tokens(cls, tasks: tuple[Use, ...], chats: bool, sees: bool) -> Self:
        takes = ["audio" if "transcribe" in tasks else "text", *(["image"] if sees else [])]
        if chats and tasks[0] == "generate":
            tasks = ("generate", "chat", *tasks[1:])
        return cls.of(tasks, takes)

    @classmethod
    def of(
        cls, tasks: tuple[Use, ...], takes: Iterable[str], gives: Iterable[str] | None = None
    ) -> Self:
        """By default, it gives what its tasks make."""
        made = (_GIVES[task] for task in tasks if task in _GIVES)
        return cls(tasks, _modalities(takes), _modalities(made if gives is None else gives))


def _modalities(kinds: Iterable[str]) -> tuple[Modality, ...]:
    given = set(kinds)
    return tuple(each for each in _MODALITIES if each in given)

"""Reads the `voice` of a request."""

from typing import Any

from stretto.errors import RequestError
from stretto.stages.speak.params import VoiceTraits

Voice = str | dict[str, Any] | None

_OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)


def voice_name(voice: Voice) -> str:
    return str(voice.get("id", "")) if isinstance(voice, dict) else voice or ""


def choose_speaker(voice: Voice, traits: VoiceTraits, field: str) -> dict[str, str]:
    """As the stage's params. OpenAI's names fall back to the voice that is loaded."""
    name = voice_name(voice)
    if name in traits.speakers:
        return {"speaker": name}
    if name.lower() in ("", "default", *_OPENAI_VOICES) or is_named(traits, name):
        return {}
    known = ", ".join([traits.name, *traits.speakers])
    raise RequestError(
        f"The voice {name!r:.80} is unknown. Use one of OpenAI's, like alloy, or: {known:.500}.",
        field,
    )


def is_named(traits: VoiceTraits, name: str) -> bool:
    return name.rpartition(":")[2] == traits.name

"""Reads the voice that a request asks for, and the format of its sound."""

from typing import Any, Literal

from stretto.errors import RequestError
from stretto.media.sound_encoders import SoundFormat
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
    if name.lower() in ("", "default", *_OPENAI_VOICES) or is_named(traits.name, name):
        return {}
    known = ", ".join([traits.name, *traits.speakers])
    raise RequestError(
        f"The voice {name!r:.80} is unknown. Use one of OpenAI's, like alloy, or: {known:.500}.",
        field,
    )


def is_named(own: str, name: str) -> bool:
    """Whether `name` is that of the voice `own`, with or without its repository."""
    return name.rpartition(":")[2] == own


def sound_format(name: SoundFormat | Literal["pcm16"]) -> SoundFormat:
    """Bare samples have one name for speech, and another in a chat."""
    return "pcm" if name == "pcm16" else name

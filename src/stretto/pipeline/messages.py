"""Reads a conversation in OpenAI's shape, with its recordings, as a request to a pipeline."""

from collections.abc import Mapping
from threading import Event
from typing import Any, NamedTuple

from stretto.errors import RequestError
from stretto.front.prompts import Message
from stretto.media.encoded import decode_base64
from stretto.media.images.access import Access
from stretto.media.values import Audio, ValueType, join, size_bytes
from stretto.pipeline.request import read_audio, read_images
from stretto.text.messages import read_messages
from stretto.text.parts import IMAGE_MARK, read_content, refuse_value

_MOST_AUDIO_BYTES = 2**29  # once decoded, in all of its messages: 140 minutes


class Conversation(NamedTuple):
    system: str | None
    history: list[Message]  # a recording is an `Audio` among a message's parts


def read_conversation(messages: object) -> Conversation:
    checked = _decode_recordings(messages)
    systems, history = [], []
    for index, message in enumerate(checked):
        if message["role"] not in ("system", "developer"):
            history.append(message)
        elif history:  # it keeps its place, or the turns before it would miss the cache
            history.append({"role": "system", "content": _split(message, index)[0]})
        else:
            systems.append(_split(message, index)[0])
    return Conversation("\n\n".join(systems) if systems else None, history)


def read_turn(
    messages: Any, access: Access, abandoned: Event
) -> tuple[Conversation, dict[ValueType, Any]]:
    """Takes the last message apart, and returns what came before it, and its values."""
    system, history = read_conversation(messages)
    turns = [at for at, message in enumerate(history) if message["role"] != "system"]
    if not turns or history[turns[-1]]["role"] != "user":
        raise RequestError(
            "messages must end with the user's, which is what the pipeline answers.", "messages"
        )
    index = max(at for at, message in enumerate(messages) if message["role"] == "user")
    text, images, recordings = _split(history.pop(turns[-1]), index)
    values: dict[ValueType, Any] = {
        "text": text.strip() and text,
        "image": read_images(images, access, abandoned),
        "audio": join("audio", recordings) if recordings else None,
    }
    return Conversation(system, history), {k: v for k, v in values.items() if size_bytes(v)}


def _decode_recordings(messages: object) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise refuse_value("messages", "be a list of at least one message", messages)
    decoded, nbytes = [], 0
    for index, message in enumerate(messages):
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
            parts = []
            for place, part in enumerate(message["content"]):
                if isinstance(part, Mapping) and part.get("type") == "input_audio":
                    part = _read_recording(part, f"messages[{index}].content[{place}]")
                    nbytes += size_bytes(part)
                if nbytes > _MOST_AUDIO_BYTES:
                    raise RequestError(
                        "messages hold over two hours of sound. Send earlier turns as text.",
                        "messages",
                    )
                parts.append(part)
            message = {**message, "content": parts}
        decoded.append(message)
    read_messages([_without_recordings(message) for message in decoded])
    return decoded


def _read_recording(part: Mapping[str, Any], where: str) -> Audio:
    """Its format is told by content, so the one that it states is not read."""
    inner = part.get("input_audio")
    data = inner.get("data") if isinstance(inner, Mapping) else None
    if not isinstance(data, str):
        raise refuse_value(f"{where}.input_audio.data", "be a recording in base64", data)
    try:
        file = decode_base64(data.partition(",")[2] if data.startswith("data:") else data)
    except ValueError as error:
        raise refuse_value(f"{where}.input_audio.data", "be valid base64", data) from error
    try:
        return read_audio(file, where)
    except RequestError as error:
        raise RequestError(str(error), "messages") from error


def _without_recordings(message: Any) -> Any:
    if not (isinstance(message, Mapping) and isinstance(message.get("content"), list)):
        return message
    parts = ["" if isinstance(part, Audio) else part for part in message["content"]]
    return {**message, "content": parts}


def _split(message: Message, index: int) -> tuple[str, list[Any], list[Audio]]:
    content = message["content"]
    text, images = read_content(
        _without_recordings(message)["content"], f"messages[{index}].content"
    )
    recordings = [] if isinstance(content, str) else [p for p in content if isinstance(p, Audio)]
    text = text.replace(IMAGE_MARK, "\n")
    return text.strip("\n") if images or recordings else text, images, recordings

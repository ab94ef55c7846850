"""The usual forms of the fields that are checked by hand, for the OpenAPI description only.

The code that reads them takes more forms than these, and words its errors better than a type can.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from stretto.server.media.transcript import Format

_Name = Annotated[str, Meta(min_length=1)]


class TextPart(Struct, tag="text"):
    text: str


class ImageURL(Struct):
    url: Annotated[str, Meta(description="A data URL, unless the server allows others.")]
    detail: Literal["auto", "low", "high"] = "auto"


class ImagePart(Struct, tag="image_url"):
    image_url: ImageURL


class Sound(Struct):
    data: Annotated[str, Meta(description="A file in base64, for a pipeline that listens.")]
    format: str | None = None


class SoundPart(Struct, tag="input_audio"):
    input_audio: Sound


class SpokenAnswer(Struct):
    id: str


class CalledFunction(Struct):
    name: str
    arguments: str


class ToolCall(Struct, tag="function"):
    id: str
    function: CalledFunction


class Message(Struct):
    role: Literal["user", "system", "developer", "assistant", "tool"]
    content: str | list[TextPart | ImagePart | SoundPart] | None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    audio: SpokenAnswer | None = None


class Function(Struct):
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct, tag="function"):
    function: Function


class Custom(Struct):
    name: _Name
    description: str | None = None
    format: dict[str, Any] | None = None


class CustomTool(Struct, tag="custom"):
    custom: Custom


class Namespace(Struct, tag="namespace"):
    name: _Name
    tools: list[Tool | CustomTool]


class Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool | CustomTool]


class AllowedTools(Struct, tag="allowed_tools"):
    allowed_tools: Allowed


class NamedSchema(Struct):
    schema: dict[str, Any]
    name: str | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | None = None  # llama.cpp's form


class StructuredOutputs(Struct):
    """Set exactly one."""

    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool = False


class Structure(Struct):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None


class Conversation(Struct):
    messages: Annotated[list[Message], Meta(min_length=1)]
    tools: list[Tool | CustomTool | Namespace] | None = None
    tool_choice: Literal["auto", "none", "required"] | Tool | CustomTool | AllowedTools | None = (
        None
    )


class Upload(Struct):
    file: Annotated[str, Meta(extra_json_schema={"format": "binary"})]
    response_format: Format = "json"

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


class CalledFunction(Struct):
    name: str
    arguments: str


class ToolCall(Struct, tag="function"):
    id: str
    function: CalledFunction


class Message(Struct):
    role: Literal["user", "system", "developer", "assistant", "tool"]
    content: str | list[TextPart | ImagePart] | None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(Struct):
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct, tag="function"):
    function: Function


class NamedSchema(Struct):
    schema: dict[str, Any]
    name: str | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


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
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | Tool | None = None


class Upload(Struct):
    file: Annotated[str, Meta(extra_json_schema={"format": "binary"})]
    response_format: Format = "json"

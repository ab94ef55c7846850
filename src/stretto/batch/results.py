"""A line of the output file, in OpenAI's shape."""

import json
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from stretto.batch.caller import Reply
from stretto.batch.lines import ID_PREFIX, Call, CustomId, Fault, Line
from stretto.server.sending.events import json_line

START = f'{{"id":"{ID_PREFIX}'.encode()  # of each line that is written here


class _Body(msgspec.Struct):
    model: str | None = None


class _Response(msgspec.Struct):
    body: _Body | None = None


class _Written(msgspec.Struct):
    id: str
    custom_id: CustomId | None
    response: _Response | None
    error: dict[str, Any] | None


@dataclass(frozen=True)
class Result:
    id: str
    model: str | None  # that answered
    has_failed: bool
    text: bytes

    @classmethod
    def read(cls, text: bytes) -> Self | None:
        """`None` if the text is anything else."""
        try:
            try:
                written = msgspec.json.decode(text, type=_Written)
            except ValueError:  # only the standard parser reads a lone surrogate in a custom_id
                written = msgspec.convert(json.loads(text), _Written)
        except (ValueError, RecursionError):
            return None
        body = written.response.body if written.response else None
        return cls(written.id, body.model if body else None, written.error is not None, text)

    @classmethod
    def of_fault(cls, fault: Fault) -> Self:
        return cls._of(fault, None, {"code": fault.code, "message": fault.message, "param": None})

    @classmethod
    def of_reply(cls, call: Call, reply: Reply) -> Self:
        body = msgspec.Raw(reply.body)
        response = {"status_code": reply.status, "request_id": reply.id or call.id, "body": body}
        if (error := reply.error) is None:
            return cls._of(call, response, None)
        message = f"Line {call.number}: {error['message']}"
        code = error["code"] or error["type"]
        return cls._of(call, response, {"code": code, "message": message, "param": error["param"]})

    @classmethod
    def _of(cls, line: Line, response: object, error: dict[str, Any] | None) -> Self:
        members = {
            "id": line.id,
            "custom_id": msgspec.Raw(json.dumps(line.custom_id)),
            "response": response,
            "error": error and error | {"line": line.number},
        }
        return cls(line.id, None, error is not None, json_line(members) + b"\n")

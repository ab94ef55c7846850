"""Reads OpenAI's `response_format` as structured output."""

from stretto.errors import RequestError
from stretto.params import StructuredOutputsParams


class _ResponseFormat(StructuredOutputsParams):
    _FIELD = "response_format"


def read_response_format(given: object) -> StructuredOutputsParams | None:
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            return _ResponseFormat(json=schema)
        case {"type": "json_object", "schema": schema} if schema is not None:  # llama.cpp's form
            return _ResponseFormat(json=schema)
        case {"type": "json_object"}:
            return _ResponseFormat(json_object=True)
    if given == {}:
        return None
    raise RequestError(
        'response_format must be {"type": "text"}, {"type": "json_object"} or {"type": '
        f'"json_schema", "json_schema": {{"schema": {{...}}}}}}, but is {given!r:.80}.',
        "response_format",
    )

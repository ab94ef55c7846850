"""Refuses the fields of OpenAI's and vLLM's APIs that would change an answer and are not built.

To ignore one would be to answer a different question than the client asked.
"""

from collections.abc import Mapping

from stretto.errors import RequestError
from stretto.server.reading.fields import Fields

# For each field, why it is refused and the values that ask for nothing. A dot names a member.
Refusals = Mapping[str, tuple[str, tuple[object, ...]]]


def refuse_listed(fields: Fields, listed: Refusals) -> None:
    for name, (reason, harmless) in listed.items():
        field, _, member = name.partition(".")
        value = fields.get(field)
        if member:
            value = value.get(member) if isinstance(value, dict) else None
        if value is not None and value not in harmless:
            raise unsupported(name, value, reason)


def unsupported(name: str, value: object, reason: str) -> RequestError:
    return RequestError(
        f"{name}={value!r:.60} cannot be honoured: {reason}. Leave it out.",
        name,
        code="unsupported_parameter",
    )

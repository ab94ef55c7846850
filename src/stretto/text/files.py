"""Reads text as editors and shells save it."""

from stretto.loading.folder import decode_text


def decode_file(data: bytes, errors: str) -> str:
    return decode_text(data, errors).replace("\r\n", "\n")

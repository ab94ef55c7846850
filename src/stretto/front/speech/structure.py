"""Holds a transcript to a grammar, as for spoken commands."""

from stretto.params import StructuredOutputsParams
from stretto.text.grammar.spec import Grammar
from stretto.text.tokenizer import Tokenizer

# Whisper begins with a space, and is far less sure of a first word that has none.
_LEAD = " "


def transcript_grammar(asked: StructuredOutputsParams) -> Grammar:
    """Raises `RequestError` unless llguidance can follow it."""
    from stretto.text.grammar.clause import literal, structured_clause  # these import llguidance
    from stretto.text.grammar.rules import Rules

    clause = structured_clause(asked)
    clause.check()
    rules = Rules(clause.param)
    rules["start"] = f"{literal(_LEAD)} {rules.refer(clause)}"
    return Grammar(rules.source())


def structured_text(tokenizer: Tokenizer, token_ids: list[int]) -> str:
    """The very text that the user's grammar matched."""
    return b"".join(map(tokenizer.token_bytes, token_ids)).decode().removeprefix(_LEAD)

"""transformers' `clean_up_tokenization_spaces`, for a text that arrives in pieces."""

_RULES = (
    *((f" {end}", end) for end in ".?!,"),
    (" ' ", "'"),
    *((f" {end}", end) for end in ("n't", "'m", "'s", "'ve", "'re")),
)


class Tidier:
    """The pieces join to what the rules make of the whole text, each rule in its turn."""

    def __init__(self) -> None:
        self._held = [""] * len(_RULES)

    def push(self, text: str, is_last: bool = False) -> str:
        for index, (old, new) in enumerate(_RULES):
            *matched, rest = (self._held[index] + text).split(old)
            safe = len(rest) if is_last else overlap_start(rest, old)
            text, self._held[index] = new.join([*matched, rest[:safe]]), rest[safe:]
        return text


def overlap_start(text: str, sought: str) -> int:
    """Where the longest end of `text` begins that could still grow into `sought`."""
    at = text.find(sought[0], max(0, len(text) - len(sought) + 1))
    while at >= 0 and not sought.startswith(text[at:]):
        at = text.find(sought[0], at + 1)
    return len(text) if at < 0 else at

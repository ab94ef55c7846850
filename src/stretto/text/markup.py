"""How a model's prompts show where an image goes."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ImageMarkup:
    marker: str  # the token that stands for one image
    written: str  # the marker, with whatever the model's template puts around it
    controls: tuple[str, ...]  # the tokens that a user's text must not become

    def expand(self, text: str, replacements: Sequence[str]) -> str:
        """Replaces the markers in turn. There must be one for each replacement."""
        first, *rest = text.split(self.marker)
        return first + "".join(new + after for new, after in zip(replacements, rest, strict=True))

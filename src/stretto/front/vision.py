"""Puts images into prompts: binds them to markers, and makes room for their tokens."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from threading import Event
from typing import TYPE_CHECKING, Any

from stretto.errors import ModelError, RequestError, cancelled
from stretto.front.prompts import EncodedPrompt, RawPrompt
from stretto.media.images.access import Access
from stretto.media.images.family import Family, Layout
from stretto.media.images.preparer import Preparer
from stretto.models.encoder import EncoderInput
from stretto.text.parts import ImagePart, read_image_part
from stretto.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from stretto.media.images.picture import Picture


class Vision:
    """What the front holds of a model that reads images. Any thread may call it."""

    def __init__(self, family: Family, tokenizer: Tokenizer, access: Access) -> None:
        added = {token.content: token_id for token_id, token in tokenizer.added_tokens.items()}
        if (marker := family.markup.marker) not in added:
            raise ModelError(f"Its tokenizer has no {marker} token. Download the model again.")
        self.family = family
        self.access = access
        self.preparer = Preparer(family)
        self.marker_id = added[marker]
        # Some GGUF vocabularies end before the filler. Any id will do, since none is embedded.
        self.filler_id = added.get(family.filler or marker, self.marker_id)
        self._tokenizer = tokenizer
        self._bos = tokenizer.named_tokens.get("bos_token", "")

    def encode(self, prompt: RawPrompt) -> EncodedPrompt:
        """Images bind to markers in order, and markers that are missing go in front."""
        album, content = Album(self), prompt.content
        markup, parts = self.family.markup, _read_parts(prompt.images)
        if isinstance(content, str):
            missing = self._count_missing(content.count(markup.marker), len(parts))
            at = len(self._bos) if content.startswith(self._bos) else 0
            text = content[:at] + markup.written * missing + content[at:]
            expanded = markup.expand(text, album.add(parts))
            token_ids = self._tokenizer.encode(expanded, prompt.add_special_tokens)
            return EncodedPrompt(album.place(token_ids, "prompt"), text, True, album)
        missing = self._count_missing(content.count(self.marker_id), len(parts))
        at = int(content[:1] == [self._tokenizer.backend.token_to_id(self._bos)])
        marked = [*content[:at], *self._ids(markup.written) * missing, *content[at:]]
        expansions = map(self._ids, album.add(parts))
        token_ids = [t for i in marked for t in (next(expansions) if i == self.marker_id else [i])]
        return EncodedPrompt(album.place(token_ids, "prompt"), None, True, album)

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _count_missing(self, markers: int, images: int) -> int:
        if markers > images:
            raise RequestError(
                f"The prompt has {markers} {self.family.markup.marker} marker(s), but {images} "
                "image(s). Write one marker for each image, and give the images in "
                "multi_modal_data, or send a chat with image_url parts.",
                "prompt",
            )
        return images - markers


class Album:
    """One prompt's images. They are decoded last, so that a refused prompt costs little."""

    def __init__(self, vision: Vision, abandoned: Event | None = None) -> None:
        self._vision = vision
        self._abandoned = abandoned
        self._pictures: list[Picture] = []
        self._layouts: list[Layout] = []
        self._starts: list[int] = []  # of each of the encoder's inputs
        self.tokens = 0

    def add(self, parts: Sequence[ImagePart]) -> list[str]:
        """Reads the images' headers, and returns the text that replaces each one's marker."""
        if parts:
            from stretto.media.images.picture import open_pictures

            self._pictures = list(self._while_wanted(open_pictures(parts, self._vision.access)))
        layout = self._vision.family.layout
        self._layouts = [layout(*picture.size, picture.part.detail) for picture in self._pictures]
        return [layout.text for layout in self._layouts]

    def place(self, token_ids: list[int], field: str) -> list[int]:
        """Takes the tokens of a text with those replacements, and makes room for each input."""
        vision, marker = self._vision, self._vision.family.markup.marker
        lengths = [each.tokens for each in self._layouts for _ in range(each.text.count(marker))]
        own_ids = (vision.marker_id, vision.filler_id)
        if sum(token_id in own_ids for token_id in token_ids) != len(lengths):
            raise RequestError(
                f"{field} holds the tokens of an image's own positions. Write one {marker} for "
                "each image, which is expanded here.",
                field,
            )
        self.tokens, remaining = sum(lengths), iter(lengths)
        placed: list[int] = []
        for token_id in token_ids:
            if token_id != vision.marker_id or vision.family.filler:
                placed.append(token_id)
            if token_id == vision.marker_id:
                self._starts.append(len(placed))
                placed += [vision.filler_id] * next(remaining)
        return placed

    def media(self, length: int, cache_salt: str | None) -> tuple[list[EncoderInput], Any]:
        """A `Request`'s media and axes, for a prompt of this length."""
        preparer, pictures = self._vision.preparer, self._while_wanted(self._pictures)
        inputs = [each for p in pictures for each in preparer.inputs(p, cache_salt)]
        media = [
            dataclasses.replace(source, start=start)
            for source, start in zip(inputs, self._starts, strict=True)
        ]
        return media, self._vision.family.axes(length, media) if media else None

    def _while_wanted(self, pictures: Iterable["Picture"]) -> Iterator["Picture"]:
        for picture in pictures:
            if self._abandoned and self._abandoned.is_set():
                raise cancelled()
            yield picture


def _read_parts(images: Sequence[object]) -> list[ImagePart]:
    parts = []
    for index, image in enumerate(images):
        where = f"multi_modal_data['image'][{index}]"
        part = image if isinstance(image, Mapping) else {"image": image}
        parts.append(read_image_part(part, where, "prompt"))
    return parts

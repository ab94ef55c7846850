"""What the names of GGUF files say: which are parts of one model, and what type that is."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from stretto.errors import ModelError

DEFAULT_TAGS = ("Q4_K_M", "Q4_0", "Q8_0")

_DRAFTERS = ("mtp-", "eagle3-", "dflash-", "dspark-")  # heads that guess ahead for another model
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_TAG = re.compile(
    r"(?<![A-Z\d])(?:UD-)?(?:[IT]?Q\d|B?FP?16|FP?32|(?:MX|NV)FP4)(?:_[A-Z\d]+)*(?![A-Z\d])"
)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def part_names(name: str) -> list[str]:
    """Every file of the model that `name` is one of."""
    match = _PART.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def find_models(names: Iterable[str]) -> list[str]:
    """The first file of each model. One that is here both whole and in parts counts once."""
    firsts = {part_names(name)[0] for name in names if is_gguf(name) and not _is_companion(name)}
    return sorted(
        name
        for name in firsts
        if not ((match := _PART.fullmatch(name)) and match[1] + match[4] in firsts)
    )


def find_projectors(names: Iterable[str]) -> list[str]:
    return sorted(n for n in names if is_gguf(n) and "mmproj" in PurePosixPath(n).name.lower())


def find_tagged(models: list[str], tag: str) -> list[str]:
    """By the whole of the type, or of the file's name. Unsloth's "UD-" may be left out.

    Failing those, a tag that is more than a type may be any run of the name's words.
    """
    wanted = _spell(tag)
    words = None if _TAG.fullmatch(wanted) else re.compile(rf"(^|[-./]){re.escape(wanted)}[-.]")
    return (
        [name for name in models if wanted in (_spell(name), _spell(PurePosixPath(name).name))]
        or [name for name in models if _tag(name) == wanted]
        or [name for name in models if _tag(name) == f"UD-{wanted}"]
        or [name for name in models if words and words.search(_spell(name))]
    )


def choose_model(place: str, models: list[str], tag: str | None, defaults: Iterable[str]) -> str:
    """`place` is the folder or the hub id that holds `models`."""
    if not models:
        raise ModelError(f"{place} has no GGUF model: name one that has, or leave out the type.")
    if tag:
        found = find_tagged(models, tag)
    else:
        found = next(filter(None, (find_tagged(models, default) for default in defaults)), models)
    if len(found) == 1:
        return found[0]
    labels = label_models(found or models)
    fault = "holds several GGUF models" if found else f"has no GGUF model {tag!r}"
    raise ModelError(f"{place} {fault}: after a colon, name one of {', '.join(sorted(labels))}.")


def label_models(models: list[str]) -> list[str]:
    """What picks each after a colon: its type, or else its file's name."""
    tags = [_tag(name) for name in models]
    return [t if t and tags.count(t) == 1 else n for n, t in zip(models, tags, strict=True)]


def stem(name: str) -> str:
    """Without the suffix, or the number of the part."""
    return match[1] if (match := _PART.fullmatch(name)) else name[: -len(".gguf")]


def projectors_for(model: str, names: Collection[str]) -> list[str]:
    """Those of a folder's files that are named for the model, or for none if it is alone there.

    Shapes cannot tell: SmolVLM's projector also fits SmolLM2, which was never trained with it.
    """
    is_alone = {_subject(name) for name in find_models(names)} == {_subject(model)}
    subjects = (_subject(model), "") if is_alone else (_subject(model),)
    return [name for name in find_projectors(names) if _subject(name) in subjects]


def _subject(name: str) -> str:
    """What is left without the type, and the words that any file may have."""
    return re.sub(r"MMPROJ|MODEL|[\W_]", "", _TAG.sub("", _spell(stem(name))))


def _spell(name: str) -> str:
    return re.sub(r"(?<![A-Z])FP(16|32)", r"F\1", name.upper())


def _tag(name: str) -> str:
    """The last, since a model may be named after the type that it was made from."""
    tags = _TAG.findall(_spell(name))
    return tags[-1] if tags else ""


def _is_companion(name: str) -> bool:
    """Models quantised with an importance matrix may say so, but then also give their type."""
    file = PurePosixPath(name).name.lower()
    is_matrix = "imatrix" in file and "Q" not in _tag(file)
    return is_matrix or "mmproj" in file or file.startswith((".", *_DRAFTERS))

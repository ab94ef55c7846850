"""Reads the manual: its pages, and their headings, links and examples."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

_FENCE = re.compile(r"^( *)```(.*)\n((?:.*\n)*?)\1```$", re.MULTILINE)


@dataclass(frozen=True)
class Example:
    """One shell command, or a whole block in any other language."""

    place: str
    language: str
    text: str
    output: str | None = None  # what a console block shows for it

    @property
    def words(self) -> list[str]:
        """A command's first line, without the variables in front of it."""
        words = shlex.split(re.sub(r"(?s)<<.*|\\\n", " ", self.text), comments=True)
        while words and re.match(r"[A-Z_]+=", words[0]):
            del words[0]
        return words


def text_of(page: str) -> str:
    return PAGES[page].read_text("utf-8")


def prose_of(text: str) -> str:
    return _FENCE.sub("", text)


def examples_of(page: str, before: str | None = None) -> list[Example]:
    """With `before`, only those above that heading."""
    text = text_of(page)
    text = text[: text.index(before)] if before else text
    assert "```" not in prose_of(text), f"{page} has a fence that is not closed"
    examples = []
    for block in _FENCE.finditer(text):
        indent, language, body = block.groups()
        body = re.sub(rf"(?m)^{indent}", "", body)
        line = text.count("\n", 0, block.start()) + 1
        place = f"{PAGES[page].name}:{line}"
        if language == "sh":
            examples += [Example(place, "sh", command) for command in commands_in(body)]
        elif language == "console":
            for part in re.split(r"(?m)^\$ ", body)[1:]:
                command = next(commands_in(part))
                examples.append(Example(place, "sh", command, part.removeprefix(command)))
        else:
            examples.append(Example(place, language, body))
    return examples


def commands_in(script: str) -> Iterator[str]:
    command = ""
    for line in script.splitlines(keepends=True):
        command += line
        if _is_whole(command):
            if not re.fullmatch(r"\s*(#.*\n)?", command):
                yield command
            command = ""
    assert not command, f"this command does not end: {command}"


def _is_whole(command: str) -> bool:
    if document := re.search(r"<<'?(\w+)", command):
        return command.endswith(f"\n{document[1]}\n")
    try:
        shlex.split(command, comments=True)
    except ValueError:  # a quote is open
        return False
    return not command.endswith("\\\n")


def anchors_of(text: str) -> set[str]:
    """As GitHub names headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(text))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(text: str) -> list[str]:
    """Those that stay within the repository."""
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(text)))
    return [target for target in targets if "://" not in target]


def section_of(page: str, heading: str) -> str:
    return re.split(r"(?m)^## ", text_of(page).split(f"\n## {heading}\n")[1])[0]


def first_cells(text: str) -> list[str]:
    """Of each row of each table."""
    return re.findall(r"(?m)^\| (.*?) \|", text)

"""The record of what has been promised, and what would break a program written against it."""

from pathlib import Path

RECORD = Path(__file__).with_name("public.txt")


def read():
    lines = (line.split(" :") for line in RECORD.read_text().splitlines())
    return {thing: set(words.split()) for thing, words in lines}


def write(surface):
    lines = (" ".join([thing, ":", *sorted(surface[thing])]) for thing in sorted(surface))
    RECORD.write_text("".join(f"{line}\n" for line in lines))


def breaks(promised, present):
    """What was offered and is gone, and what is demanded and was not."""
    found = [f"{thing} is gone" for thing in promised.keys() - present.keys()]
    for thing in promised.keys() & present.keys():
        lost, new = promised[thing] - present[thing], present[thing] - promised[thing]
        found += [f"{thing} has lost {word}" for word in lost if not word.startswith("!")]
        found += [f"{thing} now demands {word[1:]}" for word in new if word.startswith("!")]
    return sorted(found)

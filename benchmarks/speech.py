"""Makes recordings with known words from Debian's packages, and counts a transcript's errors."""

import gzip
import io
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import soundfile
import soxr

from benchmarks.errors import BenchmarkError

RATE = 16_000
_PROMPTS = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
_PROMPT_TEXTS = Path("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz")
_BOOK = Path("/usr/share/pocketsphinx/test/data/librivox")
_LEAST_WORDS = 8
_PAUSE_S = 0.3
_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_SPELLINGS = {"mr": "mister", "voicemail": "voice mail"} | {
    str(digit): word for digit, word in enumerate(_DIGITS)
}


@dataclass(frozen=True)
class Speech:
    samples: np.ndarray  # float32, at `RATE`
    text: str

    @property
    def seconds(self) -> float:
        return len(self.samples) / RATE

    def wav(self) -> bytes:
        file = io.BytesIO()
        soundfile.write(file, self.samples, RATE, "PCM_16", format="WAV")
        return file.getvalue()


def book() -> list[Speech]:
    """Five sentences of *Sense and Sensibility*, as a LibriVox volunteer read them."""
    lines = _installed(_BOOK / "transcription").read_text()
    found = re.findall(r"<s> (.*) </s> \((.*)\)", lines)
    return [_read(_BOOK / f"{name}.wav", text) for text, name in found]


def prompts(seconds: float, seed: int) -> Speech:
    """Asterisk's telephone prompts in a random order, until they are at least this long."""
    parts: list[Speech] = []
    for path, text in random.Random(seed).sample(_prompt_texts(), len(_prompt_texts())):
        if sum(part.seconds + _PAUSE_S for part in parts) >= seconds:
            break
        parts.append(_read(path, text))
    return joined(parts)


def joined(parts: Sequence[Speech]) -> Speech:
    samples = [np.pad(part.samples, (0, round(_PAUSE_S * RATE))) for part in parts]
    return Speech(np.concatenate(samples), " ".join(part.text for part in parts))


def words(text: str) -> list[str]:
    """Without case and punctuation, and with digits spelt out."""
    found = re.findall(r"\d|[^\W\d]+", text.lower().replace("'", ""))
    return " ".join(_SPELLINGS.get(word, word) for word in found).split()


def word_error_rate(truths: Sequence[str], transcripts: Sequence[str]) -> float:
    """Words changed, lost and added, for each hundred that were said."""
    pairs = [(words(a), words(b)) for a, b in zip(truths, transcripts, strict=True)]
    return 100 * sum(_edits(*pair) for pair in pairs) / sum(len(said) for said, _ in pairs)


def _edits(said: list[str], written: list[str]) -> int:
    row = list(range(len(written) + 1))
    for count, word in enumerate(said, 1):
        above, row = row, [count]
        for at, other in enumerate(written):
            row.append(min(above[at] + (word != other), above[at + 1] + 1, row[at] + 1))
    return row[-1]


@cache
def _prompt_texts() -> list[tuple[Path, str]]:
    """Those that can be written only one way: without long numbers, symbols or stage directions."""
    listing = gzip.decompress(_installed(_PROMPT_TEXTS).read_bytes()).decode(errors="replace")
    found = re.findall(r"^([\w-]+): ([\w ,.?!'-]+)$", listing, re.MULTILINE)
    return [
        (path, text)
        for name, text in found
        if len(text.split()) >= _LEAST_WORDS
        and not re.search(r"\d\d", text)
        and (path := _installed(_PROMPTS) / f"{name}.wav").exists()
    ]


def _read(path: Path, text: str) -> Speech:
    samples, rate = soundfile.read(path, dtype="float32")
    return Speech(soxr.resample(samples, rate, RATE), text)


def _installed(path: Path) -> Path:
    if not path.exists():
        raise BenchmarkError(f"{path} is missing. Install it with .ci/system-packages.")
    return path

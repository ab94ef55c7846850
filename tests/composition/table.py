"""The marks by which a test claims cells of the table, and the page that is made from them."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import pytest

from tests.composition.families import MODELS, Model

PAGE = Path(__file__).parents[2] / "docs" / "composition.md"
WORKS, UNSUPPORTED, NO_SENSE = "✓", "✗", "–"
FEATURES = {
    "batching": "Several calls share a step, and each gets what it gets alone.",
    "prefix caching": "A call finds its prefix, picture or sound in the cache, and gets what it "
    "gets cold.",
    "pausing": "Calls are paused early and in mid-answer. They stand still, hold no cache, and "
    "end as if undisturbed.",
    "adapters": "Two LoRA adapters and none share a step. Each changes the result, and equals "
    "itself alone. Embeddings and scores also match PEFT's merged model. Logits are held "
    "to PEFT in `tests/models`, and images to diffusers and PEFT in `tests/stages`.",
    "quantising": "With `q8` the weights shrink, the result moves but stays near the float one, "
    "and batching changes it no more than it does that one.",
    "structured output": "Answers fit a JSON schema beside one that has none, and equal "
    "themselves alone.",
    "speculation": "Drafts from a model and from n-grams are accepted, and change no bit.",
    "crash recovery": "One worker holds many families, and is killed with a call open on each, in "
    "mid-answer if it streams. The next worker ends them all as if undisturbed.",
    "state transfer": "One engine reads the prompt, and another answers from its state, with the "
    "same bits: as a cluster splits a request, and for text also by `kv_transfer_params`.",
}
_OPENING = f"""\
# Composition

Every family that Stretto serves, crossed with every feature. `pytest tests/composition` runs each {WORKS} and {UNSUPPORTED}, on small
models with random weights and on one real voice. `python -m tests.composition` writes this page from those tests.

{WORKS} works; {NO_SENSE} makes no sense; {UNSUPPORTED} would make sense, and is not supported. Results are compared bit for bit, but for
images, whose pixels may differ by 2 of 255. A voice's noise has no seed, so it is turned off.
"""  # noqa: E501


@dataclass(frozen=True)
class Entry:
    """What is said of one feature, for some models."""

    feature: str
    models: list[Model]
    mark: str
    note: str = ""

    def __call__(self, test):
        """Runs the test on each of the models."""
        test.entry = self
        names = [model.name for model in self.models]
        return pytest.mark.parametrize("model", self.models, ids=names)(test)


def works(feature: str, models: list[Model], but: str = "") -> Entry:
    return Entry(feature, models, WORKS, but)


def unsupported(feature: str, models: list[Model], note: str) -> Entry:
    return Entry(feature, models, UNSUPPORTED, note)


def makes_no_sense(feature: str, models: list[Model], reason: str) -> Entry:
    return Entry(feature, models, NO_SENSE, reason)


def entries_of(tests: ModuleType) -> list[Entry]:
    """Only a test can give a cell any mark but `NO_SENSE`."""
    named = (test for name, test in vars(tests).items() if name.startswith("test_"))
    assert all(entry.mark == NO_SENSE and entry.note for entry in tests.SENSELESS)
    return [*(test.entry for test in named if hasattr(test, "entry")), *tests.SENSELESS]


def write_page(entries: list[Entry]) -> str:
    """Fails unless each model has exactly one mark for each feature."""
    rows, notes, lines = defaultdict(list), {}, []
    for model in MODELS:
        rows[model.row].append(model)
    for row, models in rows.items():
        cells = [_cell(entries, models, feature, notes) for feature in FEATURES]
        lines.append(f"| {row} | {' | '.join(cells)} |")
    return "\n".join(
        [
            _OPENING,
            f"| family | {' | '.join(FEATURES)} |",
            "|---|" + ":-:|" * len(FEATURES),
            *lines,
            "",
            *(f"{number}. {note}" for note, number in notes.items()),
            "\n## The tests\n",
            *(f"- **{feature.capitalize()}.** {test}" for feature, test in FEATURES.items()),
            "",
        ]
    )


def _cell(entries: list[Entry], models: list[Model], feature: str, notes: dict[str, int]) -> str:
    own = [[e for e in entries if e.feature == feature and model in e.models] for model in models]
    said = [entry for each in own for entry in each]
    marks = {entry.mark for entry in said}
    assert all(own) and len(marks) == 1, f"{models[0].row} needs one test or reason for {feature}"
    numbers = {notes.setdefault(entry.note, len(notes) + 1) for entry in said if entry.note}
    return " ".join([*marks, *map(str, sorted(numbers))])

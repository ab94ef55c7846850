"""Checks a batch's two files against each other and its model, before anything is loaded."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from stretto.batch.journal import Journal, open_journal
from stretto.batch.ledger import Ledger
from stretto.batch.lines import USES, Call, Line
from stretto.batch.results import Result
from stretto.errors import ConfigError
from stretto.server.lineup import Lineup
from stretto.server.served.choice import is_stand_in


@dataclass(frozen=True)
class Job:
    lineup: Lineup
    ledger: Ledger
    journal: Journal

    def lines(self) -> Iterator[Line | None]:
        """`None` stands for one that has its result."""
        return (None if is_done else line for line, is_done in self.ledger.again())

    def record(self, result: Result) -> None:
        self.journal.add(result)
        self.ledger.settle(result.id, result.has_failed)


@contextmanager
def open_job(lineup: Lineup, source: Path, output: Path) -> Iterator[Job]:
    """If it is refused, both files are as they were."""
    names = _names(lineup)
    with closing(Ledger(source)) as ledger:
        _enter_requests(ledger, names)
        with open_journal(output, source) as journal:
            _enter_results(ledger, journal, names)
            journal.mend()
            yield Job(lineup, ledger, journal)
            journal.flush()


def _names(lineup: Lineup) -> list[str]:
    """All that a request may call its model."""
    pipelines = [pipeline.name for pipeline in lineup.pipelines]
    stages = [stage.title for pipeline in lineup.pipelines for stage in pipeline.stages]
    return [*lineup.models, *pipelines, *stages, *lineup.config.lora]


def _enter_requests(ledger: Ledger, names: list[str]) -> None:
    """A file of which every line must fail is one mistake, and gets one error."""
    first_fault = unknown_model = None
    has_answer = False
    for line in ledger.enter():
        if not isinstance(line, Call):
            first_fault = first_fault or line
        elif not line.model or line.model in names or is_stand_in(line.model, USES[line.url]):
            has_answer = True
        else:
            unknown_model = unknown_model or line.model
    if has_answer:
        return
    if unknown_model:
        raise ConfigError(
            f"{ledger.path} asks for the model {unknown_model!r:.200}, but this one is called "
            f"{names[0]!r}. Give it that name with --served-model-name."
        )
    cause = f" {first_fault.message}" if first_fault else ""
    raise ConfigError(f"{ledger.path} holds no request in OpenAI's batch format.{cause}")


def _enter_results(ledger: Ledger, journal: Journal, names: list[str]) -> None:
    for number, result in journal.read():
        if not ledger.has(result.id):
            raise ConfigError(
                f"Line {number} of {journal.path} is the result of no line in {ledger.path}, which "
                "has changed or is another batch. Name another file with -o, or take that result "
                "out."
            )
        if result.model is not None and result.model not in names:
            raise ConfigError(
                f"{journal.path} holds answers by {result.model!r:.200}, but this model is called "
                f"{names[0]!r}. Name another file with -o, or if it is the same model, give it "
                "that name with --served-model-name."
            )
        ledger.settle(result.id, result.has_failed)

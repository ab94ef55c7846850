"""Runs a user's own class as a stage."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from stretto.config import EngineConfig
from stretto.engine.request import Bookmark
from stretto.errors import ConfigError
from stretto.importing import import_named, is_plain_function
from stretto.media.values import VALUE_TYPES, ValueType, from_plain, read_value, to_plain
from stretto.stages.jobs import Job, JobInfo, JobStage, Piece, Work
from stretto.stages.trace import Trace

_Results = Generator[tuple[Any, bool], None, None]  # each with whether the call has returned


@dataclass(frozen=True)
class CustomTraits:
    takes: list[ValueType]
    gives: ValueType


@dataclass(frozen=True, kw_only=True)
class StageContext:
    """One request, as a user's stage sees it."""

    request_id: str
    params: dict[str, Any]
    state: dict[str, Any] = field(default_factory=dict)  # the stage's own, for this request


@dataclass
class _Call:
    context: StageContext
    bookmark: Bookmark
    used_inputs: int
    results: _Results | None = None  # of the call under way
    is_last: bool = False


class CustomStage(JobStage[_Call]):
    """A step is one call, or one result of a call that yields."""

    def __init__(
        self, name: str, options: Mapping[str, Any], config: EngineConfig, trace: Trace
    ) -> None:
        super().__init__(config.max_num_seqs, trace)
        cls = import_named(name, "stage")
        try:
            self._instance = cls(**options)
        except Exception as error:
            raise ConfigError(f"{name} could not be made: {error!r}") from error
        if not is_plain_function(self._instance, 2):
            raise ConfigError(f"{name} needs a plain method __call__(self, value, context).")
        if hasattr(self._instance, "finish") and not is_plain_function(self._instance.finish, 1):
            raise ConfigError(f"{name}.finish must be a plain method finish(self, context).")
        self._traits = _read_traits(name, self._instance)
        self.info = JobInfo("custom", asdict(self._traits))

    def open(self, job: Job) -> _Call:
        return _Call(StageContext(**job.params), job.bookmark, job.bookmark.used_inputs)

    def step(self, ready: list[Work[_Call]]) -> list[Work[_Call]]:
        work = ready[0]
        self.show([work])
        with work.guard(), self._trace.foreign():
            self._advance(work)
        return [work]

    def bookmark(self, work: Work[_Call]) -> Bookmark:
        """A new worker could start between two calls, if nothing is in `context.state`.

        It may make again the calls since the last such place, unless those have given something.
        """
        call = work.state
        if call.results is None and not call.context.state:
            call.bookmark = Bookmark(used_inputs=call.used_inputs)
        elif work.output is not None or call.bookmark.is_lost:
            call.bookmark = Bookmark(used_inputs=call.used_inputs, is_lost=True)
        return call.bookmark

    def close(self, state: _Call) -> None:
        if state.results is not None:
            # The request has ended, so there is nobody to tell.
            with suppress(Exception), self._trace.foreign():
                state.results.close()

    def _advance(self, work: Work[_Call]) -> None:
        call, gives = work.state, self._traits.gives
        if call.results is None:
            if work.inputs:
                call.used_inputs += 1
                call.results = _results(
                    self._instance, _unpack(work.inputs.popleft()), call.context
                )
            elif work.is_fed:
                finish = getattr(self._instance, "finish", lambda context: None)
                call.results, call.is_last = _results(finish, call.context), True
            else:
                work.is_waiting = True
                return
        result, has_returned = next(call.results)
        if result is not None:
            work.output = {gives: to_plain(gives, read_value(gives, result))}
        if has_returned:
            call.results = None
            if call.is_last:
                work.finish()


def _results(method: Any, *arguments: object) -> _Results:
    try:
        result = method(*arguments)
        if isinstance(result, Iterator):
            with closing(_relay(result)) as yielded:
                for each in yielded:
                    yield each, False
            result = None
        yield result, True
    except (Exception, GeneratorExit):
        raise
    except BaseException as error:  # such as `SystemExit`, which would end every request
        raise RuntimeError(f"it raised {error!r}") from error


def _relay(results: Iterator[Any]) -> Generator[Any, None, None]:
    """Closing it closes `results`, if that can be closed."""
    yield from results


def _unpack(piece: Piece) -> Any:
    values = {name: from_plain(kind, plain) for name, (kind, plain) in piece["values"].items()}
    return values if piece["is_named"] else next(iter(values.values()))


def _read_traits(name: str, instance: object) -> CustomTraits:
    takes, gives = getattr(instance, "takes", None), getattr(instance, "gives", None)
    takes = list(takes) if isinstance(takes, list | tuple | set | frozenset) else [takes]
    if not takes or not all(isinstance(t, str) and t in VALUE_TYPES for t in (*takes, gives)):
        raise ConfigError(
            f'{name} must say what it takes and gives, as takes = "text" and gives = "text". '
            f"The types are {', '.join(VALUE_TYPES)}."
        )
    assert gives is not None
    return CustomTraits(takes, gives)

"""The interface of a logits processor, and bases for those that keep something for each row."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from stretto.backends.backend import Array
from stretto.params import SamplingParams
from stretto.sampling.update import BatchUpdate, MoveDirectionality

State = TypeVar("State")


@dataclass(frozen=True)
class ProcessorConfig:
    """What a processor is told about the engine that it serves."""

    vocab_size: int
    max_num_seqs: int
    max_model_len: int


class LogitsProcessor(ABC):
    """One instance serves the whole batch.

    Its result for a row may depend only on that row's logits, params, prompt ids and output ids.
    A row may be added again after a pause, and a result may be discarded.
    """

    def __init__(self, config: ProcessorConfig, device: Any, is_pin_memory: bool) -> None:  # noqa: B027
        pass

    @classmethod  # noqa: B027
    def validate_params(cls, params: SamplingParams) -> None:
        """Runs at submission. Raise `ValueError` to refuse that request."""

    @abstractmethod
    def is_argmax_invariant(self) -> bool:
        """True if it never changes the likeliest token, so that greedy batches can skip it."""

    @abstractmethod
    def update_state(self, batch_update: BatchUpdate | None) -> None:
        """Runs every step, with `None` when no row changed."""

    @abstractmethod
    def apply(self, logits: Array) -> Array:
        """Takes and returns `[rows, vocabulary]` float32, and may change it in place."""

    @classmethod
    def _for_engine(cls) -> type["LogitsProcessor"]:
        """The class that the engine builds. Another interface puts its translator here."""
        return cls


class LogitsProcessors:
    """Processors in their given order, split by whether they can change the likeliest token."""

    def __init__(self, logitsprocs: Iterable[LogitsProcessor] | None = None) -> None:
        self.argmax_invariant: list[LogitsProcessor] = []
        self.non_argmax_invariant: list[LogitsProcessor] = []
        for processor in logitsprocs or ():
            invariant = processor.is_argmax_invariant()
            (self.argmax_invariant if invariant else self.non_argmax_invariant).append(processor)

    @property
    def all(self) -> Iterator[LogitsProcessor]:
        return iter(self.argmax_invariant + self.non_argmax_invariant)


def process_dict_updates(
    req_entries: dict[int, State],
    batch_update: BatchUpdate | None,
    new_state: Callable[[SamplingParams, list[int], list[int]], State | None],
) -> bool:
    """Keeps states by row in line with an update, and returns whether any came, went or moved.

    `new_state` takes an added request's params, prompt ids and output ids. `None` is not kept.
    """
    if batch_update is None:
        return False
    has_changed = False

    def place(index: int, state: State | None) -> None:
        nonlocal has_changed
        has_changed |= state is not None or index in req_entries
        if state is None:
            req_entries.pop(index, None)
        else:
            req_entries[index] = state

    for index in batch_update.removed:
        place(index, None)
    for index, params, prompt_ids, output_ids in batch_update.added:
        place(index, new_state(params, prompt_ids, output_ids))
    for source, destination, direction in batch_update.moved:
        moving, displaced = req_entries.get(source), req_entries.get(destination)
        place(source, displaced if direction is MoveDirectionality.SWAP else None)
        place(destination, moving)
    return has_changed


class RowStateProcessor(LogitsProcessor, Generic[State]):
    """Keeps a state, by row, for just the rows that it has work for."""

    def __init__(self, config: ProcessorConfig, device: Any, is_pin_memory: bool) -> None:
        self._states: dict[int, State] = {}

    @abstractmethod
    def _new_state(
        self, params: SamplingParams, prompt_ids: list[int], output_ids: list[int]
    ) -> State | None: ...

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        process_dict_updates(self._states, batch_update, self._new_state)


class AdapterLogitsProcessor(RowStateProcessor[Callable[[Array], Array]]):
    """Serves functions that are written for one request."""

    @abstractmethod
    def new_req_logits_processor(self, params: SamplingParams) -> Callable[..., Array] | None:
        """`None`, or a callable of `(output_ids, row)` or `(prompt_ids, output_ids, row)`."""

    def _new_state(
        self, params: SamplingParams, prompt_ids: list[int], output_ids: list[int]
    ) -> Callable[[Array], Array] | None:
        function = self.new_req_logits_processor(params)
        if function is None:
            return None
        if _required_arguments(function) == 3:
            return partial(function, prompt_ids, output_ids)
        return partial(function, output_ids)

    def apply(self, logits: Array) -> Array:
        for index, function in self._states.items():
            row = logits[index]
            result = function(row)
            if result is None:  # numpy would store it as a row of NaN
                raise TypeError("the request's function must return its row of logits")
            if result is not row:
                logits[index] = result
        return logits


def _required_arguments(function: Callable[..., Array]) -> int:
    parameters = inspect.signature(function).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return sum(p.default is p.empty for p in positional)

"""The names of `stretto.logits` as vLLM has them, where logits are torch tensors."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, TypeAlias

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "stretto.compat.vllm needs torch. Install it with `pip install 'stretto[torch]'`, or "
        "`pip install '.[torch]'` in a clone.",
        name="torch",
    ) from error

from stretto import logits as native
from stretto.backends.backend import Array
from stretto.logits import (
    AddedRequest,
    BatchUpdate,
    BatchUpdateBuilder,
    LogitsProcessors,
    MoveDirectionality,
    MovedRequest,
    ProcessorConfig,
    RemovedRequest,
    check_processor,
)
from stretto.params import SamplingParams
from stretto.sampling.processor import process_dict_updates

__all__ = [
    "AdapterLogitsProcessor",
    "AddedRequest",
    "BatchUpdate",
    "BatchUpdateBuilder",
    "LogitsProcessor",
    "LogitsProcessors",
    "MoveDirectionality",
    "MovedRequest",
    "ProcessorConfig",
    "RemovedRequest",
    "RequestLogitsProcessor",
    "SamplingParams",
    "VllmConfig",
    "check_processor",
    "process_dict_updates",
]

RequestLogitsProcessor: TypeAlias = (
    Callable[[list[int], torch.Tensor], torch.Tensor]
    | Callable[[list[int], list[int], torch.Tensor], torch.Tensor]
)


@dataclass(frozen=True)
class _SchedulerConfig:
    max_num_seqs: int


@dataclass(frozen=True)
class _ModelConfig:
    _vocab_size: int
    max_model_len: int

    def get_vocab_size(self) -> int:
        return self._vocab_size


class VllmConfig(ProcessorConfig):
    """A `ProcessorConfig`, whose values are also where vLLM keeps them."""

    @property
    def scheduler_config(self) -> _SchedulerConfig:
        return _SchedulerConfig(self.max_num_seqs)

    @property
    def model_config(self) -> _ModelConfig:
        return _ModelConfig(self.vocab_size, self.max_model_len)


class LogitsProcessor(native.LogitsProcessor):
    """Like `stretto.logits.LogitsProcessor`, with tensors on every back end."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device, is_pin_memory: bool) -> None:
        pass

    @abstractmethod
    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        """Takes and returns `[rows, vocabulary]` float32, and may change it in place."""

    @classmethod
    def _for_engine(cls) -> type[native.LogitsProcessor]:
        # Errors and the fingerprint give the user's name.
        name = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
        return type(cls.__name__, (_Bridge,), {"ported": cls, **name})


class AdapterLogitsProcessor(native.AdapterLogitsProcessor, LogitsProcessor):
    """Serves functions that are written for one request, whose row is a tensor."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device, is_pin_memory: bool) -> None:
        super().__init__(vllm_config, device, is_pin_memory)
        self.req_info = self._states


class _Bridge(native.LogitsProcessor):
    """What the engine holds in place of a ported processor, so that it overrides nothing there."""

    ported: ClassVar[type[LogitsProcessor]]

    def __init__(self, config: ProcessorConfig, device: Any, is_pin_memory: bool) -> None:
        self._inner = self.ported(VllmConfig(**asdict(config)), torch.device(device), is_pin_memory)

    @classmethod
    def validate_params(cls, params: SamplingParams) -> None:
        cls.ported.validate_params(params)

    def is_argmax_invariant(self) -> bool:
        return self._inner.is_argmax_invariant()

    @torch.no_grad()
    def update_state(self, batch_update: BatchUpdate | None) -> None:
        self._inner.update_state(batch_update)

    @torch.no_grad()
    def apply(self, logits: Array) -> Array:
        if isinstance(logits, torch.Tensor):
            return self._inner.apply(logits)
        view = torch.from_numpy(logits)
        with _one_thread():
            result = self._inner.apply(view)
            if result is view:
                return logits
            return result.float().numpy() if isinstance(result, torch.Tensor) else result


@contextmanager
def _one_thread() -> Iterator[None]:
    """After an op, torch's threads would spin on the cores that the native kernels need next."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)

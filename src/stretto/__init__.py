"""Stretto: a fast, exact inference engine and server."""

from importlib import import_module
from typing import TYPE_CHECKING

from stretto.errors import ConfigError, EngineError, ModelError, RequestError, StrettoError
from stretto.version import __version__

if TYPE_CHECKING:
    from stretto.llm import LLM, AsyncLLM
    from stretto.outputs import (
        CompletionOutput,
        Logprob,
        RequestMetrics,
        RequestOutput,
        RequestStatus,
    )
    from stretto.params import LoRARequest, RequestOutputKind, SamplingParams

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "ConfigError",
    "EngineError",
    "LoRARequest",
    "Logprob",
    "ModelError",
    "RequestError",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "RequestStatus",
    "SamplingParams",
    "StrettoError",
    "__version__",
]

# Imported at first use, because the command line and the worker import this package too.
_HOMES = {
    "LLM": "stretto.llm",
    "AsyncLLM": "stretto.llm",
    "CompletionOutput": "stretto.outputs",
    "Logprob": "stretto.outputs",
    "RequestMetrics": "stretto.outputs",
    "RequestOutput": "stretto.outputs",
    "RequestStatus": "stretto.outputs",
    "LoRARequest": "stretto.params",
    "RequestOutputKind": "stretto.params",
    "SamplingParams": "stretto.params",
}

if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'stretto' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

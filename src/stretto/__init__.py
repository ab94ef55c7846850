"""Stretto: a fast, exact inference engine and server."""

from importlib import import_module
from typing import TYPE_CHECKING

from stretto.errors import (
    ConfigError,
    EngineError,
    ModelError,
    RequestError,
    StageError,
    StrettoError,
)
from stretto.version import __version__

if TYPE_CHECKING:
    from stretto.llm import LLM, AsyncLLM
    from stretto.outputs import (
        CompletionOutput,
        EmbeddingOutput,
        Logprob,
        OmniRequestOutput,
        PoolingRequestOutput,
        RequestMetrics,
        RequestOutput,
        RequestStatus,
        ScoringOutput,
        ToolCall,
        Transcription,
        TranscriptionSegment,
    )
    from stretto.params import (
        LoRARequest,
        RequestOutputKind,
        SamplingParams,
        StructuredOutputsParams,
    )
    from stretto.pipeline.api import Pipeline
    from stretto.stages.custom import StageContext

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "ConfigError",
    "EmbeddingOutput",
    "EngineError",
    "LoRARequest",
    "Logprob",
    "ModelError",
    "OmniRequestOutput",
    "Pipeline",
    "PoolingRequestOutput",
    "RequestError",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "RequestStatus",
    "SamplingParams",
    "ScoringOutput",
    "StageContext",
    "StageError",
    "StrettoError",
    "StructuredOutputsParams",
    "ToolCall",
    "Transcription",
    "TranscriptionSegment",
    "__version__",
]

# Imported at first use, because the command line and the worker import this package too.
_HOMES = {
    "LLM": "stretto.llm",
    "AsyncLLM": "stretto.llm",
    "Pipeline": "stretto.pipeline.api",
    "StageContext": "stretto.stages.custom",
    "OmniRequestOutput": "stretto.outputs",
    "CompletionOutput": "stretto.outputs",
    "Logprob": "stretto.outputs",
    "RequestMetrics": "stretto.outputs",
    "RequestOutput": "stretto.outputs",
    "RequestStatus": "stretto.outputs",
    "EmbeddingOutput": "stretto.outputs",
    "PoolingRequestOutput": "stretto.outputs",
    "ScoringOutput": "stretto.outputs",
    "ToolCall": "stretto.outputs",
    "Transcription": "stretto.outputs",
    "TranscriptionSegment": "stretto.outputs",
    "LoRARequest": "stretto.params",
    "RequestOutputKind": "stretto.params",
    "SamplingParams": "stretto.params",
    "StructuredOutputsParams": "stretto.params",
}

if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'stretto' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)

"""Makes a stage's outputs, reads values from them, and joins them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stretto.media.values import VALUE_TYPES, Audio, ValueType, size_bytes
from stretto.outputs import (
    CompletionOutput,
    FinalOutputType,
    FinishReason,
    OmniRequestOutput,
    RequestMetrics,
    RequestOutput,
    RequestStatus,
)

FINAL_TYPES: dict[ValueType, FinalOutputType] = {
    "text": "text",
    "tokens": "text",
    "audio": "audio",
    "image": "image",
    "hidden_states": "latents",
    "latents": "latents",
}
_PIECE_BYTES = 1024
_STATUSES = {None: RequestStatus.DECODE, "abort": RequestStatus.CANCELLED}


def make_piece(
    kind: ValueType,
    value: Any,
    metrics: RequestMetrics,
    finish_reason: FinishReason | None = None,
    text: str = "",
) -> OmniRequestOutput:
    """For a stage that has no output of its own. A `value` of `None` makes an empty piece."""
    arrays: dict[str, Any] = {}
    if value is not None and kind == "audio":
        arrays = {"audio": value.samples, "sample_rate": value.rate}
    elif value is not None and kind == "hidden_states":
        arrays = {kind: value}
    completion = CompletionOutput(
        index=0,
        text=(kind == "text" and value) or text,
        token_ids=(kind == "tokens" and value) or [],
        finish_reason=finish_reason,
        multimodal_output=arrays,
    )
    status = _STATUSES.get(finish_reason, RequestStatus.COMPLETED)
    finished = finish_reason is not None
    return OmniRequestOutput(
        finished=finished,
        final_output_type=FINAL_TYPES[kind],
        request_output=RequestOutput(
            request_id="",
            prompt=None,
            prompt_token_ids=[],
            prompt_logprobs=None,
            outputs=[completion],
            finished=finished,
            status=status,
            metrics=metrics,
            num_cached_tokens=0,
            seed=0,
        ),
        images=(kind == "image" and value) or [],
        latents=value if FINAL_TYPES[kind] == "latents" else None,
    )


def is_preview(piece: OmniRequestOutput) -> bool:
    return "preview" in piece.multimodal_output


def value_of(piece: OmniRequestOutput, kind: ValueType) -> Any:
    """`None` if it has none of this type."""
    arrays = piece.multimodal_output
    match kind:
        case "text":
            return piece.outputs[0].text if piece.outputs else None
        case "tokens":
            return piece.outputs[0].token_ids if piece.outputs else None
        case "audio":
            return Audio(arrays["audio"], arrays["sample_rate"]) if "audio" in arrays else None
        case "image":
            return piece.images
        case "hidden_states":
            return arrays.get(kind)
    return piece.latents


def piece_bytes(piece: OmniRequestOutput) -> int:
    """About what it takes to keep. Each token counts as a piece, however they were grouped."""
    tokens = sum(len(completion.token_ids) for completion in piece.outputs)
    return _PIECE_BYTES * max(tokens, 1) + sum(size_bytes(value_of(piece, k)) for k in VALUE_TYPES)


def merge(pieces: Sequence[OmniRequestOutput]) -> OmniRequestOutput:
    """One output with all that a stage's pieces hold, and the last one's state."""
    last = pieces[-1]
    whole = replace(
        last,
        images=[image for piece in pieces for image in piece.images],
        latents=_chain([piece.latents for piece in pieces]),
        _multimodal_output=_merge_arrays([piece._multimodal_output for piece in pieces]),
    )
    if not isinstance(inner := last.request_output, RequestOutput):
        return whole
    parts = [completion for piece in pieces for completion in piece.outputs]
    completion = replace(
        parts[-1],
        text="".join(part.text for part in parts),
        reasoning="".join(part.reasoning or "" for part in parts) or None,
        token_ids=_chain([part.token_ids for part in parts]),
        logprobs=_chain([part.logprobs for part in parts]),
        multimodal_output=_merge_arrays([part.multimodal_output for part in parts]),
    )
    scored = next(filter(None, (piece.prompt_logprobs for piece in pieces)), None)
    return replace(
        whole, request_output=replace(inner, outputs=[completion], prompt_logprobs=scored)
    )


def _merge_arrays(parts: list[dict[str, Any]]) -> dict[str, Any]:
    keys = dict.fromkeys(key for part in parts for key in part)
    return {key: _chain([part.get(key) for part in parts]) for key in keys}


def _chain(values: list[Any]) -> Any:
    """Arrays and lists end to end. Of anything else, such as a rate, there may be only one."""
    if not (values := [value for value in values if value is not None]):
        return None
    if isinstance(values[0], np.ndarray):
        return np.concatenate(values)
    if isinstance(values[0], list):
        return [item for value in values for item in value]
    if len(distinct := set(values)) > 1:
        raise ValueError(f"its pieces disagree, with {sorted(distinct)}.")
    return values[0]

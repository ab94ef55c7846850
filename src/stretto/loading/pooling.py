"""Builds a model's pooler: from its list of modules, its classifier, or else by its kind."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stretto.backends.state import Cross
from stretto.backends.weights import Activation, Linear
from stretto.errors import ModelError
from stretto.loading.checkpoint import Checkpoint
from stretto.loading.folder import read_json
from stretto.loading.modules import MODULE_LIST, Module, list_modules
from stretto.loading.reading import LIBRARY_SETTINGS, library_settings, load_reading
from stretto.loading.safetensors import SafetensorsCheckpoint
from stretto.loading.scoring import classifier_direction, logit_direction
from stretto.loading.shards import WEIGHTS
from stretto.loading.weights import CheckpointWeights, Holder
from stretto.models.model import Model, Weights
from stretto.models.pooling import LAST_TOKEN, REDUCTIONS, Dense, Pooling, PoolingLayer, unit_length
from stretto.models.settings import Settings
from stretto.models.text_encoder import TextEncoder, is_classifier

# Older files have a flag for each mode, and lay their results side by side in this order.
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": LAST_TOKEN,
}
_ACTIVATIONS: dict[str, Activation | None] = {
    "Identity": None,
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu_erf",
    "SiLU": "silu",
}
_LAYER_NORM_EPS = 1e-5  # torch's default, which the module keeps
_POOLED = "sentence_embedding"


@dataclass(frozen=True)
class LoadedPooling:
    pooling: Pooling
    facts: list[object]  # all that it depends on, beyond the model's own config and tensors


def lacks_head(settings: Settings) -> bool:
    """Whether the settings show that a decoder was saved to score or embed, and not to generate."""
    return is_classifier(settings) or settings.flag("is_headless", False)


def build_with_pooling(
    build: Callable[[Weights], Model], settings: Settings, weights: Weights
) -> Model:
    """For a rehearsal, which takes any tensor that was not asked for to be left over."""
    model = build(weights)
    _classifier(settings, model, weights)
    _without_modules(settings, model, weights)
    return model


def load_pooling(
    path: Path, settings: Settings, outline: Model, checkpoint: Checkpoint, backend: Holder
) -> LoadedPooling | None:
    """Needs only the model's shape, and so leaves out a decoder's final norm.

    Its layers are never quantised, and no adapter may change them.
    """
    if any(isinstance(spec, Cross) for spec in outline.state):
        return None
    weights = CheckpointWeights(checkpoint, backend, None)
    modules = list_modules(path) if path.is_dir() else []
    if is_classifier(settings) and len(modules) > 1:
        raise ModelError(
            f"The model is a cross-encoder, but its {MODULE_LIST} also lists "
            f"{modules[1].kind!r:.200}, which is not supported; use one with no other module."
        )
    if classifier := _classifier(settings, outline, weights):
        return LoadedPooling(classifier, [])
    if outline.state:
        row = logit_direction(path, modules, settings, outline, checkpoint)
        if row is not None:
            return LoadedPooling(_along(row, weights), [hashlib.sha256(row.tobytes()).hexdigest()])
    if not modules:
        return LoadedPooling(_without_modules(settings, outline, weights), [])
    return _ModuleReader(path, weights, backend).read(modules, outline)


def _classifier(settings: Settings, outline: Model, weights: Weights) -> Pooling | None:
    if isinstance(outline, TextEncoder):
        return outline.scorer(weights)
    if is_classifier(settings):
        return _along(classifier_direction(settings, outline.width, weights), weights)
    return None


def _along(row: NDArray[np.float32], weights: Weights) -> Pooling:
    return Pooling("score", [LAST_TOKEN], row.size, [Dense(Linear(weights.matrix(row)))], 1)


def _without_modules(settings: Settings, outline: Model, weights: Weights) -> Pooling:
    """Only a GGUF file's settings name a mode, or dense layers."""
    own = settings if settings.flag("from_gguf", False) else Settings({})
    modes = [own.text("pooling_mode", LAST_TOKEN if outline.state else "mean")]
    if outline.state:
        _require_last_token(modes)
    layers, width = list[PoolingLayer](), outline.width
    for index, outputs in enumerate(own.given.get("dense_widths", ())):
        layers.append(Dense(weights.linear({f"dense_{index}": outputs}, width)))
        width = outputs
    return Pooling("embed", modes, outline.width, [*layers, unit_length(weights, width)], width)


def _require_last_token(modes: list[str]) -> None:
    if modes != [LAST_TOKEN]:
        raise ModelError(
            f"The model pools by {' and '.join(modes)}, which needs the hidden state of every "
            f"token, and a decoder keeps only its last. Use one that pools by {LAST_TOKEN}."
        )


class _ModuleReader:
    """Follows the vector's width from module to module."""

    def __init__(self, folder: Path, weights: CheckpointWeights, backend: Holder) -> None:
        self._folder, self._weights, self._backend = folder, weights, backend
        self._facts: list[object] = []
        self._width = 0

    def read(self, modules: list[Module], outline: Model) -> LoadedPooling:
        first = [module.kind for module in modules[:2]]
        if first != ["Transformer", "Pooling"] or modules[0].path:
            raise ModelError(
                f"The model's {MODULE_LIST} begins with {' and '.join(first):.200}, which is not "
                "supported; use one with a Transformer in the model's own folder, then Pooling."
            )
        modes = self._modes(self._settings(modules[1]), is_decoder=bool(outline.state))
        self._width = len(modes) * outline.width
        layers = [self._layer(module) for module in modules[2:] if module.kind != "Dropout"]
        kept = library_settings(self._folder, LIBRARY_SETTINGS).count("truncate_dim", self._width)
        pooling = Pooling("embed", modes, outline.width, layers, min(kept, self._width))
        return LoadedPooling(pooling, [*self._facts, [m.kind for m in modules], pooling.width])

    def _modes(self, settings: Settings, is_decoder: bool) -> list[str]:
        if isinstance(settings.given.get("pooling_mode"), str):
            modes = [settings.text("pooling_mode", "")]
        else:
            flagged = [mode for flag, mode in _MODE_FLAGS.items() if settings.flag(flag, False)]
            modes = settings.texts("pooling_mode") or flagged or ["mean"]
        if not REDUCTIONS.keys() >= set(modes):
            raise settings.refuse("pooling_mode", f"among {', '.join(REDUCTIONS)}")
        if is_decoder:
            _require_last_token(modes)
        has_prompts = any(load_reading(self._folder).prompts.values())
        if has_prompts and modes != [LAST_TOKEN] and not settings.flag("include_prompt", True):
            raise settings.refuse("include_prompt", "true, since leaving it out is not implemented")
        return modes

    def _layer(self, module: Module) -> PoolingLayer:
        if module.kind not in ("Dense", "LayerNorm", "Normalize"):
            raise ModelError(
                f"The model's {MODULE_LIST} lists {module.kind!r:.200}, which is not implemented; "
                "use one with only Dense, LayerNorm, Dropout and Normalize after its Pooling."
            )
        settings = self._settings(module)
        for key in ("module_input_name", "module_output_name"):
            if settings.text(key, _POOLED) != _POOLED:
                raise settings.refuse(key, _POOLED)
        if module.kind == "Dense":
            return self._dense(settings, self._own_weights(module))
        if module.kind == "LayerNorm":
            return self._own_weights(module).layer_norm("norm", self._width, _LAYER_NORM_EPS)
        return unit_length(self._weights, self._width)

    def _dense(self, settings: Settings, weights: CheckpointWeights) -> Dense:
        inputs, outputs = self._width, settings.count("out_features")
        if settings.count("in_features") != inputs:
            raise settings.refuse("in_features", f"{inputs}, the width that it is given")
        package, _, name = settings.text("activation_function", "torch.Tanh").rpartition(".")
        if not package.startswith("torch") or name not in _ACTIVATIONS:
            raise settings.refuse("activation_function", f"torch's {', '.join(_ACTIVATIONS)}")
        linear = weights.linear({"linear": outputs}, inputs, bias=settings.flag("bias", True))
        adds_input = settings.flag("use_residual", False)
        is_projected = adds_input and inputs != outputs
        shortcut = weights.linear({"residual": outputs}, inputs) if is_projected else None
        self._width = outputs
        return Dense(linear, _ACTIVATIONS[name], adds_input, shortcut)

    def _settings(self, module: Module) -> Settings:
        path = self._folder / module.path / "config.json"
        is_absent = module.kind == "Normalize" and not (module.path and path.exists())
        values = {} if is_absent else read_json(path)
        self._facts.append(values)
        return Settings(values, f"the model's {module.path}/config.json")

    def _own_weights(self, module: Module) -> CheckpointWeights:
        folder = self._folder / module.path
        if not (folder / WEIGHTS).exists():
            raise ModelError(
                f"{folder} has no {WEIGHTS}: download the model again, or load it in "
                "sentence-transformers and save it, which writes one."
            )
        checkpoint = SafetensorsCheckpoint(folder)
        self._facts.append(checkpoint.digest())
        return CheckpointWeights(checkpoint, self._backend, None)

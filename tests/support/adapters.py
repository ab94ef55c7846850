"""Random LoRA adapters for the small models, made and saved by PEFT."""

from functools import cache
from pathlib import Path

from stretto.engine.request import AdapterSource
from stretto.loading.adapter import _targets, _unwrapped, read_adapter
from tests.support.models import reference_model
from tests.support.stages import open_stage

# Two that differ in rank, in scale and from module to module.
STYLES = (
    {"r": 3, "lora_alpha": 5},
    {
        "r": 5,
        "lora_alpha": 3,
        "use_rslora": True,
        "rank_pattern": {"(k|k_proj|in_proj)": 18},
        "alpha_pattern": {r"1\..*": 1.5},
    },
)


def build_adapter(folder: Path, model: Path, seed: int = 0, **options) -> AdapterSource:
    """On every module that both Stretto and PEFT can adapt."""
    shapes, base = open_stage(model).info.adaptable, reference_model(model)
    # On a Mamba, PEFT refuses the first, and transformers goes around the second's adapter.
    refused = ("out_proj", "dt_proj") if base.config.model_type in ("mamba", "mamba2") else ()
    known = _targets(shapes)
    names = [name for name, _ in base.named_modules() if _unwrapped(name) in known]
    targets = [name for name in names if not name.endswith(refused)]
    _save(folder, base, seed, {"target_modules": targets} | options)
    return AdapterSource(str(folder), read_adapter(folder, shapes).digest)


def save_adapter(folder: Path, model: Path, **options) -> None:
    """Whether or not Stretto can apply it."""
    _save(folder, reference_model(model), 0, options)


def _save(folder: Path, base, seed: int, options: dict) -> None:
    """A new B is zero, so both matrices are drawn."""
    import peft
    import torch

    adapted = peft.get_peft_model(base, peft.LoraConfig(**options))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in adapted.named_parameters():
            if "lora_" in name:
                noise = torch.randn(weight.shape, generator=generator)
                weight.copy_(noise * 0.4 / weight.shape[1] ** 0.5)
    adapted.save_pretrained(folder, save_embedding_layers=False)


def merge_adapter(model: Path, adapter: AdapterSource) -> None:
    """Has PEFT add it to the model's weights, and leaves the folder's other files as they are."""
    import peft

    config = (model / "config.json").read_bytes()
    merged = peft.PeftModel.from_pretrained(reference_model(model), adapter.folder)
    merged.merge_and_unload().save_pretrained(model)
    (model / "config.json").write_bytes(config)


@cache
def adapters_for(model: Path) -> list[AdapterSource]:
    """One of each style, built once beside the model. Copy one to change it."""
    return [
        build_adapter(model.with_name(f"{model.name}-lora-{seed}"), model, seed, **style)
        for seed, style in enumerate(STYLES)
    ]

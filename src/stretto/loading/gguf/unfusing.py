"""Presents a fused query, key and value tensor as the three that it was made of."""

from dataclasses import replace

from stretto.errors import ModelError
from stretto.loading.gguf.file import GGUFFile
from stretto.loading.gguf.header import TensorInfo
from stretto.models.settings import Settings

_FUSED = ".attn_qkv."


def unfuse(file: GGUFFile, settings: Settings) -> GGUFFile:
    """Each is a run of the file's bytes. One that would repeat a tensor stays, and is refused."""
    tensors = dict(file.tensors)
    for name, tensor in file.tensors.items():
        if _FUSED in name and "head_dim" in settings:
            parts = _split(tensor, settings)
            if not any(part.name in tensors for part in parts):
                del tensors[name]
                tensors |= {part.name: part for part in parts}
    return replace(file, tensors=tensors)


def _split(fused: TensorInfo, settings: Settings) -> list[TensorInfo]:
    keys = {"q": "num_attention_heads", "k": "num_key_value_heads", "v": "num_key_value_heads"}
    parts, start = [], fused.start
    for letter, key in keys.items():
        shape = (settings.count(key) * settings.count("head_dim"), *fused.shape[1:])
        name = fused.name.replace(_FUSED, f".attn_{letter}.")
        parts.append(replace(fused, name=name, shape=shape, start=start))
        start = parts[-1].end
    if start != fused.end or any(part.shape[-1] % fused.type.block_weights for part in parts):
        raise ModelError(
            f"The tensor {fused.name!r:.80} in {fused.path} has shape {fused.shape}, which the "
            "metadata's heads do not fill. Download or convert it again."
        )
    return parts

"""Qwen2, a Llama with biases on q, k and v, and Qwen3, one that normalises each q and k head."""

from dataclasses import replace

from stretto.models.attention import read_windows
from stretto.models.llama import LlamaConfig, read_llama
from stretto.models.settings import Settings


def read_qwen2(settings: Settings, max_model_len: int | None) -> LlamaConfig:
    config = _read_qwen(settings, max_model_len)
    return replace(config, attention=replace(config.attention, qkv_bias=True, output_bias=False))


def read_qwen3(settings: Settings, max_model_len: int | None) -> LlamaConfig:
    config = _read_qwen(settings.with_defaults(head_dim=128), max_model_len)
    return replace(config, attention=replace(config.attention, norm_eps=config.norm_eps))


def _read_qwen(settings: Settings, max_model_len: int | None) -> LlamaConfig:
    config = read_llama(settings, max_model_len)
    if not settings.flag("use_sliding_window", False):
        return config
    first = settings.number("max_window_layers", 28)
    windowed = [layer >= first for layer in range(len(config.windows))]
    return replace(
        config, windows=read_windows(settings.with_defaults(sliding_window=4096), windowed)
    )

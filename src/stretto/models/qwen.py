"""Qwen2, a Llama with biases on q, k and v, and Qwen3, one that normalises each q and k head."""

from dataclasses import replace

from stretto.models.llama import LlamaConfig, read_llama
from stretto.models.settings import Settings


def read_qwen2(settings: Settings, max_model_len: int | None) -> LlamaConfig:
    config = read_llama(settings, max_model_len)
    return replace(config, qkv_bias=True, output_bias=False, window=_window(settings))


def read_qwen3(settings: Settings, max_model_len: int | None) -> LlamaConfig:
    return replace(read_llama(settings, max_model_len), qk_norm=True, window=_window(settings))


def _window(settings: Settings) -> int | None:
    windowed = settings.flag("use_sliding_window", False) and "sliding_window" in settings
    return settings.count("sliding_window") if windowed else None

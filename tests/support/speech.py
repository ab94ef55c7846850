"""A small random Whisper, and windows of sound for it."""

from pathlib import Path
from typing import Any

import numpy as np

from stretto.models.encoder import EncoderInput
from stretto.sampling.timestamps import TimestampRules
from tests.support.models import VOCAB_SIZE

SOURCE_POSITIONS = 83
MELS = 21
_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "d_model": 72,
    "num_mel_bins": MELS,
    "max_source_positions": SOURCE_POSITIONS,
    "max_target_positions": 304,
    "encoder_layers": 3,
    "encoder_attention_heads": 4,
    "encoder_ffn_dim": 100,
    "decoder_layers": 2,
    "decoder_attention_heads": 6,
    "decoder_ffn_dim": 92,
    "begin_suppress_tokens": None,
} | dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 150)
# For `Request.timestamps`, in this vocabulary.
RULES = TimestampRules(end_id=150, first_id=160, latest_start=5, suppressed_ids=(3, 77))


def build_whisper(folder: Path, dtype: str = "float32", seed: int = 0, **settings: Any) -> Path:
    """Randomises every parameter. The folder has no tokenizer."""
    import torch
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    model = WhisperForConditionalGeneration(WhisperConfig(**_SIZES | settings))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if "embed_positions" in name:
                parameter.copy_(noise * 0.5)
            elif parameter.ndim > 1:
                parameter.copy_(noise * 1.5 / parameter[0].numel() ** 0.5)
            else:
                parameter.copy_(noise * 0.3 + (0 if name.endswith("bias") else 1))
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return folder


def random_window(seed: int = 0, mels: int = MELS) -> EncoderInput:
    frames = np.random.default_rng(seed).standard_normal((2 * SOURCE_POSITIONS, mels), np.float32)
    return EncoderInput.of(frames, SOURCE_POSITIONS)

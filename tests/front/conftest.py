"""An intake for the real model's tokenizer, with no weights behind it."""

import pytest

from stretto.config import EngineConfig
from stretto.front.codec import Codec
from stretto.front.intake import Intake
from stretto.stages.stage import StageInfo


@pytest.fixture(scope="package")
def codec(smollm):
    return Codec.load(smollm, EngineConfig(str(smollm)))


@pytest.fixture
def intake(codec):
    info = StageInfo(
        vocab_size=49152,
        max_model_len=64,
        system_fingerprint="fp_test",
        backend="none",
        threads=1,
        weight_bytes=0,
        cache_bytes=0,
    )
    return Intake(codec, info)

"""What each precision loses on a real model and real prose, as mean KL from transformers."""

import pytest

from benchmarks.divergence import mean_kl
from benchmarks.prose import prose_token_ids
from benchmarks.unscheduled import prompt_logits
from stretto.config import EngineConfig
from tests.support.models import reference_logits

# llama.cpp's Q8_0 and Q4_0, as `python -m benchmarks.quality` measures them: KL, and bytes.
PEER = {"q8": (0.004491, 143_025_408), "q4": (0.267938, 89_941_248)}


@pytest.fixture(scope="module")
def measure(smollm):
    token_ids = prose_token_ids(smollm, 2000)
    reference = reference_logits(smollm, token_ids)

    def loss_and_bytes(quantize):
        logits, nbytes = prompt_logits(EngineConfig(str(smollm), quantize=quantize), token_ids)
        return mean_kl(reference, logits), nbytes

    return loss_and_bytes


@pytest.mark.slow
def test_stored_weights_lose_next_to_nothing(measure):
    loss, _ = measure(None)
    assert loss < 0.001


@pytest.mark.slow
@pytest.mark.parametrize("quantize", PEER)
def test_quantising_loses_at_most_a_tenth_more_than_llama_cpp_at_no_more_bytes(measure, quantize):
    (loss, nbytes), (peer_loss, peer_bytes) = measure(quantize), PEER[quantize]
    assert loss <= 1.1 * peer_loss
    assert nbytes <= peer_bytes

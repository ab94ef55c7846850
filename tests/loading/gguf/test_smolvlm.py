"""The real SmolVLM, from files that llama.cpp's converter and quantiser made."""

import pytest
from skimage import data

from benchmarks.llama_cpp.convert import gguf_file, projector_file
from benchmarks.models import smolvlm
from stretto import LLM, SamplingParams

pytestmark = pytest.mark.slow

PHOTOGRAPHS = {"cat": data.chelsea, "coffee": data.coffee}


def describe(model, **options):
    def messages(photograph):
        picture = {"type": "image", "image": photograph(), "detail": "low"}
        return [{"role": "user", "content": [picture, {"type": "text", "text": "What is this?"}]}]

    llm, params = LLM(model, **options), SamplingParams(temperature=0, max_tokens=16)
    return [llm.chat(messages(each), params)[0] for each in PHOTOGRAPHS.values()]


def test_smolvlm_answers_as_its_safetensors_do_and_sensibly_at_q8_0():
    model = smolvlm()
    expected = describe(model.folder)
    floats, quantised = (
        describe(gguf_file(model, kind), mmproj=projector_file(model, kind))
        for kind in ("F16", "Q8_0")
    )
    for word, original, same, near in zip(PHOTOGRAPHS, expected, floats, quantised, strict=True):
        assert original.prompt_token_ids == same.prompt_token_ids == near.prompt_token_ids
        assert same.outputs[0].text == original.outputs[0].text
        assert word in near.outputs[0].text.lower()

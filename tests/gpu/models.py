"""Small random models on the GPU back end: against transformers, and against themselves."""

import json
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
from safetensors.numpy import save_file

from stretto.engine.request import AdapterSource
from stretto.loading.adapter import read_adapter
from tests.gpu.harness import normal
from tests.support.crowds import Subject, crowd_on, with_sound
from tests.support.encoders import TEXTS, build_encoder, embeddings, open_llm, scores
from tests.support.guessers import WRONG_AT_EACH_POSITION
from tests.support.models import (
    FAMILIES,
    build_model,
    encoder_input,
    random_tokens,
    reference_logits,
    reference_model,
)
from tests.support.requests import make_request
from tests.support.scenarios import SCENARIOS
from tests.support.speech import build_whisper
from tests.support.stages import open_stage, run
from tests.support.vision import (
    VISION_FAMILIES,
    Picture,
    VisionPrompt,
    build_vision_model,
    reference_vision_logits,
    stretto_vision_logits,
    vision_prompt,
)

EVERY_FAMILY = [*FAMILIES, *(f"{family} with pictures" for family in VISION_FAMILIES), "whisper"]
# Every kind of state, and every way to hold weights and keys: (family, stored, quantize, keys).
SUBJECTS = [
    ("llama", "bfloat16", None, "f16"),
    ("mistral", "bfloat16", "q4", "q8"),
    ("granite", "float32", None, "f32"),
    ("t5", "bfloat16", "q8", "f16"),
    ("qwen3_5_moe", "bfloat16", "q8", "f16"),
    ("gemma4_moe", "float16", None, "f16"),
    ("gemma3 with pictures", "bfloat16", None, "f16"),
    ("whisper", "float32", None, "f16"),
]
POOLERS = ("BertModel", "XLMRobertaForSequenceClassification")
LOGPROBS = 1e-3
_TEXT = random_tokens(50)
_PARTS = [_TEXT[:5], Picture(0), _TEXT[5:25]]


def build(folder, family, dtype="float32"):
    name = family.split()[0]
    if name == "whisper":
        return build_whisper(folder, dtype)
    if family.endswith("with pictures"):
        return build_vision_model(folder, VISION_FAMILIES[name], dtype)
    return build_model(folder, _recipe(family), dtype)


def _recipe(family):
    """Some releases of transformers, such as 5.17, normalise all of Mamba-2's groups as one."""
    from transformers.models.mamba2 import modeling_mamba2

    is_blind = family == "mamba2" and not hasattr(modeling_mamba2, "Mamba2RMSNormGated")
    return FAMILIES[family].but(n_groups=1) if is_blind else FAMILIES[family]


def check_against_transformers(folder, family):
    """A prompt is read in chunks and scored, and then an answer is generated, two steps deep."""
    request = _request(build(folder, family), family, "a", max_tokens=3, logprobs=0)
    stage = open_stage(folder, device="cuda", kv_cache_dtype="f32", max_num_batched_tokens=48)
    answer = run(stage, [replace(request, params=_scoring(request))], depth=2)["a", 0]
    assert answer.error is None, answer.error
    token_ids = request.prompt_token_ids + answer.token_ids
    logits = _reference(folder, family, request, token_ids[:-1]).astype(np.float64)
    assert answer.token_ids == logits[-3:].argmax(1).tolist()
    logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    got = [score.logprob for score in answer.prompt_scores + answer.scores]
    np.testing.assert_allclose(got, logprobs[np.arange(len(got)), token_ids[1:]], 0, LOGPROBS)


def check_pooling(folder, architecture):
    """An embedder or a reranker: beside the reference back end, and in a batch beside alone."""
    build_encoder(folder, architecture)

    def results(device, texts):
        llm = open_llm(folder, device=device)
        return np.array(
            embeddings(llm, texts) if architecture == "BertModel" else scores(llm, "cat", texts)
        )

    together = results("cuda", TEXTS)
    np.testing.assert_allclose(together, results("torch", TEXTS), 0, 1e-4)
    np.testing.assert_array_equal(results("cuda", TEXTS[-1:]), together[-1:])


def check_exactness(folder, family, stored, quantize, keys):
    """The whole of the exactness suite, which only a real GPU has the time for."""
    adapters = [_adapter(build(folder, family, stored), rank) for rank in (3, 18)]
    options = {"device": "cuda", "quantize": quantize, "kv_cache_dtype": keys}
    subject = crowd_on(folder, family, adapters, **options)
    for name, scenario in SCENARIOS.items():
        try:
            scenario(subject)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from error


def check_exactness_briefly(folder, family, stored, quantize, keys):
    """Two requests: batched, chunked, two steps deep and paused; then cached and with drafts."""
    first = _request(build(folder, family, stored), family, "a", max_tokens=4, logprobs=2)
    warm = replace(first.params, temperature=1.3, top_p=0.9, repetition_penalty=1.4, max_tokens=3)
    second = replace(first, request_id="b", params=warm, adapter=_adapter(folder, 3))
    options = {"device": "cuda", "quantize": quantize, "kv_cache_dtype": keys}
    subject = Subject(folder, options, [first, second])
    stage = subject.stage(max_num_batched_tokens=len(first.prompt_token_ids) + 9)

    def meddle(turn):
        stage.resume("a")
        for sequence in stage._scheduler.roster.find("a"):
            if sequence.row.output_token_ids and not sequence.pauses:
                stage.pause("a")

    assert subject.check(stage, depth=2, meddle=meddle)["a", 0].last.pauses == 1
    stage._scheduler.drafts.guesser = subject.guesser(WRONG_AT_EACH_POSITION[3:])
    assert subject.check(stage)["a", 0].last.cached_tokens >= 16
    assert stage.stats().accepted_tokens > 0


def _request(folder, family, name, **fields):
    if family.endswith("with pictures"):
        token_ids, media, axes = vision_prompt(folder, _PARTS)
        return make_request(name, token_ids, media=media, axes=axes, **fields)
    request = make_request(name, _TEXT, encoder_token_ids=encoder_input(folder), **fields)
    return with_sound(request) if family == "whisper" else request


def _scoring(request):
    return replace(request.params, prompt_logprobs=0)


def _reference(folder, family, request, token_ids):
    if family.endswith("with pictures"):
        if find_spec("PIL"):  # which transformers needs to cut some families' pictures
            return reference_vision_logits(folder, VisionPrompt(token_ids, request.media, None))
        answer = token_ids[len(request.prompt_token_ids) :]
        whole = vision_prompt(folder, [*_PARTS, answer])
        return stretto_vision_logits(folder, whole, device="torch")
    if family != "whisper":
        return reference_logits(folder, token_ids)
    import torch

    sound = torch.from_numpy(request.media[0].data.T[None])
    with torch.inference_mode():
        output = reference_model(folder)(sound, decoder_input_ids=torch.tensor([token_ids]))
    return output.logits[0].numpy()


def _adapter(model, rank):
    """In PEFT's format, on every module, but made without PEFT."""
    folder, shapes = model / f"rank-{rank}", open_stage(model, device="torch").info.adaptable
    tensors = {}
    for seed, (name, (outputs, inputs)) in enumerate(shapes.items()):
        for part, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            values = normal(*shape, seed=seed) * np.float32(0.4 / shape[1] ** 0.5)
            tensors[f"base_model.model.{name}.lora_{part}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(shapes)}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return AdapterSource(str(folder), read_adapter(folder, shapes).digest)

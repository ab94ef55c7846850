"""A model's modules are all run, as sentence-transformers runs them, or it is refused."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Dropout,
    LayerNorm,
    Normalize,
    Pooling,
)
from transformers import AutoModel

from stretto import SamplingParams
from stretto.errors import ModelError, RequestError
from stretto.models.pooling import REDUCTIONS
from tests.support.encoders import (
    TEXTS,
    WIDTH,
    assert_close,
    edit_json,
    embeddings,
    open_llm,
    reference_embeddings,
    reference_scores,
    save_with_modules,
    scores,
    write_json,
    write_tokenizer,
)
from tests.support.models import FAMILIES, edit_config, random_tokens, reference_model
from tests.support.stages import open_stage

PROMPTS = {"query": "Ask: ", "document": "the text is "}
DECODERS = [name for name, recipe in FAMILIES.items() if recipe.model_type != "t5"]


@pytest.fixture(scope="module")
def saved(small_encoder, tmp_path_factory):
    modules = [
        Pooling(WIDTH, ["mean", "cls"]),
        Dense(2 * WIDTH, 50),
        Dropout(0.5),
        Dense(50, 50, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        LayerNorm(50),
        Dense(50, 37, activation_function=None, use_residual=True),
        Normalize(),
    ]
    folder = tmp_path_factory.mktemp("modules")
    return save_with_modules(folder, small_encoder(), *modules, prompts=PROMPTS)


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def list_old_modules(folder, *kinds):
    """As versions 2 to 4 wrote it."""
    entries = [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{kind}" if index else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, kind in enumerate(("Transformer", *kinds))
    ]
    write_json(folder / "modules.json", entries)


def write_old_pooling(folder, *flags):
    modes = {f"pooling_mode_{flag}": True for flag in flags}
    settings = {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": False} | modes
    write_json(folder / "1_Pooling" / "config.json", settings)


@pytest.mark.parametrize("device", ["cpu", "torch"])
def test_every_module_is_run(saved, device):
    expected = reference_embeddings(saved, TEXTS)
    assert_close(embeddings(open_llm(saved, device=device), TEXTS), expected)


@pytest.mark.parametrize("device", ["cpu", "torch"])
def test_every_mode_agrees_and_nothing_else_is_normalised(small_encoder, tmp_path, device):
    assert set(REDUCTIONS) == set(Pooling.POOLING_MODES)
    save_with_modules(tmp_path, small_encoder("XLMRobertaModel"), Pooling(WIDTH, [*REDUCTIONS]))
    expected = reference_embeddings(tmp_path, TEXTS)
    assert_close(embeddings(open_llm(tmp_path, device=device), TEXTS), expected)


def test_the_older_files_give_the_modes_the_length_and_the_case(small_encoder, tmp_path):
    folder = shutil.copytree(small_encoder(), tmp_path / "model")
    list_old_modules(folder, "Pooling", "Dense", "Normalize")
    write_old_pooling(folder, "lasttoken", "max_tokens", "cls_token")
    (folder / "2_Dense").mkdir()
    Dense(3 * WIDTH, 20).save(str(folder / "2_Dense"))
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 30, "do_lower_case": True})
    llm = open_llm(folder)
    expected = reference_embeddings(folder, TEXTS)
    assert_close(embeddings(llm, TEXTS, truncate_prompt_tokens=-1), expected)
    with pytest.raises(RequestError, match="maximum context length is 30 tokens"):
        llm.embed(TEXTS)
    assert len(open_llm(folder, max_model_len=100).embed(TEXTS)) == len(TEXTS)


def test_prompts_and_a_saved_length_of_vector_are_honoured(folder):
    edit_json(
        folder / "config_sentence_transformers.json", default_prompt_name="query", truncate_dim=9
    )
    llm = open_llm(folder)
    queries = reference_embeddings(folder, TEXTS)
    documents = reference_embeddings(folder, TEXTS, prompt_name="document")
    assert_close(embeddings(llm, TEXTS), queries)
    assert_close(embeddings(llm, TEXTS, prompt_name="document"), documents)
    cosines = torch.cosine_similarity(torch.tensor(queries[1:2]), torch.tensor(documents))
    assert_close(scores(llm, TEXTS[1], TEXTS), cosines.numpy())
    with pytest.raises(RequestError, match=r"prompt_name must be one of this model's \(.*query"):
        llm.embed("a", prompt_name="question")


def test_an_encoder_without_modules_gives_its_mean_at_unit_length(small_encoder):
    folder = small_encoder("XLMRobertaForMaskedLM")
    expected = reference_embeddings(folder, TEXTS, normalize_embeddings=True)
    assert_close(embeddings(open_llm(folder), TEXTS), expected)


@pytest.mark.parametrize("activation", [None, torch.nn.Identity()])
def test_a_saved_cross_encoder_keeps_its_activation(small_encoder, tmp_path, activation):
    base = small_encoder("BertForSequenceClassification")
    CrossEncoder(str(base), activation_fn=activation).save(str(tmp_path), create_model_card=False)
    expected = reference_scores(tmp_path, "Who?", TEXTS)
    assert_close(scores(open_llm(tmp_path), "Who?", TEXTS), expected)


@pytest.mark.parametrize("family", DECODERS)
def test_every_decoder_gives_its_last_hidden_state_and_still_generates(
    small_model, tmp_path, family
):
    folder = shutil.copytree(small_model(family), tmp_path / "model")
    write_tokenizer(folder)
    prompt = {"prompt_token_ids": random_tokens(45)}
    with torch.inference_mode():
        token_ids = torch.tensor([prompt["prompt_token_ids"]])
        states = reference_model(folder).base_model(token_ids, use_cache=False).last_hidden_state
    expected = torch.nn.functional.normalize(states[:, -1]).numpy()
    for device in ("cpu", "torch"):
        llm = open_llm(folder, device=device)
        assert_close(embeddings(llm, prompt), expected)
    (answer,) = llm.generate(prompt, SamplingParams(max_tokens=2, ignore_eos=True))
    assert len(answer.outputs[0].token_ids) == 2


@pytest.fixture
def headless(small_model, tmp_path):
    """As Qwen3-Embedding is laid out."""
    AutoModel.from_pretrained(small_model("qwen3")).save_pretrained(tmp_path)
    assert "embed_tokens.weight" in load_file(tmp_path / "model.safetensors")
    write_tokenizer(tmp_path)
    list_old_modules(tmp_path, "Pooling", "Normalize")
    write_old_pooling(tmp_path, "lasttoken")
    return tmp_path


@pytest.mark.parametrize("architecture", ["Qwen3Model", "Qwen3ForCausalLM"])
def test_a_decoder_without_a_head_only_embeds(headless, architecture):
    edit_config(headless, architectures=[architecture])
    llm = open_llm(headless)
    assert_close(embeddings(llm, TEXTS), reference_embeddings(headless, TEXTS))
    with pytest.raises(RequestError, match="cannot generate"):
        llm.generate("a")


def test_a_decoder_is_refused_if_it_needs_more_than_its_last_row(headless):
    write_old_pooling(headless, "weightedmean_tokens")
    with pytest.raises(ModelError, match=r"pools by weightedmean, which needs .* every token"):
        open_llm(headless)
    edit_config(headless, is_causal=False)
    with pytest.raises(ModelError, match="is_causal must be true"):
        open_llm(headless)


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode must be among cls"),
        ("1_Pooling/config.json", {"include_prompt": False}, "include_prompt must be true"),
        ("2_Dense/config.json", {"in_features": 5}, "2_Dense/config.json, in_features must be 144"),
        ("2_Dense/config.json", {"activation_function": "my.Tanh"}, "activation_function must be"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "chat template"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task must"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "one of its prompts"),
        ("config_sentence_transformers.json", {"prompts": ["x"]}, "prompts must be an object"),
        ("config_sentence_transformers.json", {"activation_fn": "torch.nn.Tanh"}, "through 'Tanh'"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(folder, file, changes, cause):
    edit_json(folder / file, **changes)
    with pytest.raises(ModelError, match=cause):
        open_llm(folder)


@pytest.mark.parametrize(
    ("index", "changes", "cause"),
    [
        (2, {"type": "sentence_transformers.models.CNN"}, "lists 'CNN', which is not implemented"),
        (2, {"type": "custom.Dense"}, "lists 'custom.Dense'"),
        (1, {"type": "sentence_transformers.models.Router"}, "begins with Transformer and Router"),
        (1, {"path": "lost"}, "lost/config.json is missing"),
        (2, {"path": "../elsewhere"}, "a path inside the model's folder"),
    ],
)
def test_a_module_that_cannot_be_run_is_refused_by_name(folder, index, changes, cause):
    modules = json.loads((folder / "modules.json").read_text())
    modules[index] |= changes
    write_json(folder / "modules.json", modules)
    with pytest.raises(ModelError, match=cause):
        open_llm(folder)


def test_a_module_whose_weights_are_not_safetensors_is_refused(folder):
    (folder / "2_Dense/model.safetensors").rename(folder / "2_Dense/pytorch_model.bin")
    with pytest.raises(ModelError, match=r"2_Dense has no model\.safetensors"):
        open_llm(folder)


def test_the_fingerprint_covers_the_pooling(saved, folder):
    def fingerprint(folder):
        return open_stage(folder).info.system_fingerprint

    seen = [fingerprint(saved)]
    assert fingerprint(folder) == seen[0]
    edit_json(folder / "1_Pooling/config.json", pooling_mode=["max", "cls"])
    seen.append(fingerprint(folder))
    weights = folder / "2_Dense/model.safetensors"
    save_file({name: np.negative(each) for name, each in load_file(weights).items()}, weights)
    seen.append(fingerprint(folder))
    write_json(folder / "modules.json", json.loads((folder / "modules.json").read_text())[:-1])
    seen.append(fingerprint(folder))
    assert len(set(seen)) == 4

"""BERT and XLM-RoBERTa give transformers' hidden states and scores, on both back ends."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from stretto.errors import ModelError
from tests.support.encoders import POSITIONS, TEXTS, assert_close, open_llm, scores
from tests.support.models import edit_config, random_tokens, stretto_logits

# XLM-RoBERTa gives no position to its padding token, 1.
TOKENS = [max(token, 2) for token in random_tokens(POSITIONS)]
DEVICES = pytest.mark.parametrize("device", ["cpu", "torch"])


@pytest.fixture
def folder(small_encoder, tmp_path):
    return shutil.copytree(small_encoder("BertForMaskedLM"), tmp_path / "model")


@DEVICES
@pytest.mark.parametrize("family", ["Bert", "XLMRoberta"])
@pytest.mark.parametrize("head", ["Model", "ForMaskedLM"])
def test_hidden_states_agree_up_to_the_last_position(small_encoder, family, head, device):
    folder = small_encoder(family + head)
    with torch.inference_mode():
        expected = AutoModel.from_pretrained(folder)(torch.tensor([TOKENS])).last_hidden_state[0]
    assert expected.std() >= 1
    assert_close(stretto_logits(folder, TOKENS, device=device), expected.numpy(), atol=1e-3)


@DEVICES
@pytest.mark.parametrize("family", ["Bert", "XLMRoberta"])
def test_a_cross_encoders_logits_agree(small_encoder, tmp_path, family, device):
    folder = shutil.copytree(small_encoder(f"{family}ForSequenceClassification"), tmp_path / "m")
    edit_config(folder, sbert_ce_default_activation_function="torch.nn.Identity")
    query = "Where is the cat?"
    pairs = AutoTokenizer.from_pretrained(folder)(
        [query] * len(TEXTS), TEXTS, padding=True, return_tensors="pt"
    )
    with torch.inference_mode():
        expected = AutoModelForSequenceClassification.from_pretrained(folder)(**pairs).logits[:, 0]
    assert expected.std() > 0.02
    assert_close(scores(open_llm(folder, device=device), query, TEXTS), expected.numpy())


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.removeprefix("bert."),
        lambda name: name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"),
    ],
)
def test_tensors_are_found_under_their_other_names(folder, rename):
    expected = stretto_logits(folder, TOKENS)
    tensors = load_file(folder / "model.safetensors")
    renamed = {rename(name): tensor for name, tensor in tensors.items()}
    assert renamed.keys() != tensors.keys()
    save_file(renamed, folder / "model.safetensors")
    assert np.array_equal(stretto_logits(folder, TOKENS), expected)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type must be absolute"),
        ({"is_decoder": True}, "sets is_decoder"),
        ({"num_attention_heads": 5}, "hidden_size must be a multiple of its 5 heads"),
        ({"architectures": ["BertForTokenClassification"]}, "Classification' is not supported"),
        ({"architectures": ["BertForSequenceClassification"]}, "no tensor bert.pooler.dense"),
        (
            {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "a", "1": "b"}},
            "a classifier with 2 labels",
        ),
    ],
)
def test_a_model_that_cannot_be_run_is_refused_with_its_cause(folder, changes, cause):
    edit_config(folder, **changes)
    with pytest.raises(ModelError, match=cause):
        open_llm(folder)

"""Choosing one model among files named as publishers name them."""

import pytest

from stretto.errors import ModelError
from stretto.loading.gguf.names import DEFAULT_TAGS, choose_model, find_models

FILES = [
    *("README.md", "mmproj-F16.gguf", "M-mmproj-Q8_0.gguf", "imatrix.gguf", "M-BF16.imatrix.gguf"),
    *("M-Q4_K_M.gguf", "M-Q4_K_S.gguf", "M-UD-Q4_K_XL.gguf", "M-Q2_K.gguf", "M-Q2_K_L.gguf"),
    *("M.IQ4_XS.gguf", "m-fp16.gguf", "M-BF16.gguf", "M-BF16-TQ1_0.gguf", "M-Q3_K-imatrix.gguf"),
    *("Q8_0/M-00001-of-00002.gguf", "Q8_0/M-00002-of-00002.gguf", "M-MXFP4_MOE.gguf"),
    *("m-q5_0.gguf", "m-q5_0-00001-of-00002.gguf", "m-q5_0-00002-of-00002.gguf"),
    *("M-Q6_K.gguf", "M-UD-Q6_K.gguf", "big-Q5_1.gguf", "small-Q5_1.gguf"),
    *("mtp-M-Q4_K_M.gguf", "MTP/mtp-M-BF16.gguf", "eagle3-M-Q2_K.gguf", "M-MTP-Q3_K_M.gguf"),
]


def choose(tag, files=FILES):
    return choose_model("acme/M", find_models(files), tag, DEFAULT_TAGS)


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        (None, "M-Q4_K_M.gguf"),
        ("q4_k_m", "M-Q4_K_M.gguf"),
        ("Q2_K", "M-Q2_K.gguf"),
        ("IQ4_XS", "M.IQ4_XS.gguf"),
        ("UD-Q4_K_XL", "M-UD-Q4_K_XL.gguf"),
        ("Q4_K_XL", "M-UD-Q4_K_XL.gguf"),
        ("Q6_K", "M-Q6_K.gguf"),
        ("F16", "m-fp16.gguf"),
        ("fp16", "m-fp16.gguf"),
        ("BF16", "M-BF16.gguf"),
        ("TQ1_0", "M-BF16-TQ1_0.gguf"),
        ("Q3_K", "M-Q3_K-imatrix.gguf"),
        ("Q8_0", "Q8_0/M-00001-of-00002.gguf"),
        ("Q5_0", "m-q5_0.gguf"),
        ("MXFP4_MOE", "M-MXFP4_MOE.gguf"),
        ("small-q5_1.gguf", "small-Q5_1.gguf"),
        ("small-Q5_1", "small-Q5_1.gguf"),
        ("big", "big-Q5_1.gguf"),
        ("Q3_K_M", "M-MTP-Q3_K_M.gguf"),
    ],
)
def test_a_tag_names_one_model(tag, file):
    assert choose(tag) == file


@pytest.mark.parametrize("tag", ["Q4_K", "Q4", "K_M", "Q4_XS", "mmproj-F16.gguf"])
def test_part_of_a_tag_names_none_and_the_error_lists_those_that_do(tag):
    with pytest.raises(
        ModelError, match=rf"no GGUF model '{tag}': .* Q4_K_M, Q4_K_S, .*UD-Q4_K_XL"
    ):
        choose(tag)


def test_a_tag_that_two_models_share_asks_for_a_file():
    with pytest.raises(ModelError, match=r"several .* one of big-Q5_1\.gguf, small-Q5_1\.gguf\.$"):
        choose("Q5_1")


def test_without_a_tag_or_a_default_there_must_be_one_model():
    assert choose(None, ["a-F16.gguf", "a-Q8_0.gguf"]) == "a-Q8_0.gguf"
    assert choose(None, ["model.gguf", "mmproj.gguf"]) == "model.gguf"
    with pytest.raises(ModelError, match="one of F16, Q6_K"):
        choose(None, ["a-F16.gguf", "a-Q6_K.gguf"])


def test_the_type_that_a_model_was_made_from_does_not_name_it():
    with pytest.raises(ModelError, match="no GGUF model 'BF16'"):
        choose("BF16", ["M-BF16-TQ1_0.gguf"])

"""What a GGUF file says beside its weights, and the same model however it is laid out."""

import subprocess
import sys

import numpy as np
import pytest

from stretto.errors import ModelError
from stretto.loading.folder import GenerationDefaults
from stretto.loading.gguf.names import part_names
from stretto.loading.source import open_source
from tests.support.gguf_models import contents_of, like_q4_k_m
from tests.support.models import random_tokens, stretto_logits
from tests.support.stages import open_stage

TOKENS = random_tokens(10)


def test_metadata_reads_as_it_was_written(llama, tmp_path):
    added = {"text": "é\0", "words": ["a", "", "ü"], "numbers": [-1, 2], "flag": True, "real": 0.7}
    llama.metadata |= added
    metadata = open_source(llama.write(tmp_path / "m.gguf")).vocabulary()
    assert list(metadata) == list(llama.metadata)
    assert {key: metadata[key] for key in added} | {"numbers": list(metadata["numbers"])} == added


def test_sampling_defaults_come_from_the_file(llama, tmp_path):
    assert (
        open_source(llama.write(tmp_path / "a.gguf")).generation_defaults() == GenerationDefaults()
    )
    given = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1}
    llama.metadata |= {f"general.sampling.{key}": value for key, value in given.items()}
    defaults = open_source(llama.write(tmp_path / "b.gguf")).generation_defaults()
    assert defaults == GenerationDefaults(*given.values())
    llama.metadata["general.sampling.top_p"] = 7.0
    with pytest.raises(ModelError, match=r"c\.gguf, top_p"):
        open_source(llama.write(tmp_path / "c.gguf")).generation_defaults()


def test_every_suppressed_token_comes_from_the_file(llama, tmp_path):
    llama.metadata["tokenizer.ggml.suppress_tokens"] = list(range(200))
    defaults = open_source(llama.write(tmp_path / "m.gguf")).generation_defaults()
    assert defaults.suppressed_ids == tuple(range(200))


@pytest.mark.parametrize("layout", [{}, {"small_first_shard": True}])
def test_any_part_or_its_folder_names_a_split_model(llama, tmp_path, layout):
    whole = llama.write(tmp_path / "whole.gguf")
    (folder := tmp_path / "split").mkdir()
    first = llama.write(folder / "m.gguf", split_max_tensors=8, **layout)
    parts = [folder / name for name in part_names(first.name)]
    assert len(parts) >= 3
    for path in (*parts, folder):
        assert np.array_equal(stretto_logits(path, TOKENS), stretto_logits(whole, TOKENS))
    assert open_stage(first).info.system_fingerprint == open_stage(whole).info.system_fingerprint


@pytest.mark.parametrize("alignment", [1, 4096])
def test_a_file_may_have_any_alignment_and_any_name(llama, tmp_path, alignment):
    expected = stretto_logits(llama.write(tmp_path / "m.gguf"), TOKENS)
    llama.metadata["general.alignment"] = alignment
    assert np.array_equal(stretto_logits(llama.write(tmp_path / "sha256-0a1b"), TOKENS), expected)


def test_the_fingerprint_follows_the_content_and_not_the_name(llama, tmp_path):
    def fingerprint(contents, name="m.gguf"):
        return open_stage(contents.write(tmp_path / name)).info.system_fingerprint

    seen = [fingerprint(llama)]
    assert fingerprint(llama, "other.gguf") == seen[0]
    seen.append(fingerprint(llama.stored_as(lambda name: "F16")))
    llama.metadata["llama.rope.freq_base"] = 500.0
    seen.append(fingerprint(llama))
    llama.tensors["blk.1.ffn_up.weight"] *= 2
    seen.append(fingerprint(llama))
    llama.tensors["rope_freqs.weight"] = np.full(6, 2, np.float32)
    seen.append(fingerprint(llama))
    assert len(set(seen)) == 5


def test_a_file_of_tuned_types_is_read_without_the_gguf_package(original, tmp_path):
    contents = contents_of(original("blocked")).stored_as(like_q4_k_m)
    script = (
        "import sys; sys.modules['gguf'] = None\n"
        "from pathlib import Path; from stretto.loading.model import open_source\n"
        "open_source(Path(sys.argv[1])).checkpoint().read('lm_head.weight', (203, 256))"
    )
    subprocess.run([sys.executable, "-c", script, contents.write(tmp_path / "m.gguf")], check=True)

"""A cut-off or inconsistent file is refused by name, before a back end sees any of it."""

import struct
import tracemalloc

import numpy as np
import pytest

from stretto.backends.registry import open_backend
from stretto.config import EngineConfig
from stretto.errors import ModelError
from stretto.loading.gguf.header import read_header
from stretto.loading.model import load_model
from tests.loading.gguf.fuzzing import assert_any_value_is_safe
from tests.support.gguf_models import GGUF_FAMILIES, contents_of

TRIALS = 100
FUZZED = ["llama", "gemma3", "mamba2", "granite", "qwen3_moe", "qwen3_5", "qwen3_5_moe"]
FUZZED += ["gemma4", "gemma4_moe", "gpt_oss", "lfm2", "phi3", "gpt2"]


def assert_refused(file, cause):
    """There is no back end, so reaching for one fails the test."""
    with pytest.raises(ModelError, match=cause) as refusal:
        load_model(file, EngineConfig(str(file)), None)
    assert str(file.parent) in str(refusal.value)
    assert "\n" not in str(refusal.value)


def put(code, value, after=b"", skip=0):
    """Overwrites a number, `skip` bytes after the first occurrence of `after`."""

    def change(data):
        struct.pack_into(code, data, data.index(after) + len(after) + skip, value)
        return data

    return change


NORM, Q = b"blk.0.attn_norm.weight", b"blk.0.attn_q.weight"
# After a tensor's name come its count of dimensions (4 bytes), each one (8), type (4) and offset.
DAMAGE = {
    "has 0 bytes": lambda data: b"",
    "has 20 bytes": lambda data: data[:20],
    "cut off or damaged: it has 300 bytes, and .*key": lambda data: data[:300],
    "cut off or damaged: .* the tensor '.*' needs": lambda data: data[:-40],
    "Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "not a GGUF file: it starts with b'<!DO'": lambda data: b"<!DOCTYPE html>",
    "version 1 of GGUF": put("<I", 1, skip=4),
    "version 4 of GGUF": put("<I", 4, skip=4),
    "big-endian": put(">I", 3, skip=4),
    f"claims {2**60} tensors": put("<Q", 2**60, skip=8),
    f"claims {2**60} keys": put("<Q", 2**60, skip=16),
    "key number 1 needs": put("<Q", 2**63, skip=24),
    "'words' has values of the unknown type 13": put("<I", 13, b"words"),
    "'words' has values of the unknown type 9": put("<I", 9, b"words", 4),
    f"'words' claims {2**40} strings": put("<Q", 2**40, b"words", 8),
    "'words' needs": put("<Q", 2**64 - 1, b"words", 16),
    "'numbers' needs": put("<Q", 2**40, b"numbers", 8),
    "'numbers' appears twice": lambda data: data.replace(b"numberz", b"numbers"),
    "general.alignment is 24": put("<I", 24, b"general.alignment", 4),
    "attn_norm.weight' has 5 dimensions": put("<I", 5, NORM),
    "attn_norm.weight' has the empty shape": put("<Q", 0, NORM, 4),
    "attn_norm.weight' needs": put("<Q", 2**62, NORM, 4),
    "attn_norm.weight' has the unknown type 999": put("<I", 999, NORM, 12),
    "attn_norm.weight' is Q4_0_4_8, which GGUF has dropped: use .* Q4_0": put("<I", 32, NORM, 12),
    "attn_q.weight' has rows of 72, but Q4_K has blocks of 256": put("<I", 12, Q, 20),
    "attn_q.weight' starts at 8, which is not a multiple of 32": put("<Q", 8, Q, 24),
    "attn_q.weight' needs": put("<Q", 2**40, Q, 24),
    "attn_q.weight' overlaps": put("<Q", 32, Q, 24),
    "repeats the tensor 'blk.0.attn_q": lambda data: data.replace(b"0.attn_v", b"0.attn_q"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_header(llama, tmp_path, cause):
    llama.metadata |= {"words": ["a", "b"], "numbers": [1], "numberz": [2], "general.alignment": 32}
    file = llama.write(tmp_path / "m.gguf")
    file.write_bytes(DAMAGE[cause](bytearray(file.read_bytes())))
    assert_refused(file, cause)


def floats(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"general.architecture": "t5"}, "'t5', which is not supported .* one of llama"),
        ("llama", {"general.architecture": None}, "architecture None"),
        ("llama", {"general.architecture": [1, 2]}, r"architecture \[1, 2\]"),
        ("llama", {"general.architecture": "clip"}, "is a projector"),
        ("llama", {"general.type": "adapter"}, "is a LoRA adapter"),
        ("llama", {"general.type": "imatrix"}, "is an importance matrix"),
        ("llama", {"split.count": 3}, "one of 3 parts, but its name"),
        ("llama", {"llama.expert_count": 8}, "sets llama.expert_count to 8"),
        ("llama", {"llama.attention.causal": False}, "sets llama.attention.causal to False"),
        ("llama", {"llama.embedding_length": None}, "no llama.embedding_length"),
        ("llama", {"llama.attention.layer_norm_rms_epsilon": None}, "no llama.attention.layer_n"),
        ("llama", {"llama.context_length": "long"}, "context_length must be a whole number"),
        ("llama", {"llama.feed_forward_length": [100, 50]}, "feed_forward_length must be"),
        ("llama", {"llama.rope.freq_base": float("nan")}, "freq_base must be a number"),
        ("llama", {"llama.rope.dimension_count": 6}, "must be the whole of a head"),
        ("llama", {"llama.attention.key_length": 2**30}, "key_length must be even, and fit"),
        ("llama", {"llama.attention.head_count_kv": [2, 3]}, "the same in each layer"),
        ("llama", {"llama.block_count": 2**30}, "block_count must be no more"),
        ("llama", {"llama.block_count": 3}, "no tensor blk.2.attn_norm.weight"),
        ("llama", {"llama.block_count": 1}, "holds the tensor 'blk.1.* no place"),
        ("llama", {"token_embd.weight": None}, "no tensor token_embd.weight"),
        ("llama", {"tokenizer.ggml.tokens": ["a"] * 204}, "204 tokens, but .* rows for 203"),
        ("llama", {"blk.1.ffn_down.weight": None}, "no tensor blk.1.ffn_down.weight"),
        ("llama", {"blk.1.ffn_down.weight": floats(100, 72)}, r"\(100, 72\), but .* \(72, 100\)"),
        ("llama", {"blk.0.attn_qkv.weight": floats(120, 72)}, "holds the tensor 'blk.0.attn_qkv"),
        ("llama", {"blk.0.attn_qkv.weight": floats(121, 72)}, "heads do not fill"),
        ("llama", {"output.bias": floats(203)}, "holds the tensor 'output.bias'"),
        ("llama", {"rope_freqs.weight": floats(5)}, "rope_freqs.weight must be 6 numbers"),
        ("llama", {"rope_freqs.weight": floats(6) * 0}, "rope_freqs.weight must be 6 numbers"),
        ("gemma3", {"gemma3.final_logit_softcapping": 30.0}, "sets gemma3.final_logit_softcap"),
        ("mamba", {"mamba.ssm.dt_b_c_rms": True}, "sets mamba.ssm.dt_b_c_rms"),
        ("granite", {"blk.0.ffn_up_exps.weight": None}, "no tensor blk.0.ffn_up_exps.weight"),
        ("granite", {"granitehybrid.attention.head_count_kv": [0, 2]}, "or a list of 3"),
        ("gemma4", {"gemma4.attention.key_length_swa": 2**30}, "length_swa must be even, and fit"),
        ("gemma4", {"rope_freqs.weight": None}, "no tensor rope_freqs.weight"),
        ("qwen3_5", {"blk.0.ssm_beta_alpha.weight": floats(11, 72)}, "heads do not fill"),
        ("qwen3_5", {"qwen35.nextn_predict_layers": 3}, "block_count must be"),
    ],
)
def test_contents_that_make_no_model(original, tmp_path, family, changes, cause):
    contents = contents_of(original(family))
    for key, value in changes.items():
        section = contents.tensors if key.endswith((".weight", ".bias")) else contents.metadata
        section[key] = value
        if value is None:
            del section[key]
    assert_refused(contents.write(tmp_path / "m.gguf"), cause)


def test_a_file_that_is_only_a_vocabulary(llama, tmp_path):
    llama.tensors.clear()
    assert_refused(llama.write(tmp_path / "m.gguf"), "has no tensors, only metadata")


def test_a_decay_that_the_converter_cannot_have_written(original, tmp_path):
    contents = contents_of(original("mamba"))
    contents.tensors["blk.1.ssm_a"] *= -1
    file = contents.write(tmp_path / "m.gguf")
    with pytest.raises(ModelError, match=r"m\.gguf is damaged: the tensor blk\.1\.ssm_a"):
        load_model(file, EngineConfig(str(file)), open_backend("cpu", 1))


def test_parts_that_are_missing_misplaced_or_of_another_set(llama, tmp_path):
    first = llama.write(tmp_path / "m.gguf", split_max_tensors=8)
    second, third = (tmp_path / f"m-0000{number}-of-00003.gguf" for number in (2, 3))
    third.unlink()
    assert_refused(first, "part .*m-00003-of-00003.gguf is missing")
    third.write_bytes(second.read_bytes())
    assert_refused(second, "not of one set")
    llama.write(tmp_path / "m.gguf", split_max_tensors=8)
    llama.write(tmp_path / "other.gguf", split_max_tensors=7)
    (tmp_path / "other-00001-of-00003.gguf").replace(first)
    assert_refused(first, "not of one set")


@pytest.mark.parametrize("family", FUZZED)
def test_any_value_of_a_key_loads_or_is_refused_in_little_memory(original, tmp_path, family):
    assert_any_value_is_safe(contents_of(original(family)), file := tmp_path / "m.gguf", file)


@pytest.mark.slow
@pytest.mark.parametrize("family", FUZZED)
def test_any_change_to_a_header_loads_or_is_refused_in_little_memory(original, tmp_path, family):
    file = contents_of(original(family)).write(tmp_path / "m.gguf")
    whole, backend = file.read_bytes(), open_backend("cpu", 1)
    header_bytes = min(tensor.start for tensor in read_header(file).tensors)
    rng, refusals = np.random.default_rng(list(GGUF_FAMILIES).index(family)), 0
    tracemalloc.start()
    try:
        for trial in range(TRIALS):
            # Half of the changes go to the keys, which are a small part of the header.
            at = int(rng.integers(header_bytes if trial % 2 else whole.index(b".weight")))
            byte = rng.choice([0, 1, 0x7F, 0xFF, whole[at] ^ 1 << rng.integers(8)])
            changed = whole[:at] + bytes([byte]) + whole[at + 1 :]
            file.write_bytes(changed if trial % 10 else whole[: rng.choice([at, at * 50])])
            try:
                load_model(file, EngineConfig(str(file)), backend)
            except ModelError:
                refusals += 1
        assert tracemalloc.get_traced_memory()[1] < 10 * len(whole)
    finally:
        tracemalloc.stop()
    assert TRIALS / 2 < refusals < TRIALS

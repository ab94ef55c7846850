"""Checks an installed Stretto, with no network and nothing but the core's dependencies.

It writes a small Llama that counts, and asks `stretto run` and `stretto serve` to go on from "one".
Its arguments are passed to `stretto serve`. cibuildwheel runs it on each wheel.
"""

import json
import os
import re
import struct
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tokenizers

from stretto.backends.native import _core

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven"]
_WIDTH = 64
_PATIENCE_S = 900  # `make run` compiles before it serves


def write_counter(folder):
    """Its head maps each word's axis to the next word, and its layer is too weak to change that."""
    random = np.random.default_rng(0)
    embedding = np.eye(len(WORDS), _WIDTH)
    tensors = {
        "model.embed_tokens": embedding,
        "model.norm": np.ones(_WIDTH),
        "lm_head": np.roll(embedding, 1, axis=0),
    }
    for name in ("input_layernorm", "post_attention_layernorm"):
        tensors[f"model.layers.0.{name}"] = np.ones(_WIDTH)
    for name in [*(f"self_attn.{n}" for n in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"model.layers.0.{name}_proj"] = random.normal(0, 0.02, (_WIDTH, _WIDTH))
    _write_safetensors(folder / "model.safetensors", tensors)

    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": len(WORDS),
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 64,
        "tie_word_embeddings": False,
        "eos_token_id": 0,
    }
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = {f"▁{word}": index for index, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "▁zero"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def _write_safetensors(path, tensors):
    header, data = {}, b""
    for name, values in tensors.items():
        start, data = len(data), data + values.astype("<f4").tobytes()
        entry = {"dtype": "F32", "shape": values.shape, "data_offsets": [start, len(data)]}
        header[f"{name}.weight"] = entry
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


@contextmanager
def serving(*command, **options):
    """Gives the URL of the server that the command starts, and then stops it with SIGTERM."""
    with tempfile.NamedTemporaryFile() as file:
        log, deadline = Path(file.name), time.monotonic() + _PATIENCE_S
        process = subprocess.Popen(command, stdout=file, stderr=file, **options)
        try:
            while not (found := re.search(r"Serving .* at (http://\S+)/v1", log.read_text())):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            yield found[1]
        finally:
            process.terminate()
            process.wait(_PATIENCE_S)
        assert "Traceback" not in log.read_text(), log.read_text()


def fetch(url, **body):
    """With a body, it is a POST."""
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(url, data, {"content-type": "application/json"})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=_PATIENCE_S) as response:
        return response.read()


def main(flags):
    stretto = Path(sys.executable).with_name("stretto")
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        write_counter(Path(folder))
        for isa in _core.instruction_sets():
            command = [stretto, "run", folder, "one", "--temperature", "0", "--quantize", "q8"]
            said = subprocess.check_output(command, env=os.environ | {"STRETTO_ISA": isa})
            assert said.decode().split() == WORDS[2:], (isa, said)
            print(f"run counts on {isa}")
        with serving(stretto, "serve", folder, "--port", "0", *flags) as url:
            reply = json.loads(fetch(f"{url}/v1/completions", prompt="one", temperature=0))
            assert reply["choices"][0]["text"].split() == WORDS[2:], reply
            assert b"<title>" in fetch(f"{url}/")
            print("serve counts")


if __name__ == "__main__":
    main(sys.argv[1:])

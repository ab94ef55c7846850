"""Makes a model's GGUF files, with llama.cpp's own converter and quantiser."""

from pathlib import Path

from benchmarks.cache import cached
from benchmarks.llama_cpp.build import VERSION, binary_folder, peer_python, source_folder
from benchmarks.models import Model
from benchmarks.processes import call

_AS_STORED = "BF16"


def gguf_file(model: Model, kind: str) -> Path:
    """`kind` is any type that llama-quantize makes, such as `Q4_K_M`."""
    if kind == _AS_STORED:
        return _as_stored(model)
    return cached(
        _name(model, kind),
        lambda path: call(binary_folder() / "llama-quantize", _as_stored(model), path, kind),
    )


def _as_stored(model: Model) -> Path:
    def convert(path: Path) -> None:
        script = source_folder() / "convert_hf_to_gguf.py"
        call(peer_python(), script, model.folder, "--outtype", "bf16", "--outfile", path)

    return cached(_name(model, _AS_STORED), convert)


def _name(model: Model, kind: str) -> str:
    return f"gguf-{VERSION}/{model.folder.name}-{kind}.gguf"

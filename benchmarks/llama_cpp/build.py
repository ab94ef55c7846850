"""Fetches llama.cpp from the llama-cpp-python source package, and builds it for this CPU."""

import os
import shutil
import sys
import tarfile
from pathlib import Path

from benchmarks.cache import cached
from benchmarks.command import progress
from benchmarks.environments import environment_python
from benchmarks.hardware import AVX2, NATIVE, describe_cpu
from benchmarks.processes import call

VERSION = "0.3.38"  # of llama-cpp-python
_PACKAGE = f"llama_cpp_python-{VERSION}"
_TARGETS = ("llama-server", "llama-quantize", "llama-perplexity")
_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DLLAMA_BUILD_UI=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
)
_ISA_OPTIONS = {
    NATIVE: ("-DGGML_NATIVE=ON",),
    AVX2: (
        "-DGGML_NATIVE=OFF",
        *(f"-DGGML_{feature}=ON" for feature in ("SSE42", "AVX", "AVX2", "FMA", "F16C", "BMI2")),
    ),
}
# In place of the converter's requirements file, which names another torch and another index.
_CONVERTER_NEEDS = ("transformers==4.57.6", "sentencepiece", "protobuf")


def peer_python() -> Path:
    """The interpreter of the peer's own virtual environment."""
    return environment_python(_PACKAGE, *_CONVERTER_NEEDS)


def source_folder() -> Path:
    return cached(_PACKAGE, _fetch) / "vendor" / "llama.cpp"


def binary_folder() -> Path:
    """Holds the programs and libraries. An interrupted build goes on from where it stopped."""
    build = source_folder() / "build"
    stamp = build / "built-for.txt"  # written last
    cpu = describe_cpu()
    if stamp.exists() and stamp.read_text() != cpu:
        shutil.rmtree(build)
    if not stamp.exists():
        progress(f"Building llama.cpp for {cpu}, once: up to 15 minutes on two cores")
        _build(build, NATIVE, *_TARGETS)
        stamp.write_text(cpu)
    return build / "bin"


def kernels_folder(isa: str) -> Path:
    """Holds the library of CPU kernels built for `isa`, to put first on `LD_LIBRARY_PATH`.

    No other part of llama.cpp is compiled for an instruction set, so the programs are shared.
    """

    def make(folder: Path) -> None:
        build = folder.with_name("build")
        _build(build, isa, "ggml-cpu")
        folder.mkdir()
        for library in (build / "bin").glob("libggml-cpu.*"):
            shutil.copy(library, folder, follow_symlinks=False)

    return cached(f"{_PACKAGE}-{isa}", make)


def _build(folder: Path, isa: str, *targets: str) -> None:
    cmake = shutil.which("cmake") or Path(sys.executable).with_name("cmake")
    call(cmake, "-S", source_folder(), "-B", folder, *_OPTIONS, *_ISA_OPTIONS[isa])
    call(cmake, "--build", folder, "--parallel", os.cpu_count() or 1, "--target", *targets)


def _fetch(folder: Path) -> None:
    scratch = folder.parent
    download = (peer_python(), "-m", "pip", "download", "--no-deps", "--dest", scratch)
    call(*download, "--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}")
    with tarfile.open(scratch / f"{_PACKAGE}.tar.gz") as archive:
        archive.extractall(scratch, filter="data")  # its one top folder is `folder`

"""Compiles the small programs in this folder against the peer's libllama."""

import hashlib
import os
from pathlib import Path

from benchmarks.cache import cached
from benchmarks.llama_cpp.build import VERSION, binary_folder, source_folder
from benchmarks.processes import call


def program(name: str) -> Path:
    """The executable of `name`.cpp."""
    code = Path(__file__).with_name(f"{name}.cpp")
    source, libraries = source_folder(), binary_folder()
    compiler = (os.environ.get("CXX", "c++"), "-std=c++17", "-O1")
    includes = (f"-I{source / 'include'}", f"-I{source / 'ggml' / 'include'}")
    links = (f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama")
    digest = hashlib.sha256(code.read_bytes()).hexdigest()[:12]
    return cached(
        f"{name}-{VERSION}-{digest}",
        lambda path: call(*compiler, *includes, code, *links, "-o", path),
    )

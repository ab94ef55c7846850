"""Installs OpenVINO GenAI, and runs its pipeline in a process that has no network."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.environments import environment_python
from benchmarks.errors import BenchmarkError
from benchmarks.hardware import describe_cpu
from benchmarks.processes import Program, running, without_network
from benchmarks.timing import Timing
from benchmarks.workloads import Request

VERSION = "2026.4.1.0"
TYPES = ("Q8_0", "Q4_0")  # of the files that it is compared on
_FLOAT_KV = "bf16" if "avx512_bf16" in describe_cpu() else "f16"  # bf16 fails without it
# Its hints for inference precision, input quantisation and pinning gain nothing over the defaults.
SETTINGS = {f"{dtype} KV": {"KV_CACHE_PRECISION": dtype} for dtype in ("u8", _FLOAT_KV)}
_SCHEDULER = {"enable_prefix_caching": True, "cache_size": 2, "max_num_batched_tokens": 1024}
_DRIVER = Path(__file__).with_name("driver.py")


@dataclass(frozen=True)
class Pipeline:
    """A loaded model. It keeps its prefix cache, so give it no prompt twice."""

    program: Program

    def answer(self, requests: Sequence[Request], clients: int) -> tuple[Timing, list[str]]:
        process = self.program.process
        job = {"requests": [asdict(request) for request in requests], "clients": clients}
        with contextlib.suppress(BrokenPipeError):  # its log says more
            process.stdin.write(json.dumps(job).encode() + b"\n")
        if not (line := process.stdout.readline()):
            raise self.program.failure(f"ended with status {process.wait()}")
        result = json.loads(line)
        asked = [request.output_tokens for request in requests]
        if result["output_tokens"] != asked:
            raise BenchmarkError(f"Asked for {asked} tokens, but got {result['output_tokens']}.")
        timing = Timing(result["seconds"], result["prompt_tokens"], None, sum(asked))
        return timing, result["texts"]


def peer_python() -> Path:
    return environment_python(
        f"openvino-genai-{VERSION}", f"openvino-genai=={VERSION}", torch=False
    )


@contextlib.contextmanager
def open_pipeline(file: Path, threads: int, setting: str) -> Iterator[Pipeline]:
    command = (*without_network(), peer_python(), _DRIVER, file)
    properties = {"INFERENCE_NUM_THREADS": threads, **SETTINGS[setting]}
    options = json.dumps({"scheduler": _SCHEDULER, "properties": properties})
    with running(*command, options, piped=True) as program:
        yield Pipeline(program)

"""The engines that are compared, each ready to time any workload on one GGUF file."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

from benchmarks.errors import BenchmarkError
from benchmarks.hardware import AVX2, NATIVE
from benchmarks.llama_cpp import build
from benchmarks.openvino import peer as openvino
from benchmarks.servers import PEER_SETTINGS, peer_command, serve, stretto_command
from benchmarks.timing import PROBE, Timing, check_probe, time_workload, warm_up, watch_cores
from benchmarks.workloads import Workload, make_requests

_VECTOR_FEATURE = re.compile(r"\b((?:AVX|AMX|NEON|SVE|MATMUL)\w*) = 1")
# Long enough for OpenVINO to compile kernels for prompts and for batches.
_OPENVINO_WARM_UP = Workload("warm-up", 4, 4, 0, 96, 8)


@dataclass(frozen=True)
class Trial:
    """What every side is given."""

    file: Path
    trained: bool  # False if its text is noise
    threads: int
    isa: str


class Side(Protocol):
    settings: Sequence[str]  # any of which may be its fastest

    def describe(self) -> str:
        """Its version and kernels. It also fails early if the side cannot run."""

    def time(self, workload: Workload, setting: str, seed: int) -> Timing: ...


@dataclass(frozen=True)
class Stretto:
    trial: Trial
    settings = ("",)

    def describe(self) -> str:
        from stretto.backends.native.device import choose_isa
        from stretto.version import __version__

        isa = choose_isa() if self.trial.isa == NATIVE else self.trial.isa
        return f"Stretto {__version__} ({isa})"

    def time(self, workload: Workload, setting: str, seed: int) -> Timing:
        command = stretto_command(self.trial.file, self.trial.threads, self.trial.isa)
        return _time_server(command, self.trial, workload, seed)


@dataclass(frozen=True)
class LlamaCpp:
    trial: Trial
    settings = PEER_SETTINGS

    def describe(self) -> str:
        with serve([*self._command("-c 4096"), "--verbosity", "4"]) as server:
            log = server.program.log.read_text(errors="replace")
        features = ", ".join(loaded_features(log, self.trial.isa))
        return f"llama.cpp from llama-cpp-python {build.VERSION} ({features})"

    def time(self, workload: Workload, setting: str, seed: int) -> Timing:
        return _time_server(self._command(setting), self.trial, workload, seed)

    def _command(self, setting: str) -> list[str]:
        return peer_command(self.trial.file, self.trial.threads, setting, self.trial.isa)


@dataclass(frozen=True)
class OpenVino:
    """Slow to load, so one process makes all of a setting's timings, and `lifetime` ends it.

    Each round has prompts of its own, so none is in the prefix cache.
    """

    trial: Trial
    lifetime: ExitStack
    _pipelines: dict[str, openvino.Pipeline] = field(default_factory=dict)
    settings = tuple(openvino.SETTINGS)

    def describe(self) -> str:
        openvino.without_network()
        return f"OpenVINO GenAI {openvino.VERSION}, in process"

    def time(self, workload: Workload, setting: str, seed: int) -> Timing:
        if setting not in self._pipelines:
            self._pipelines[setting] = self._load(setting)
        pipeline, requests = self._pipelines[setting], make_requests(workload, seed)
        return watch_cores(
            pipeline.program,
            self.trial.threads,
            lambda: pipeline.answer(requests, workload.clients)[0],
        )

    def _load(self, setting: str) -> openvino.Pipeline:
        opening = openvino.open_pipeline(self.trial.file, self.trial.threads, setting)
        pipeline = self.lifetime.enter_context(opening)
        _, [text] = pipeline.answer([PROBE], clients=1)
        if self.trial.trained:
            check_probe(text)
        pipeline.answer(make_requests(_OPENVINO_WARM_UP, seed=0), _OPENVINO_WARM_UP.clients)
        return pipeline


def loaded_features(log: str, isa: str) -> list[str]:
    """The vector features that llama.cpp's log says its kernels use, which must suit `isa`."""
    line = next((line for line in log.splitlines() if "system_info:" in line), "")
    features = _VECTOR_FEATURE.findall(line)
    if not features or (isa == AVX2 and set(features) != {"AVX", "AVX2"}):
        raise BenchmarkError(f"llama.cpp did not load its {isa} kernels. It wrote: {line!r}")
    return features


def _time_server(command: Sequence[str], trial: Trial, workload: Workload, seed: int) -> Timing:
    """A server for each timing: it is alone on the cores, and holds nothing from another run."""
    with serve(command) as server:
        warm_up(server.port, check_text=trial.trained)
        measure = partial(time_workload, server.port, workload, seed)
        return watch_cores(server.program, trial.threads, measure)

"""Piper voices, real or changed, and Piper itself as the oracle for them."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from piper import PiperConfig, PiperVoice, SynthesisConfig

from stretto.backends.native import _core
from stretto.config import EngineConfig
from stretto.loading.voice import read_settings, resolve_voice
from stretto.stages.host import Host
from stretto.stages.jobs import Job
from stretto.stages.speak.runtime import open_session
from stretto.stages.speak.stage import SpeakStage
from tests.support.jobs import Driver

STEADY = {"noise_scale": 0.0, "noise_w_scale": 0.0}


def real_voice(name: str = "en_US-ljspeech-medium") -> Path:
    return resolve_voice(f"rhasspy/piper-voices:{name}")


def changed_voice(
    folder: Path, change: Callable[[onnx.GraphProto], None] | None = None, **settings: object
) -> Path:
    path = folder / "changed.onnx"
    if change is None:
        path.symlink_to(real_voice())
    else:
        model = onnx.load(real_voice())
        change(model.graph)
        onnx.save(model, path)
    Path(f"{path}.json").write_text(json.dumps(read_settings(real_voice()) | settings))
    return path


def open_stage(path: Path, threads: int = 2, **settings) -> SpeakStage:
    config = EngineConfig(str(path), threads=threads, **settings)
    return SpeakStage(path, config, Host(config))


def start(stage: SpeakStage, request_id: str, *fragments: str, priority=0, **params) -> None:
    """Adds a job without noise, and feeds it all of its text."""
    stage.add(Job(request_id, STEADY | params, priority))
    for fragment in fragments:
        stage.feed(request_id, {"text": fragment})
    stage.feed(request_id, None)


def joined(pieces: list[dict]) -> tuple[np.ndarray, str]:
    assert all(piece["audio"].dtype == np.float32 for piece in pieces)
    audio = np.concatenate([np.zeros(0, np.float32), *(piece["audio"] for piece in pieces)])
    return audio, "".join(piece["text"] for piece in pieces)


def speak(stage: SpeakStage, text: str, **params) -> np.ndarray:
    """The job run alone. Its pieces must give back its text."""
    driver = Driver(stage)
    start(stage, "alone", text, **params)
    driver.run()
    assert driver.ends["alone"].finish_reason == "stop", driver.ends["alone"].error
    audio, said = joined(driver.pieces["alone"])
    assert said == text
    return audio


@cache
def _piper(path: Path) -> PiperVoice:
    return PiperVoice(open_session(path.read_bytes()), PiperConfig.from_dict(read_settings(path)))


def piper_says(path: Path, sentence: str, speaker_id: int | None = None) -> np.ndarray:
    config = SynthesisConfig(speaker_id, normalize_audio=False, **STEADY)
    (chunk,) = _piper(path).synthesize(sentence, config)
    return chunk.audio_float_array


def assert_same_sound(ours: np.ndarray, theirs: np.ndarray) -> None:
    assert np.abs(theirs).max() > 0.05
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-4)


def quantise_on_any_processor(monkeypatch) -> None:
    monkeypatch.setattr("stretto.stages.speak.graph.FAST_ISAS", _core.instruction_sets())


def decibels(sound: np.ndarray, reference: np.ndarray) -> float:
    return 20 * np.log10(np.linalg.norm(sound) / np.linalg.norm(reference))

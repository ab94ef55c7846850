"""A quantised voice stays near Piper's sound, and is quantised only where that is faster."""

import numpy as np
import pytest

from tests.support.voices import (
    assert_same_sound,
    decibels,
    open_stage,
    piper_says,
    quantise_on_any_processor,
    real_voice,
    speak,
)

TEXT = "The quick brown fox jumps."


@pytest.mark.parametrize(
    "name", ["en_US-ljspeech-medium", pytest.param("en_GB-cori-high", marks=pytest.mark.slow)]
)
def test_q4_means_q8_which_keeps_the_length_and_the_quiet(name, monkeypatch, caplog):
    quantise_on_any_processor(monkeypatch)
    path = real_voice(name)
    ours, theirs = speak(open_stage(path, quantize="q4"), TEXT), piper_says(path, TEXT)
    assert f"{name} is quantised to q8" in caplog.text
    assert len(ours) == len(theirs)
    assert -60 < decibels(ours - theirs, theirs) < -25
    ours, theirs = ours.reshape(-1, 256), theirs.reshape(-1, 256)
    quietest = np.argsort(np.linalg.norm(theirs, axis=1))[:8]
    assert abs(decibels(ours[quietest], theirs[quietest])) < 0.5


def test_a_voice_stays_in_float32_where_eight_bits_are_no_faster(monkeypatch, caplog):
    monkeypatch.setenv("STRETTO_ISA", "portable")
    stage = open_stage(real_voice(), quantize="q8")
    assert "en_US-ljspeech-medium stays in float32" in caplog.text
    assert_same_sound(speak(stage, "Hello."), piper_says(real_voice(), "Hello."))

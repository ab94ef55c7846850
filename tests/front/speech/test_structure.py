"""Transcripts that are held to a grammar, by the real whisper-tiny, on real speech."""

import numpy as np
import pytest

from benchmarks.speech import RATE, book
from stretto import LLM
from stretto.errors import RequestError
from tests.support.speech import whisper_tiny

COMMANDS = ["he might even have been made amiable himself", "he might have stayed", "stop"]


@pytest.fixture(scope="module")
def llm():
    return LLM(whisper_tiny(), threads=1, max_model_len=128)


@pytest.fixture(scope="module")
def speech():
    return book()[4]


def transcribe(llm, samples, **structure):
    (result,) = llm.transcribe((samples, RATE), language="en", structured_outputs=structure)
    return result


def test_the_choice_that_was_said_is_written_at_its_time(llm, speech):
    result = transcribe(llm, np.pad(speech.samples, (40 * RATE, 0)), choice=COMMANDS)
    (segment,) = result.segments
    assert result.text == segment.text == speech.text
    assert (segment.start, segment.end) == pytest.approx((40, 40 + speech.seconds), abs=0.3)


def test_words_that_were_not_said_are_forced_exactly_at_one_try_and_score_low(llm, speech):
    result = transcribe(llm, speech.samples, regex=" Quite other words , é ")
    assert result.text == " Quite other words , é "
    assert (result.segments[0].temperature, result.segments[0].avg_logprob < -2) == (0, True)


@pytest.mark.parametrize("level", [0, 0.05])
def test_silence_and_noise_give_no_choice(llm, level):
    noise = np.random.default_rng(0).normal(0, level, 5 * RATE)
    assert transcribe(llm, noise, choice=COMMANDS).segments == []


@pytest.mark.parametrize(
    ("repeats", "structure", "words"),
    [
        (12, {"choice": COMMANDS}, "at most 30 s after its first sound"),
        (1, {"regex": "(he might ){60}"}, "did not complete structured_outputs in 64 tokens"),
        (1, {"regex": "("}, "cannot be enforced"),
        (1, {"words": COMMANDS}, "one of the keys"),
    ],
)
def test_what_could_not_fit_is_refused(llm, speech, repeats, structure, words):
    with pytest.raises(RequestError, match=words):
        transcribe(llm, np.tile(speech.samples, repeats), **structure)

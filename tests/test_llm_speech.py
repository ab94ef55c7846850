"""`LLM.transcribe` with the real whisper-tiny, on real speech."""

import numpy as np
import pytest

from benchmarks.speech import RATE, Speech, book, joined, prompts, word_error_rate, words
from stretto import LLM
from stretto.errors import RequestError
from tests.support.speech import reference_transcripts, whisper_tiny


@pytest.fixture(scope="module")
def llm():
    return LLM(whisper_tiny(), threads=1)


def transcribe(llm, *speeches, **options):
    return llm.transcribe([(speech.samples, RATE) for speech in speeches], **options)


def test_a_short_recording_gives_transformers_text_and_its_language(llm):
    speech = book()[0]
    (result,) = llm.transcribe(speech.wav())
    assert [result.text] == reference_transcripts(whisper_tiny(), [speech])
    assert (result.language, result.duration) == ("en", speech.seconds)


@pytest.mark.slow
def test_the_word_error_rate_is_within_a_point_of_transformers(llm):
    speeches = [joined(book()), prompts(150, seed=0)]
    truths = [speech.text for speech in speeches]
    ours = [result.text for result in transcribe(llm, *speeches, language="en")]
    theirs = reference_transcripts(whisper_tiny(), speeches)
    assert word_error_rate(truths, ours) <= word_error_rate(truths, theirs) + 1
    assert word_error_rate(truths[1:], ours[1:]) <= word_error_rate(truths[1:], theirs[1:]) + 1


@pytest.mark.parametrize("start_s", [26.5, 29])
def test_a_sentence_across_the_window_is_written_once_at_its_time(llm, start_s):
    before = joined(book())
    before = Speech(np.pad(before.samples, (0, round(start_s * RATE) - len(before.samples))), "")
    sentence = prompts(3, seed=3)
    (result,) = transcribe(llm, Speech(np.concatenate([before.samples, sentence.samples]), ""))
    late = [segment for segment in result.segments if segment.end > start_s + 1]
    assert words("".join(segment.text for segment in late)) == words(sentence.text)
    assert late[0].start == pytest.approx(start_s, abs=1)
    assert late[-1].end == pytest.approx(start_s + sentence.seconds, abs=1)


@pytest.mark.parametrize("level", [0, 1e-4, 3e-3, 0.05])
def test_silence_and_noise_give_an_empty_transcript(llm, level):
    (result,) = llm.transcribe((np.random.default_rng(0).normal(0, level, 10 * RATE), RATE))
    assert (result.text, result.segments, result.duration) == ("", [], 10)


@pytest.mark.slow
def test_eight_at_once_equal_each_alone():
    speeches = [prompts(32 if seed < 2 else 5, seed) for seed in range(8)]
    together, alone = (LLM(whisper_tiny(), quantize="q8", threads=n) for n in (2, 1))
    results = transcribe(together, *speeches, temperature=0.2)
    assert results == [transcribe(alone, speech, temperature=0.2)[0] for speech in speeches]
    assert together._engine.stage.stats().steps < alone._engine.stage.stats().steps / 2


@pytest.mark.slow
def test_a_short_context_loses_no_speech():
    speech = joined(book())
    (result,) = transcribe(LLM(whisper_tiny(), quantize="q8", threads=1, max_model_len=128), speech)
    assert len(words(result.text)) == pytest.approx(len(words(speech.text)), abs=3)


def test_recordings_may_come_from_any_iterable(llm):
    def quiet(seconds):
        return np.zeros(seconds * RATE), RATE

    assert [each.duration for each in llm.transcribe(map(quiet, (1, 2)))] == [1, 2]


def test_one_bad_recording_is_refused_before_any_is_computed(llm):
    steps = llm._engine.stage.stats().steps
    with pytest.raises(RequestError, match=r"audio\[1\] is not a sound file"):
        llm.transcribe([book()[0].wav(), b"text"])
    assert llm._engine.stage.stats().steps == steps


def test_a_fault_deep_in_one_recording_leaves_the_engine_free(llm):
    broken = np.concatenate([np.zeros(70 * RATE), [np.nan]])
    with pytest.raises(RequestError, match=r"audio\[1\] holds samples that are NaN"):
        llm.transcribe([book()[2].wav(), (broken, RATE)])
    assert llm._engine.stage.stats().cache_held_bytes == 0


def test_whisper_takes_no_text_prompt(llm):
    with pytest.raises(RequestError, match="transcri"):
        llm.generate("Hello")

"""The decisions over a long recording, with a script in the model's place."""

import json
import math
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from stretto.config import EngineConfig
from stretto.engine.request import TokenScore
from stretto.errors import RequestError, StageError
from stretto.front.codec import Codec
from stretto.front.speech.options import SpeechOptions
from stretto.front.speech.reader import Reader
from stretto.front.speech.subtitles import srt, vtt
from stretto.front.speech.transcriber import Transcriber
from stretto.media.log_mel import RATE
from stretto.media.recording import Recording
from stretto.outputs import TranscriptionSegment
from tests.support.speech import whisper_tiny

END, ZERO = 50257, 50364
LOOP = [0, " again and" * 40, 30]


@pytest.fixture(scope="module")
def intake():
    folder = whisper_tiny()
    info = SimpleNamespace(tasks=("transcribe",), max_model_len=448)
    return SimpleNamespace(codec=Codec.load(folder, EngineConfig(str(folder))), info=info)


def noise(seconds):
    return np.resize([0.1, -0.1], round(seconds * RATE))


def says(*parts, logprob=-0.1, no_speech=0.0, language="de", finish="stop"):
    """An answer, of texts and of timestamps in seconds."""
    return SimpleNamespace(**locals())


def run(intake, samples, answers, **options):
    """Returns the transcript, and the requests that asked for text."""
    tokenizer, left, asked = intake.codec.tokenizer, list(answers), []
    transcriber = Transcriber(
        Reader(intake, SpeechOptions(**options)), Recording((samples, RATE), "audio")
    )
    for requests in transcriber.rounds():
        for record in (request.record for request in requests):
            (choice,), answer = record.choices, left[0]
            if record.request.params.allowed_token_ids:
                choice.token_ids = tokenizer.encode(f"<|{answer.language}|>", False)
            elif not record.request.timestamps:
                logprob = math.log(answer.no_speech or 1e-9)
                record.prompt_scores = [TokenScore(0, logprob, 1, [], [])]
            else:
                asked.append(record.request)
                for part in answer.parts:
                    is_text = isinstance(part, str)
                    ids = tokenizer.encode(part, False) if is_text else [ZERO + round(part * 50)]
                    choice.token_ids += ids
                choice.token_ids += [END] if answer.finish == "stop" else []
                choice.finish_reason = answer.finish
                choice.scores = [TokenScore(t, answer.logprob, 1, [], []) for t in choice.token_ids]
        if any(request.record.request.timestamps for request in requests):
            left.pop(0)
    assert not left
    return transcriber.result(), asked


def timed(result):
    return [(segment.start, segment.text, segment.end) for segment in result.segments]


def test_a_stretch_that_runs_past_the_window_is_left_to_the_next(intake):
    answers = [says(0, " One.", 8, 9, " Two.", 21, 22, " Thr"), says(1, " Three.", 12.5)]
    result, _ = run(intake, noise(40), answers)
    assert timed(result) == [(0, " One.", 8), (9, " Two.", 21), (22, " Three.", 33.5)]
    assert (result.text, result.language, result.duration) == ("One. Two. Three.", "de", 40)


def test_the_next_window_begins_in_the_nearest_pause(intake):
    samples = noise(70)
    for start_s in (19.7, 49.5):
        samples[round(start_s * RATE) :][: RATE // 10] = 0
    answers = [says(0, " One.", 20, 20), says(0, " Two.", 15), says(0, " Three.", 5)]
    result, _ = run(intake, samples, answers)
    assert timed(result) == [
        (0, " One.", 19.76),
        (19.76, " Two.", 34.76),
        (49.56, " Three.", 54.56),
    ]


def test_a_stretch_that_ends_in_no_pause_is_read_again(intake):
    samples = noise(40)
    samples[round(21.9 * RATE) : round(22.1 * RATE)] = 0
    answers = [says(0, " One.", 22, 22, " Two", 28, 28), says(0, " Two, three.", 15)]
    result, _ = run(intake, samples, answers)
    assert timed(result) == [(0, " One.", 22), (22, " Two, three.", 37)]


def test_a_stretch_that_the_window_s_end_closed_is_read_again(intake):
    answers = [says(0, " One.", 20, 20, " Tw", 30), says(0, " Two.", 12)]
    assert timed(run(intake, noise(40), answers)[0]) == [(0, " One.", 20), (20, " Two.", 32)]


def test_a_stretch_that_fills_the_window_is_kept_and_none_outlasts_the_recording(intake):
    answers = [says(0, " One"), says(0, " two.", 9, 9, " Made up.", 20)]
    result, _ = run(intake, noise(34.567), answers)
    assert timed(result) == [(0, " One", 30), (30, " two.", 34.567)]


def test_no_speech_is_lost_when_the_tokens_run_out(intake):
    unclosed, closed = says(0, " One", finish="length"), says(0, " Two.", 4, finish="length")
    answers = [unclosed, unclosed, says(0, " One.", 5), closed, says(0, " Three.", 11)]
    result, _ = run(intake, noise(20), answers)
    assert timed(result) == [(0, " One.", 5), (5, " Two.", 9), (9, " Three.", 20)]


def test_a_context_too_short_for_a_transcript_is_refused(intake):
    info = SimpleNamespace(tasks=("transcribe",), max_model_len=32)
    with pytest.raises(RequestError, match="max-model-len to at least 128"):
        Reader(SimpleNamespace(codec=intake.codec, info=info), SpeechOptions())


def test_silence_is_passed_over_without_the_model(intake):
    samples = np.concatenate([np.zeros(70 * RATE), noise(5), np.zeros(60 * RATE)])
    result, _ = run(intake, samples, [says(0.2, " Hello.", 5)])
    assert timed(result) == [(70, " Hello.", 74.8)]
    assert result.duration == 135


@pytest.mark.parametrize("bad", [says(*LOOP), says(0, " Um.", 5, logprob=-1.1)])
def test_a_window_that_repeats_itself_or_is_unsure_is_tried_again_hotter(intake, bad):
    result, asked = run(intake, noise(10), [bad, bad, says(0, " Good.", 5)])
    assert [request.params.temperature for request in asked] == [0, 0.2, 0.4]
    assert len({request.params.seed for request in asked}) == 3
    assert len({request.media[0].digest for request in asked}) == 1
    assert (result.text, result.segments[0].temperature) == ("Good.", 0.4)


def test_if_every_try_fails_the_likeliest_that_does_not_repeat_is_kept(intake):
    unsure = [says(0, f" {n}.", 5, logprob=-2 - abs(n - 3)) for n in range(1, 6)]
    assert run(intake, noise(10), [says(*LOOP), *unsure])[0].text == "3."


def test_a_given_temperature_is_the_only_one_and_its_draws_follow_the_seed(intake):
    def params(**seed):
        return run(intake, noise(10), [says(*LOOP)], temperature=0.3, **seed)[1][0].params

    assert params().temperature == 0.3
    assert params() == params() != params(seed=1)


@pytest.mark.parametrize(
    "text, logprob, no_speech", [(" la" * 12, -1.1, 0.7), (" Thank you.", -0.7, 0.5)]
)
def test_a_window_with_no_speech_gives_no_text_and_no_language(intake, text, logprob, no_speech):
    music = says(0, text, 30, logprob=logprob, no_speech=no_speech, language="nn")
    result, _ = run(intake, noise(40), [music, says(0, " Hallo.", 5, no_speech=0.9)])
    assert (timed(result), result.language) == ([(30, " Hallo.", 35)], "de")


def test_a_prompt_goes_before_each_window_and_stays_text(intake):
    prompt, tokenizer = "Ada <|endoftext|><|1.00|>\ud800", intake.codec.tokenizer
    options = {"prompt": prompt, "language": "pt-BR", "task": "translate"}
    _, (first, second) = run(intake, noise(40), [says(0, " A.", 30), says(0, " B.", 5)], **options)
    assert first.prompt_token_ids == second.prompt_token_ids
    assert max(first.prompt_token_ids[1:-3]) < END
    assert tokenizer.decode(first.prompt_token_ids, False) == (
        "<|startofprev|> Ada <|endoftext|><|1.00|>\ufffd<|startoftranscript|><|pt|><|translate|>"
    )


def test_a_long_prompt_keeps_its_end(intake):
    _, (request,) = run(intake, noise(5), [says(0, " A.", 5)], prompt="word " * 999 + "last")
    assert len(request.prompt_token_ids) + request.params.max_tokens == 448
    assert intake.codec.tokenizer.decode(request.prompt_token_ids).endswith("word last")


def test_a_model_that_knows_only_english_is_told_no_language(intake, tmp_path):
    shutil.copy(intake.codec.path / "config.json", tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"is_multilingual": False}))
    english = SimpleNamespace(codec=replace(intake.codec, path=tmp_path), info=intake.info)
    result, (request,) = run(english, noise(5), [says(0, " A.", 5)])
    assert (result.language, request.prompt_token_ids) == ("en", [END + 1])
    for options in ({"language": "de"}, {"task": "translate"}):
        with pytest.raises(RequestError, match=r"one of: en\.|only English"):
            Reader(english, SpeechOptions(**options))


def test_a_request_that_fails_ends_the_transcription(intake):
    reader = Reader(intake, SpeechOptions())
    rounds = Transcriber(reader, Recording((noise(5), RATE), "audio")).rounds()
    next(rounds)[0].end("It broke.")
    with pytest.raises(StageError, match="It broke"):
        next(rounds)


def test_subtitles_keep_their_form_whatever_the_text():
    segment = TranscriptionSegment(
        start=3599.9996,
        end=36001.5,
        text=" a\n\nb --> <i>",
        token_ids=[],
        temperature=0,
        avg_logprob=0,
        compression_ratio=0,
        no_speech_prob=0,
    )
    assert srt([segment]) == "1\n01:00:00,000 --> 10:00:01,500\na b -> <i>\n\n"
    assert vtt([segment]) == "WEBVTT\n\n01:00:00.000 --> 10:00:01.500\na b --&gt; &lt;i&gt;\n\n"
    assert (srt([]), vtt([])) == ("", "WEBVTT\n\n")

"""The audio routes, through OpenAI's client. The server is on a thread, to be watched."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest

from benchmarks.speech import RATE, book, prompts, word_error_rate
from stretto.config import EngineConfig
from stretto.server.routes import audio
from stretto.server.sending import events as server_events
from tests.server.harness import MODEL, serving_on_a_thread, wait_for
from tests.support.speech import encoded, muxed, whisper_tiny

ROUTE = "/v1/audio/transcriptions"


@pytest.fixture(scope="module")
def whisper():
    with serving_on_a_thread(EngineConfig(str(whisper_tiny()), quantize="q8")) as running:
        yield running


@pytest.fixture(scope="module")
def short():
    return book()[4].wav()


@pytest.fixture(scope="module")
def long():
    return prompts(35, seed=2).wav()


def post(server, file, **fields):
    return server.http.post(ROUTE, data=fields, files={"file": file})


def test_every_format_holds_the_same_transcript(whisper, short, validate):
    def ask(format, **fields):
        create = whisper.openai.audio.transcriptions.create
        return create(model="whisper-1", file=short, response_format=format, **fields)

    plain, verbose = ask("json"), ask("verbose_json", timestamp_granularities=["segment"])
    validate(plain.to_dict(), "CreateTranscriptionResponseJson")
    validate(verbose.to_dict(), "CreateTranscriptionResponseVerboseJson")
    assert plain.text.lower().startswith("he might even have been made")
    (segment,) = verbose.segments
    assert plain.text == verbose.text == segment.text.strip()
    assert (verbose.language, verbose.duration) == ("english", book()[4].seconds)
    assert ask("text") == plain.text + "\n"
    times = f"00:00:{segment.start:06.3f} --> 00:00:{segment.end:06.3f}"
    assert ask("srt") == f"1\n{times.replace('.', ',')}\n{plain.text}\n\n"
    assert ask("vtt") == f"WEBVTT\n\n{times}\n{plain.text}\n\n"


def test_a_transcript_is_held_to_a_grammar_that_comes_as_json(whisper, short, long):
    asked = '{"choice": ["He might.", "She will."]}'
    assert post(whisper, short, structured_outputs=asked).json()["text"] == "He might."
    for reply in (
        post(whisper, long, structured_outputs=asked),
        post(whisper, short, **{"structured_outputs[choice][]": "He might."}),
    ):
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "structured_outputs")


def test_a_browser_s_recording_is_known_by_its_content(whisper):
    speech = prompts(3, seed=3)
    webm = muxed(np.stack([speech.samples] * 2, 1), RATE, "webm", "libopus", live="1")
    text = post(whisper, ("blob.wav", webm, "audio/wav")).json()["text"]
    assert word_error_rate([speech.text], [text]) < 20


@pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI is retiring its own model
def test_a_translation_is_in_english(whisper, short):
    reply = whisper.openai.audio.translations.create(
        model=MODEL, file=short, response_format="verbose_json", extra_body={"language": "fr"}
    )
    assert (reply.task, reply.language) == ("translate", "english")
    assert "might" in reply.text


def test_a_stream_joins_to_the_whole_text(whisper, long, validate, monkeypatch):
    events = list(whisper.openai.audio.transcriptions.create(model=MODEL, file=long, stream=True))
    for event in events:
        validate(event.to_dict(), "CreateTranscriptionResponseStreamEvent")
    *deltas, done = events
    assert len(deltas) > 1
    assert (
        "".join(event.delta for event in deltas) == done.text == post(whisper, long).json()["text"]
    )
    monkeypatch.setattr(server_events, "HEARTBEAT_S", 0.01)
    assert ": keep-alive\n\n" in post(whisper, long, stream="1").text


def test_a_prompt_guides_the_spelling(whisper):
    file = book()[0].wav()
    assert "Mr. John" in post(whisper, file).json()["text"]
    assert (
        "Mister Jon " in post(whisper, file, prompt="Mister Jon Dashwood was rich.").json()["text"]
    )


def test_fields_that_ask_for_nothing_are_as_if_absent(whisper, short):
    idle = {"language": "", "prompt": "", "chunking_strategy": "auto", "top_p": "1.0", "other": "1"}
    idle |= {"stream": "0", "temperature": ".0", "use_beam_search": "False"}
    plain = post(whisper, short).json()
    assert (
        post(whisper, short, **idle).json() == post(whisper, short, language="auto").json() == plain
    )


@pytest.mark.parametrize(
    "fields, param",
    [
        ({"timestamp_granularities[]": ["word", "segment"]}, "timestamp_granularities"),
        ({"timestamp_granularities[]": "segment"}, "timestamp_granularities"),
        ({"include[]": "logprobs"}, "include"),
        ({"chunking_strategy[type]": "server_vad"}, "chunking_strategy"),
        ({"known_speaker_names[]": "Ada"}, "known_speaker_names"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt"}, "response_format"),
        ({"language": "klingon"}, "language"),
        ({"temperature": "nan"}, "temperature"),
        ({"temperature": "1.5"}, "temperature"),
        ({"seed": str(2**64)}, "seed"),
        ({"priority": str(2**63)}, "priority"),
        ({"file": b""}, "file"),
        ({"file": b"Dear diary"}, "file"),
        ({"file": encoded(np.array([0, np.nan]), RATE, "WAV", "FLOAT")}, "file"),
        ({"file": (None, b"talk.mp3")}, "file"),
    ],
    ids=lambda value: f"{value!r:.40}",
)
def test_a_refusal_comes_before_any_event(whisper, short, fields, param):
    reply = post(whisper, **{"file": short, "stream": "true"} | fields)
    assert reply.status_code == 400
    assert reply.json()["error"]["param"] == param
    assert param in reply.json()["error"]["message"]


def test_a_body_that_is_no_form_and_an_unknown_model_are_refused(whisper, short):
    assert "multipart/form-data" in whisper.http.post(ROUTE, json={}).json()["error"]["message"]
    kind = {"content-type": "multipart/form-data; boundary=x"}
    assert whisper.http.post(ROUTE, content=b"nonsense", headers=kind).status_code == 400
    assert post(whisper, short, model="other").status_code == 404


@pytest.mark.parametrize("chunked", [False, True])
def test_an_upload_is_stopped_at_the_limit(whisper, short, monkeypatch, chunked):
    monkeypatch.setattr(audio, "MAX_BYTES", 1000)
    request = whisper.http.build_request("POST", ROUTE, files={"file": short})
    body, kind = request.read(), {"content-type": request.headers["content-type"]}
    reply = whisper.http.post(ROUTE, content=iter([body]) if chunked else body, headers=kind)
    assert (reply.status_code, reply.json()["error"]["param"]) == (413, "file")


def test_a_fault_deep_in_the_file_is_a_400_or_ends_the_stream(whisper):
    file = encoded(np.append(np.zeros(70 * RATE), np.nan), RATE, "WAV", "FLOAT")
    assert post(whisper, file).status_code == 400
    with pytest.raises(openai.APIError, match="NaN"):
        list(whisper.openai.audio.transcriptions.create(model=MODEL, file=file, stream=True))


def test_a_model_of_text_says_that_it_cannot_take_audio(server, short):
    reply = post(server, short)
    assert reply.status_code == 400
    assert "cannot transcribe speech" in reply.json()["error"]["message"]


def control(server, name, action):
    return server.http.post(f"/v1/requests/transcription-{name}/{action}")


def test_a_paused_transcription_holds_nothing_and_goes_on_to_the_same_end(whisper, long):
    fields = {"response_format": "verbose_json"}
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(post, whisper, long, request_id="p", cache_salt="new", **fields)
        wait_for(lambda: whisper.stats().running)
        assert control(whisper, "p", "pause").json()["status"] == "paused"
        wait_for(lambda: whisper.stats().paused and not whisper.stats().cache_held_bytes)
        assert control(whisper, "p", "resume").status_code == 200
        assert reply.result().json() == post(whisper, long, **fields).json()
    assert control(whisper, "p", "pause").status_code == 404


def test_a_cancelled_transcription_is_never_taken_for_a_whole_one(whisper, long):
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(post, whisper, long, request_id="c")
        wait_for(lambda: whisper.stats().running)
        assert control(whisper, "c", "cancel").json()["status"] == "cancelled"
        assert reply.result().json()["error"]["code"] == "request_cancelled"


@pytest.mark.parametrize("stream", ["false", "true"])
def test_a_hang_up_stops_the_work_and_drops_the_upload(whisper, stream):
    fields, file = {"stream": stream, "request_id": "h"}, prompts(300, seed=5).wav()
    request = whisper.http.build_request("POST", ROUTE, data=fields, files={"file": file})
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    files = psutil.Process().num_fds()
    with socket.create_connection(whisper.address) as connection:
        connection.sendall(f"POST {ROUTE} HTTP/1.1\r\n{head}\r\n".encode() + request.read())
        steps = wait_for(lambda: (stats := whisper.stats()).running and stats.steps + 1)
    wait_for(lambda: psutil.Process().num_fds() <= files and not whisper.stats().running)
    assert whisper.engine.status("transcription-h") is None
    stats = whisper.stats()
    assert (stats.queued, stats.cache_held_bytes) == (0, 0)
    assert stats.steps - steps < 100  # the whole takes a thousand

"""What holds on the routes for text holds on those for sound, pictures and vectors too."""

import base64
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.speech import RATE, book
from stretto.config import EngineConfig
from stretto.server.lineup import Lineup
from stretto.server.sending import events as server_events
from tests.server.dialects.wire import MESSAGES, RESPONSES
from tests.server.every_route.wire import (
    Said,
    ask,
    held,
    post,
    prompt_ids,
    refusal,
    send,
    serving_with_its_worker,
)
from tests.server.harness import CHAT, wait_for
from tests.support.diffusion import build_stable_diffusion
from tests.support.image_host import image_host
from tests.support.images import data_url, noise, png_claiming, saved
from tests.support.speech import encoded, whisper_tiny
from tests.support.voices import STEADY, real_voice
from tests.worker.puppet import PUPPET

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
SPEECH, IMAGES = "/v1/audio/speech", "/v1/images/generations"
TRANSCRIPTIONS, TRANSLATIONS = "/v1/audio/transcriptions", "/v1/audio/translations"
SILENCE = encoded(np.zeros(RATE, np.float32), RATE, "WAV")
# For each route that takes JSON: the field of its text, and the rest of a small request.
TEXTS = {
    EMBEDDINGS: ("input", {}),
    RERANK: ("query", {"documents": ["a cat", "so"]}),
    SPEECH: ("input", {"response_format": "pcm"} | STEADY),
    IMAGES: ("prompt", {"seed": 1, "num_inference_steps": 2}),
}
OPTIONAL = """
    background dimensions encoding_format guidance_scale instruction instructions max_tokens_per_doc
    model moderation n negative_prompt output_compression output_format partial_images priority
    quality rank_fields request_id return_documents size speed stream stream_format style top_n
    truncate_prompt_tokens user voice
"""


@pytest.fixture(scope="module")
def server(chatter, small_encoder, tmp_path_factory):
    painter = build_stable_diffusion(tmp_path_factory.mktemp("paint"))
    folders = [chatter, small_encoder(), whisper_tiny(), real_voice(), painter]
    config = EngineConfig("", threads=2, cache_memory="64MiB", logits_processors=[PUPPET])
    with serving_with_its_worker(Lineup.of(config, list(map(str, folders)))) as running:
        yield running


def request(server, route, text="Hi", **fields):
    if route not in TEXTS:
        files = {"file": fields.pop("file", SILENCE)}
        return server.http.build_request("POST", route, data=fields, files=files)
    name, usual = TEXTS[route]
    return server.http.build_request(
        "POST", route, content=json.dumps(usual | {name: text} | fields)
    )


def result(server, route, *text, **fields):
    response = server.http.send(request(server, route, *text, **fields))
    assert response.status_code == 200, response.text
    if not response.headers["content-type"].startswith("application/json"):
        return response.content
    return {name: each for name, each in response.json().items() if name not in ("id", "created")}


def total(server, *counters):
    stats = [server.stats(engine) for engine in server.service.fleet.engines]
    return sum(getattr(each, name) for each in stats for name in counters)


@pytest.mark.parametrize("route", TEXTS)
def test_nulls_and_unknown_fields_are_as_if_absent(server, route):
    fields = dict.fromkeys(OPTIONAL.split()) | {"colour": {"of": "blue"}}
    assert result(server, route, **fields) == result(server, route)


@pytest.mark.parametrize("text", ["", "cut \ud83d", "\udc00", "a\0b"], ids=ascii)
@pytest.mark.parametrize("route", TEXTS)
def test_any_text_is_answered_or_refused_by_its_field(server, route, text):
    response = server.http.send(request(server, route, text, request_id=text, user=text))
    assert response.status_code == 200 or refusal(response)["param"] == TEXTS[route][0]


@pytest.mark.parametrize("route", [*TEXTS, TRANSCRIPTIONS, TRANSLATIONS])
def test_two_open_requests_with_one_id_each_get_their_own_answer(server, route):
    if route in TEXTS:
        both = [{TEXTS[route][0]: text} for text in ("a cat", "so")]
    else:
        both = [{"file": speech.wav(), "language": "en"} for speech in book()[3:5]]
    wait_for(lambda: not len(server.service.traffic))
    with ThreadPoolExecutor(2) as pool, held(server):
        results = pool.map(lambda each: result(server, route, request_id="same", **each), both)
        wait_for(lambda: len(server.service.traffic) == 2)
    first, second = results
    assert first == result(server, route, **both[0]) != second


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (RERANK, {"documents": ["a cat " * 20] * 10_000}),
        (SPEECH, {"input": "The river runs. " * 2000, "stream": False}),
        (SPEECH, {"input": "The river runs. " * 2000, "stream_format": "sse"}),
        (IMAGES, {"num_inference_steps": 999, "n": 4}),
        (IMAGES, {"num_inference_steps": 999, "n": 4, "stream": True}),
    ],
    ids=["rerank", "speech", "streamed speech", "image", "streamed image"],
)
def test_a_hang_up_stops_the_work(server, route, fields):
    with send(server, request(server, route, **fields)) as connection:
        wait_for(lambda: total(server, "running", "queued"))
        with held(server):
            connection.close()
            wait_for(lambda: not len(server.service.traffic))
    steps = total(server, "steps")
    wait_for(lambda: not total(server, "running", "queued", "paused"))
    assert total(server, "steps") - steps <= 1


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (SPEECH, {"stream_format": "sse", "speed": 9}),
        (SPEECH, {"stream_format": "sse", "voice": "bob"}),
        (IMAGES, {"stream": True, "seed": 2**64}),
        (TRANSLATIONS, {"stream": "true", "file": b"Dear diary"}),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_refusal_comes_before_any_event(server, route, fields):
    assert refusal(server.http.send(request(server, route, **fields)))["param"] == list(fields)[1]


@pytest.mark.parametrize(
    ("route", "fields"), [(SPEECH, {"stream_format": "sse"}), (IMAGES, {"stream": True})]
)
def test_a_silent_stream_has_heartbeats(server, monkeypatch, route, fields):
    monkeypatch.setattr(server_events, "HEARTBEAT_S", 0.02)
    with held(server):
        response = server.http.send(request(server, route, **fields), stream=True)
        lines = filter(None, response.iter_lines())
        assert [next(lines) for _ in range(2)] == [": keep-alive"] * 2
    assert [line for line in lines if '"usage"' in line]


def test_base64_holds_the_floats_as_little_endian_bytes(server):
    floats, text = (
        result(server, EMBEDDINGS, encoding_format=format)["data"][0]["embedding"]
        for format in ("float", "base64")
    )
    assert np.frombuffer(base64.b64decode(text), "<f4").tolist() == floats


@pytest.mark.parametrize("route", [TRANSCRIPTIONS, TRANSLATIONS])
def test_silence_gives_an_empty_transcript_in_every_form(server, route):
    assert result(server, route)["text"] == ""
    assert result(server, route, response_format="verbose_json")["segments"] == []
    assert result(server, route, response_format="srt") == b""
    assert b'"transcript.text.done","text":""' in result(server, route, stream="true")


def test_another_sound_of_the_same_length_finds_nothing_of_the_first(server):
    one, other = (encoded(speech.samples[: 2 * RATE], RATE, "WAV") for speech in book()[:2])

    def heard(file, salt):
        return result(server, TRANSCRIPTIONS, file=file, language="en", cache_salt=salt)["text"]

    assert heard(one, "shared") != heard(other, "shared") == heard(other, "alone")


def showing(dialect, url, *texts):
    picture = {
        CHAT: {"type": "image_url", "image_url": {"url": url}},
        RESPONSES: {"type": "input_image", "image_url": url},
        MESSAGES: {"type": "image", "source": {"type": "url", "url": url}},
    }[dialect]
    return [{"role": "user", "content": [picture, *({"type": "text", "text": t} for t in texts)]}]


def test_a_url_is_refused_unasked_by_the_flags_name(server, dialect, tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved(noise(9, 9)))
    with image_host() as host:
        for url, flag in ((host.url, "--allow-media-host"), (path.as_uri(), "--allow-media-dir")):
            response = post(server, dialect, showing(dialect, url), stream=True)
            assert flag in refusal(response)["message"]
    assert host.asked == []


def test_one_pixel_is_answered_and_a_vast_or_cut_off_file_is_refused(server, dialect):
    assert ask(server, dialect, showing(dialect, data_url(noise(1, 1)))).end
    files = {"pixels": png_claiming(40_000, 40_000), "cut off": saved(noise(70, 25), "JPEG")[:900]}
    for cause, file in files.items():
        response = post(server, dialect, showing(dialect, data_url(file)), stream=True)
        assert cause in refusal(response)["message"]


def test_a_marker_in_a_message_stays_text_beside_a_picture(server, dialect):
    url, tokenizer = data_url(noise(9, 9)), server.engine.intake.codec.tokenizer
    plain, marked = (
        prompt_ids(server, dialect, showing(dialect, url, t)) for t in ("a", "<image>")
    )
    marker = tokenizer.backend.token_to_id("<image>")
    assert marked.count(marker) == plain.count(marker) > 0
    assert "<image>" in tokenizer.decode(marked, skip_special_tokens=True)


def test_an_answer_about_a_picture_may_end_at_once(server, dialect, stream):
    script = {"say": list(server.engine.intake.codec.tokenizer.end_token_ids)}
    chat = showing(dialect, data_url(noise(9, 9)))
    assert ask(server, dialect, chat, stream=stream, extra_args=script) == Said("", "stop")


def test_an_idle_worker_uses_no_cpu_whatever_libraries_it_has_run(server):
    for route in TEXTS:
        result(server, route)

    def rests():
        before_s = sum(server.worker.cpu_times()[:2])
        time.sleep(0.5)
        return sum(server.worker.cpu_times()[:2]) == before_s

    assert wait_for(rests, timeout_s=5)

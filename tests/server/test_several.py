"""One server with models of every kind: which one answers, and its speech and images."""

import base64
import io
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import get_args

import numpy as np
import openai
import pytest
import soundfile
from openai.types import AudioModel, ImageModel
from PIL import Image

from benchmarks.speech import word_error_rate
from stretto import LLM, ConfigError, SamplingParams
from stretto.config import EngineConfig
from stretto.media.recording import Recording
from stretto.server.lineup import Lineup
from stretto.server.served.choice import is_stand_in
from tests.server.harness import CHAT, QUESTION, serving_on_a_thread, wait_for
from tests.support.diffusion import (
    DDPM,
    build_stable_diffusion,
    ddpm,
    largest_difference,
    reference_images,
)
from tests.support.image_chats import build_chat_model

SPEECH, IMAGES = "/v1/audio/speech", "/v1/images/generations"
VOICE = "rhasspy/piper-voices:en_US-ljspeech-medium"
SAYING = "The weather is fine today, so we will walk to the river. Bring a hat."
STEADY = {"noise_scale": 0, "noise_w_scale": 0}


@pytest.fixture(scope="module")
def folders(tmp_path_factory, small_encoder):
    return {
        "chat": build_chat_model(tmp_path_factory.mktemp("chat"), "idefics3"),
        "ears": "openai/whisper-tiny",
        "voice": VOICE,
        "embed": small_encoder(),
        "paint": build_stable_diffusion(tmp_path_factory.mktemp("paint")),
        "cifar": DDPM,
    }


@pytest.fixture(scope="module")
def server(folders):
    config = EngineConfig("", threads=1, cache_memory="64MiB")
    lineup = Lineup.of(config, list(map(str, folders.values())), list(folders))
    with serving_on_a_thread(lineup) as running:
        running.stats_of = lambda name: running.stats(
            running.service.catalogue.models[name].graph.stages["model"].node.engine
        )
        yield running


def refusal(server, route, status=400, **body):
    response = server.http.post(route, json=body)
    assert response.status_code == status, response.text
    return response.json()["error"]


def pixels(items):
    return np.stack([Image.open(io.BytesIO(base64.b64decode(item.b64_json))) for item in items])


def speak(server, **fields):
    body = {"input": SAYING, "response_format": "pcm"} | STEADY | fields
    response = server.http.post(SPEECH, json=body)
    assert response.status_code == 200, response.text
    return response


def send_raw(server, route, body):
    """A client that reads nothing."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(server.address)
    data = json.dumps(body).encode()
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


def test_a_request_that_names_no_model_gets_the_only_one_of_its_kind(server, folders):
    assert [model.id for model in server.openai.models.list()] == list(folders)
    reply = server.http.post(CHAT, json={"messages": QUESTION, "max_tokens": 9, "seed": 1}).json()
    (alone,) = LLM(folders["chat"], threads=1).chat(QUESTION, SamplingParams(max_tokens=9, seed=1))
    assert reply["choices"][0]["message"]["content"] == alone.outputs[0].text
    assert reply["model"] == "chat"
    assert server.http.post("/v1/embeddings", json={"input": "a"}).json()["model"] == "embed"
    ranking = server.http.post("/v1/rerank", json={"query": "a", "documents": ["b"]})
    assert ranking.json()["model"] == "embed"
    budgets = {
        server.service.catalogue.models[n].engine.intake.info.cache_bytes for n in ("chat", "ears")
    }
    assert budgets == {64 * 2**20}


def test_a_model_that_is_ambiguous_unknown_or_of_another_kind_is_refused(server):
    for name in (None, "dall-e-3", "gpt-image-1-mini", "chatgpt-image-latest"):
        assert "paint, cifar" in refusal(server, IMAGES, prompt="a", model=name)["message"]
    assert (
        "use /v1/audio/speech" in refusal(server, CHAT, messages=QUESTION, model="voice")["message"]
    )
    assert "cannot speak" in refusal(server, SPEECH, input="a", model="chat")["message"]
    assert refusal(server, SPEECH, 404, input="a", model="nope", voice="voice")["param"] == "model"
    assert refusal(server, CHAT, 404, messages=QUESTION, model="tts-1")["code"] == "model_not_found"


def test_openais_names_are_known_by_their_beginnings(server):
    assert server.openai.embeddings.create(model="text-embedding-3-small", input="a").data
    for name in ("tts-1-1106", "gpt-4o-mini-tts-2025-03-20"):
        assert speak(server, model=name, input="Hi").content


def test_a_lineup_gives_one_models_settings_to_the_first_and_each_a_name():
    config = EngineConfig("a", quantize="q8", revision="old", max_model_len=99)
    first, second = Lineup.of(config, ["a", "b"], ["x"]).models.items()
    assert (first[0], first[1].config) == ("x", config)
    assert (second[0], second[1].config) == ("b", EngineConfig("b", quantize="q8"))
    for models, names in (([], []), (["a", "a"], []), (["a"], ["x", "y"])):
        with pytest.raises(ConfigError):
            Lineup.of(replace(config, revision=None), models, names)


@pytest.mark.parametrize("format", ["wav", "mp3", "opus", "flac", "aac"])
def test_speech_in_each_format_is_heard_as_its_text(server, format):
    reply = server.openai.audio.speech.create(
        model="tts-1", voice="alloy", input=SAYING, response_format=format, extra_body=STEADY
    )
    assert reply.response.headers["content-type"].startswith("audio/")
    heard = server.openai.audio.transcriptions.create(
        model="whisper-1", file=("said", reply.content), language="en"
    )
    assert word_error_rate([SAYING], [heard.text]) < 15


def test_pcm_is_24_khz_and_the_same_however_it_is_sent(server):
    pcm = speak(server).content
    samples, rate = soundfile.read(
        io.BytesIO(speak(server, response_format="wav", stream=False).content), dtype="int16"
    )
    assert (rate, samples.tobytes()) == (24_000, pcm)
    *deltas, done, _ = speak(server, stream_format="sse").text.strip().split("\n\n")
    sounds = [base64.b64decode(json.loads(each[6:])["audio"]) for each in deltas]
    assert len(sounds) > 1 and b"".join(sounds) == pcm and "speech.audio.done" in done
    assert speak(server, voice="en_US-ljspeech-medium").content == pcm
    assert Recording(speak(server, response_format=None).content, "mp3").duration_s is None


def test_pcm16_is_pcm_and_a_price_is_said_as_its_words(server):
    spelt = speak(server, input="5 dollars").content
    assert speak(server, input="$5", response_format="pcm16").content == spelt
    assert "only white space" in refusal(server, SPEECH, input=" ")["message"]


def test_speed_is_honoured(server):
    slow, plain, fast = (len(speak(server, speed=speed).content) for speed in (0.5, 1, 2))
    assert slow / plain == pytest.approx(2, rel=0.15)
    assert fast / plain == pytest.approx(0.5, rel=0.15)


@pytest.mark.parametrize(
    "fields",
    [
        {"input": " "},
        {"input": None},
        {"input": "a" * 40_000},
        {"voice": "bob"},
        {"speed": 9},
        {"speed": "fast"},
        {"response_format": "ogg"},
        {"instructions": "Whisper it."},
    ],
)
def test_speech_that_cannot_be_made_is_refused(server, fields):
    assert refusal(server, SPEECH, **{"input": "Hi"} | fields)["param"] == next(iter(fields))


def test_cancelled_speech_does_not_look_whole(server):
    body = {"input": SAYING * 400, "stream": False, "request_id": "cut"}
    with ThreadPoolExecutor(1) as pool:
        refused = pool.submit(refusal, server, SPEECH, **body)
        wait_for(lambda: server.stats_of("voice").running)
        server.http.post("/v1/requests/speech-cut/cancel")
        assert refused.result()["code"] == "request_cancelled"


def test_a_client_that_stops_reading_stops_the_voice_and_hanging_up_ends_it(server):
    body = {"input": SAYING * 400, "response_format": "pcm", "speed": 0.25, "request_id": "deaf"}
    with send_raw(server, SPEECH, body):
        wait_for(lambda: server.stats_of("voice").running)
        steps = [-1, -2]
        while steps[-1] != steps[-2]:
            server.http.post("/v1/embeddings", json={"input": ["a b c"] * 300})
            steps.append(server.stats_of("voice").steps)
        assert server.stats_of("voice").running + server.stats_of("voice").paused == 1
        assert speak(server).content
    wait_for(lambda: not server.http.get("/v1/requests").json()["data"])
    stats = server.stats_of("voice")
    assert (stats.running, stats.paused, stats.queued) == (0, 0, 0)


def test_seeded_images_are_diffusers_own(server, folders, validate):
    asked = {"num_inference_steps": 5, "guidance_scale": 3.0, "negative_prompt": "dog"}
    reply = server.openai.images.with_raw_response.generate(
        model="paint", prompt="a cat", n=2, size="48x32", extra_body=asked | {"seed": 7}
    )
    expected = reference_images(folders["paint"], 7, 2, "48x32", prompt="a cat", **asked)
    assert largest_difference(pixels(reply.parse().data), expected) <= 2
    body = json.loads(reply.text)
    assert [item["seed"] for item in body["data"]] == [7, 8]
    assert body.pop("size") == "48x32"  # OpenAI's schema lists only its own models' sizes
    validate(body, "ImagesResponse")


def test_an_unconditional_model_and_other_forms_of_file(server):
    body = {"model": "cifar", "seed": 3, "num_inference_steps": 3}
    reply = server.openai.images.generate(prompt="ignored", extra_body=body)
    assert (
        largest_difference(pixels(reply.data), reference_images(ddpm(), 3, num_inference_steps=3))
        <= 2
    )
    body |= {"response_format": "url", "output_format": "jpeg", "output_compression": 50}
    head, _, data = server.http.post(IMAGES, json=body).json()["data"][0]["url"].partition(",")
    assert head == "data:image/jpeg;base64"
    assert Image.open(io.BytesIO(base64.b64decode(data))).format == "JPEG"


def test_previews_are_streamed_before_the_image(server, folders):
    *previews, last = server.openai.images.generate(
        model="paint", prompt="a cat", stream=True, partial_images=2, extra_body={"seed": 1}
    )
    assert [(each.type, each.partial_image_index) for each in previews] == [
        ("image_generation.partial_image", index) for index in (0, 1)
    ]
    assert (last.type, last.size) == ("image_generation.completed", "32x32")
    expected = reference_images(folders["paint"], 1, prompt="a cat")
    assert (
        largest_difference(pixels([last]), expected)
        <= 2
        < largest_difference(pixels(previews[:1]), expected)
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {"size": "1024x1024"},
        {"size": "33x32"},
        {"n": 0},
        {"prompt": None},
        {"prompt": 5},
        {"num_inference_steps": 5000},
        {"quality": "hd"},
        {"complexity": "high"},
        {"frame_count": 4},
        {"output_format": "gif"},
        {"guidance_scale": 2, "model": "cifar"},
    ],
)
def test_an_image_that_cannot_be_made_is_refused_early(server, fields, stream):
    body = {"model": "paint", "prompt": "a", "stream": stream} | fields
    assert refusal(server, IMAGES, **body)["param"] == next(iter(fields))


def test_an_image_is_paused_and_cancelled_while_a_chat_goes_on(server, folders):
    def paint(request_id, steps):
        fields = {"seed": 4, "num_inference_steps": steps, "request_id": request_id}
        return server.openai.images.generate(model="paint", prompt="a cat", extra_body=fields)

    def tell(request_id, action):
        return server.http.post(f"/v1/requests/image-{request_id}/{action}")

    with ThreadPoolExecutor(2) as pool, ExitStack() as at_the_end:
        at_the_end.callback(tell, "paused", "resume")
        paused, cancelled = pool.submit(paint, "paused", 100), pool.submit(paint, "cancelled", 999)
        wait_for(lambda: server.stats_of("paint").running == 2)
        assert tell("paused", "pause").json()["status"] == "paused"
        wait_for(lambda: server.stats_of("paint").paused == 1)
        chat = server.openai.chat.completions.create(model="chat", messages=QUESTION, max_tokens=30)
        assert chat.usage.completion_tokens and not cancelled.done()
        assert tell("cancelled", "cancel").json()["status"] == "cancelled"
        with pytest.raises(openai.BadRequestError, match="was cancelled"):
            cancelled.result()
        assert server.stats_of("paint").running == 0 and not paused.done()
    expected = reference_images(folders["paint"], 4, prompt="a cat", num_inference_steps=100)
    assert largest_difference(pixels(paused.result().data), expected) <= 2


@pytest.mark.parametrize(("use", "names"), [("transcribe", AudioModel), ("diffuse", ImageModel)])
def test_each_name_that_the_client_knows_for_a_route_stands_in(use, names):
    assert [name for name in get_args(names) if not is_stand_in(name, use)] == []

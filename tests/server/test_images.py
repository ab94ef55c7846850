"""Images in chats, sent with the openai client."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from stretto.config import EngineConfig
from stretto.server.core import traffic
from stretto.server.limits import MOST_BODY_BYTES
from tests.server.harness import CHAT, COMPLETIONS, MODEL, serving, serving_on_a_thread, wait_for
from tests.support.image_chats import (
    build_chat_model,
    reference_answer,
    reference_inputs,
    reference_processor,
)
from tests.support.image_host import FILE, image_host
from tests.support.images import image_part, message, noise, png_claiming, saved

IMAGE = noise(70, 25)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return build_chat_model(tmp_path_factory.mktemp("model"), "idefics3")


@pytest.fixture(scope="module")
def host():
    with image_host() as running:
        yield running


@pytest.fixture(scope="module")
def seeing(folder, host):
    flags = ["--allow-media-host", host.host, "--allow-media-dir", str(folder), "--threads", "1"]
    with serving(folder, *flags, "--kv-cache-dtype", "f32", quantize=None) as running:
        yield running
        assert "Traceback" not in running.log


def ask(server, *messages, **fields):
    create = server.openai.chat.completions.create
    return create(model=MODEL, messages=messages, temperature=0, max_tokens=8, **fields)


def test_the_answer_and_the_count_are_transformers_streamed_or_not(seeing, folder):
    chat = [message(IMAGE, "What?"), message("So.", role="assistant"), message(noise(9, 30))]
    processor = reference_processor(folder)
    inputs = reference_inputs(processor, chat)
    text = processor.decode(reference_answer(folder, inputs, 8), skip_special_tokens=True)
    reply = ask(seeing, *chat)
    assert reply.choices[0].message.content == text
    assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
    assert "".join(c.choices[0].delta.content for c in ask(seeing, *chat, stream=True)) == text


def test_a_second_question_finds_its_own_image_in_the_cache(seeing):
    def usage(seed, question):
        return ask(seeing, message(noise(40, 40, seed), question)).usage

    first, other, again = usage(1, "What?"), usage(2, "What?"), usage(1, "Why?")
    assert first.prompt_tokens_details.cached_tokens == 0
    assert other.prompt_tokens_details.cached_tokens == 0
    assert again.prompt_tokens_details.cached_tokens >= 5 * 25


def test_an_image_in_a_tools_result_reaches_the_model(seeing):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    start = [message("Look."), {"role": "assistant", "content": None, "tool_calls": [call]}]
    one, two = (
        ask(seeing, *start, message(noise(9, 9, s), role="tool", tool_call_id="1"), logprobs=True)
        for s in (1, 2)
    )
    assert one.choices[0].logprobs != two.choices[0].logprobs


def test_allowed_urls_give_the_answer_of_the_data_url(seeing, folder, host):
    (folder / "a.png").write_bytes(FILE)
    first, *others = (
        ask(seeing, message(image_part(source)), logprobs=True).choices
        for source in (FILE, f"{host.url}/a.png", (folder / "a.png").as_uri())
    )
    assert others == [first, first]


def test_other_urls_are_refused_by_the_flags_name(seeing, tmp_path):
    with image_host() as other:
        for url, flag in ((other.url, "--allow-media-host"), (tmp_path.as_uri(), "-media-dir")):
            with pytest.raises(openai.BadRequestError, match=flag):
                ask(seeing, message(image_part(url)))
        assert other.asked == []


def test_requests_that_wait_for_their_images_hold_up_no_other(seeing, host):
    with ThreadPoolExecutor(12) as pool:
        held = []
        for count in range(1, 13):
            held.append(pool.submit(ask, seeing, message(image_part(f"{host.url}/held"))))
            wait_for(lambda count=count: host.asked.count("/held") == count)
        assert ask(seeing, message(IMAGE)).choices
        assert not any(each.done() for each in held)
        host.release.set()
        assert all(each.result().choices for each in held)


def test_open_requests_hold_a_bounded_sum_of_pixels(folder, monkeypatch):
    body = {"messages": [message(noise(9, 9))], "max_tokens": 1}
    slow = body | {"max_tokens": None, "ignore_eos": True, "n": 128, "stream": True}
    config = EngineConfig(str(folder), threads=1, max_num_seqs=1)
    with serving_on_a_thread(config) as server:
        with server.http.stream("POST", CHAT, json=slow) as stream:
            server.http.post(f"/v1/requests/{stream.headers['x-request-id']}/pause")
            (first,) = server.service.traffic
            room = first.input_bytes + len(json.dumps(body)) + 100
            monkeypatch.setattr(traffic, "MOST_OPEN_BYTES", room)
            assert server.http.post(CHAT, json=body).status_code == 429
            assert server.http.post(CHAT, json=body | {"messages": [message("Hi")]}).is_success
        wait_for(lambda: not len(server.service.traffic))
        monkeypatch.setattr(traffic, "MOST_OPEN_BYTES", 1)
        assert server.http.post(CHAT, json=body).is_success  # alone, it has room


def test_after_a_hang_up_no_more_images_are_fetched(folder):
    with image_host() as host:
        config = EngineConfig(str(folder), threads=1, allow_media_host=[host.host])
        parts = [image_part(f"{host.url}/{name}") for name in ("held", "second")]
        with serving_on_a_thread(config) as server:
            connection = http.client.HTTPConnection(*server.address)
            body = {"messages": [message(*parts)], "request_id": "gone"}
            connection.request("POST", CHAT, json.dumps(body))
            wait_for(lambda: host.asked)
            assert server.engine.status("chatcmpl-gone") == "queued"
            connection.close()
            wait_for(lambda: server.engine.status("chatcmpl-gone") is None)
            host.release.set()
            assert ask(server, message(image_part(f"{host.url}/later"))).choices
        assert host.asked == ["/held", "/later"]


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (image_part(png_claiming(40_000, 40_000)), "pixels"),
        (image_part(saved(IMAGE, "JPEG")[:900]), "cut off"),
        (image_part(IMAGE, detail="medium"), "auto, low or high"),
        ({"type": "image_url", "image_url": {"url": 5}}, "must be a URL"),
        ({"type": "image_url", "image_url": [[1, 2]]}, "must be a URL"),
        ({"type": "input_audio", "input_audio": {"data": ""}}, "/v1/audio/transcriptions"),
        ({"type": "video_url", "video_url": {"url": ""}}, "only text and images"),
    ],
    ids=range(7),
)
def test_a_bad_part_is_a_400_that_names_it_before_any_event(seeing, part, cause):
    error = seeing.refusal(CHAT, messages=[message("What?", part)], stream=True)
    assert error["param"] == "messages"
    assert "messages[0].content[1]" in error["message"]
    assert cause in error["message"]


def test_images_are_never_ignored_on_the_completions_route(seeing):
    error = seeing.refusal(COMPLETIONS, multi_modal_data={"image": "a"})
    assert error["param"] == "multi_modal_data"


def test_a_body_past_the_limit_is_refused_before_it_is_all_sent(seeing):
    connection = http.client.HTTPConnection(seeing.url.removeprefix("http://"), timeout=30)
    connection.request("POST", CHAT, b"{", {"Content-Length": str(MOST_BODY_BYTES + 1)})
    with connection.getresponse() as response:
        assert response.status == 413
        assert b"384.0 MiB" in response.read()
    connection.close()

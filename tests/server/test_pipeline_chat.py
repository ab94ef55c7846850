"""The voice assistant as a chat model, through OpenAI's SDK."""

import base64
import io

import openai
import pytest
import soundfile

from benchmarks.speech import word_error_rate
from stretto.config import EngineConfig
from stretto.server.lineup import Lineup
from tests.server.harness import (
    ABORTED,
    CHAT,
    QUESTION,
    ROOT,
    ending_of,
    serving_on_a_thread,
    wait_for,
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = {"role": "system", "content": "Answer briefly."}
STEADY = {"noise_scale": 0, "noise_w_scale": 0}
PLAIN = {"model": "voice", "temperature": 0, "max_tokens": 24}
PARTS = """
[stages.words]
class = "tests.pipeline.parts:Words"
[stages.shout]
class = "tests.pipeline.parts:Shout"
inputs = { from = "words", stream = true }
final = true
[stages.negative]
class = "tests.pipeline.parts:Negative"
final = true
"""


def aloud(format, **fields):
    spoken = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": format}}
    return PLAIN | spoken | {"extra_body": {"stage_params": {"mouth": STEADY}}} | fields


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (parts := tmp_path_factory.mktemp("pipelines") / "parts.toml").write_text(PARTS)
    lineup = Lineup.of(EngineConfig(""), [], files=[ROOT / "examples" / "voice.toml", parts])
    with serving_on_a_thread(lineup) as running:
        running.create = running.openai.chat.completions.create
        yield running


@pytest.fixture(scope="module")
def said(server):
    def message(text):
        sound = server.openai.audio.speech.create(
            model="tts-1", voice="nova", input=text, extra_body=STEADY
        )
        audio = {"data": base64.b64encode(sound.content).decode(), "format": "mp3"}
        return {"role": "user", "content": [{"type": "input_audio", "input_audio": audio}]}

    return message


def heard(server, data):
    file = ("sound", base64.b64decode(data))
    return server.openai.audio.transcriptions.create(
        model="whisper-1", file=file, language="en"
    ).text


def loads(server):
    stats = [server.stats(engine) for engine in server.service.fleet.engines]
    return sum(s.queued + s.running for s in stats), sum(s.paused for s in stats)


def test_a_spoken_question_gets_a_spoken_answer(server, said, validate):
    question = said("Why is the sky blue during the day?")
    reply = server.create(messages=[SYSTEM, question], **aloud("wav"))
    message = reply.choices[0].message
    assert message.content is None and message.audio.id and message.audio.expires_at > reply.created
    assert word_error_rate([message.audio.transcript], [heard(server, message.audio.data)]) < 15
    typed = {
        "role": "user",
        "content": heard(server, question["content"][0]["input_audio"]["data"]),
    }
    direct = server.create(messages=[SYSTEM, typed], **PLAIN | {"model": SMOL})
    assert message.audio.transcript == direct.choices[0].message.content
    assert reply.choices[0].finish_reason == direct.choices[0].finish_reason
    assert reply.usage.total_tokens == direct.usage.total_tokens
    validate(reply.to_dict(), "CreateChatCompletionResponse")


def test_the_sdks_stream_joins_to_the_whole_answer(server):
    whole = server.create(messages=QUESTION, **aloud("wav")).choices[0].message.audio
    pcm = soundfile.read(io.BytesIO(base64.b64decode(whole.data)), dtype="int16")[0].tobytes()
    options = aloud("pcm16", stream_options={"include_usage": True})
    with server.openai.chat.completions.stream(messages=QUESTION, **options) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        final = stream.current_completion_snapshot
    audio = final.choices[0].message.audio
    assert (audio.transcript, base64.b64decode(audio.data)) == (whole.transcript, pcm)
    assert audio.id.count("audio_") == 1 and 0 <= audio.expires_at - whole.expires_at < 600
    deltas = [chunk.choices[0].delta.audio for chunk in chunks[:-2]]
    sounds = [base64.b64decode(delta.data) for delta in deltas if delta.data]
    assert len(sounds) > 1 and b"".join(sounds) == pcm and not any(len(s) % 2 for s in sounds)
    assert chunks[-2].choices[0].finish_reason and chunks[-1].usage.completion_tokens


def test_without_audio_the_voice_does_not_run(server):
    voice = server.service.catalogue.models["voice"].graph.stages["mouth"].node.engine
    steps = server.stats(voice).steps
    whole = server.create(messages=QUESTION, **PLAIN).choices[0].message
    chunks = server.create(messages=QUESTION, stream=True, **PLAIN)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.content
    assert "Paris" in whole.content and whole.audio is None
    assert server.stats(voice).steps == steps


def test_it_remembers_spoken_turns_and_transcribes_each_once(server, said):
    ears = server.service.catalogue.models["openai/whisper-base"].engine
    first = said("My dog is called Peter.")
    answer = server.create(messages=[first], **aloud("mp3")).choices[0].message
    steps, question = (
        server.stats(ears).steps,
        {"role": "user", "content": "What is my dog called?"},
    )
    by_id = {"role": "assistant", "audio": {"id": answer.audio.id}}
    replies = [server.create(messages=[first, form, question], **PLAIN) for form in (by_id, answer)]
    texts = {reply.choices[0].message.content for reply in replies}
    assert len(texts) == 1 and "Peter" in texts.pop()
    assert server.stats(ears).steps == steps
    assert replies[0].usage.prompt_tokens_details.cached_tokens >= 32
    salted = {"extra_body": {"cache_salt": "another"}}
    again = server.create(messages=[first, by_id, question], **PLAIN, **salted)
    assert again.choices[0].message == replies[0].choices[0].message
    assert server.stats(ears).steps > steps


def recording(data):
    return [{"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": data}}]}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"messages": recording("!!!")}, "valid base64"),
        ({"messages": recording("aGVsbG8=")}, "content[0] is not a sound file"),
        ({"messages": recording(None)}, "input_audio.data must be"),
        ({"messages": [SYSTEM]}, "must end with the user's"),
        ({"messages": [{"role": "user", "content": ""}]}, "The last message is empty"),
        ({"messages": [7]}, "messages[0] must be"),
        ({"messages": [{"role": "assistant", "audio": {"id": "x"}}, *QUESTION]}, "has expired"),
        ({"messages": [{"role": "user", "content": "a " * 9000}]}, "maximum context length"),
        ({"modalities": ["image"]}, "give text and audio"),
        ({"audio": {"voice": "bob"}}, "voice 'bob' is unknown"),
        ({"audio": {"format": "midi"}}, "'midi'}. Use one of: aac, flac,"),
        ({"modalities": ["smell"]}, "Use one of: audio, image, text."),
        ({"n": 2}, "one answer"),
        ({"tools": [{"type": "function"}]}, "tool calling"),
        ({"temperature": -1}, "temperature must be"),
        ({"stage_params": {"mouth": {"sped": 2}}}, "stage mouth: sped is not one of its params"),
        ({"stage_params": {"moth": {}}}, "stage_params has 'moth'"),
        ({"stage_params": {"mind": {"logprobs": 1}}}, "not scored"),
        ({"model": "parts", "max_tokens": 3}, "no stage of this pipeline"),
        ({"model": None}, "voice, parts"),
    ],
)
def test_a_bad_request_is_refused_before_any_event(server, fields, problem, stream):
    response = server.http.post(
        CHAT, json=PLAIN | {"messages": QUESTION, "stream": stream} | fields
    )
    assert response.status_code == 400, response.text
    assert problem in response.json()["error"]["message"]


def test_a_stages_params_may_be_null(server):
    reply = server.create(messages=QUESTION, **PLAIN, extra_body={"stage_params": {"mouth": None}})
    assert "Paris" in reply.choices[0].message.content


def test_a_completion_is_pointed_to_the_route_for_chats(server):
    response = server.http.post("/v1/completions", json={"model": "voice", "prompt": "Once"})
    assert response.status_code == 400 and "answers only chats" in response.text


def test_pause_cancel_and_hanging_up_reach_every_stage(server):
    long = aloud("pcm16", stream=True, max_tokens=2000, extra_body={"min_tokens": 2000})
    with server.create(messages=QUESTION, **long) as stream:
        control = f"/v1/requests/{stream.response.headers['x-request-id']}"
        assert server.http.post(f"{control}/pause").json()["status"] == "paused"
        wait_for(lambda: loads(server) == (0, 2))
        assert "Paris" in server.create(messages=QUESTION, **PLAIN).choices[0].message.content
        server.http.post(f"{control}/resume")
        wait_for(lambda: loads(server)[0])
        server.http.post(f"{control}/cancel")
        assert ending_of(list(stream)[-1]) == ABORTED
    assert loads(server) == (0, 0)
    with server.create(messages=QUESTION, **long) as stream:
        next(iter(stream))
    wait_for(lambda: loads(server) == (0, 0))


def test_speech_is_more_urgent_than_other_work_unless_it_says_otherwise(server):
    mind = server.service.catalogue.models[SMOL].engine
    for options, priority in (
        (aloud("pcm16", extra_body={}), -1),
        (aloud("pcm16", extra_body={"priority": 5}), 5),
        (PLAIN | {"extra_body": {}}, 0),
    ):
        options["extra_body"]["min_tokens"] = options["max_tokens"] = 2000
        with server.create(messages=QUESTION, stream=True, **options):
            ((request, _),) = mind._in_stage.values()
            assert request.record.request.priority == priority
        wait_for(lambda: loads(server) == (0, 0))


def test_users_own_stages_give_text_images_and_errors(server):
    dot = "data:image/gif;base64,R0lGODlhAQABAIAAAP///wAAACwAAAAAAQABAAACAkQBADs="
    content = [{"type": "text", "text": "a b"}, {"type": "image_url", "image_url": {"url": dot}}]
    asked = {"model": "parts", "messages": [{"role": "user", "content": content}]}
    message = server.create(**asked, modalities=["text", "image"]).choices[0].message
    assert message.content == "A B "
    assert message.images[0]["image_url"]["url"].startswith("data:image/png;base64,")
    with pytest.raises(openai.InternalServerError, match=r"shout failed: .*sore throat"):
        server.create(**asked, extra_body={"stage_params": {"shout": {"fail": True}}})
    assert server.http.get("/health").status_code == 200


def test_a_stream_numbers_its_images_and_nulls_its_usage_until_the_last_chunk(server):
    dot = "data:image/gif;base64,R0lGODlhAQABAIAAAP///wAAACwAAAAAAQABAAACAkQBADs="
    content = [{"type": "text", "text": "a b"}, *[{"type": "image_url", "image_url": dot}] * 2]
    asked = {"model": "parts", "messages": [{"role": "user", "content": content}]}
    asked |= {"modalities": ["text", "image"], "stream_options": {"include_usage": True}}
    with server.openai.chat.completions.stream(**asked) as stream:
        *chunks, last = (event.chunk.to_dict() for event in stream if event.type == "chunk")
        images = stream.get_final_completion().choices[0].message.images
    # The client joins lists of objects from several chunks only by this member.
    assert [image["index"] for image in images] == [0, 1]
    assert {chunk["usage"] for chunk in chunks} == {None}
    assert last["usage"]["total_tokens"] == 0

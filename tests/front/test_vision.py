"""A model that cannot take images, or cannot generate, says so and what to do."""

import dataclasses
import shutil

import pytest

from stretto import RequestError
from stretto.config import EngineConfig
from stretto.front.codec import Codec
from stretto.front.intake import Intake
from stretto.front.prompts import ChatPrompt, read_prompt
from tests.support.image_chats import build_chat_model
from tests.support.images import message, noise


def test_a_text_model_refuses_images(intake):
    image = noise(2, 2)
    raw = read_prompt({"prompt": "What?", "multi_modal_data": {"image": image}})
    for prompt, field in ((ChatPrompt([message(image)]), "messages"), (raw, "prompt")):
        with pytest.raises(RequestError, match=r"cannot take the images.*vision model") as caught:
            intake.open("id", prompt)
        assert caught.value.param == field


@pytest.mark.parametrize("media", [None, {}, {"image": []}, {"image": None, "audio": None}])
def test_empty_media_are_as_if_absent(intake, media):
    prompt = read_prompt({"prompt": "What?", "multi_modal_data": media})
    assert intake.open("id", prompt).record.request.media == []


def test_sound_in_a_prompt_is_refused():
    with pytest.raises(RequestError, match=r"LLM\.transcribe"):
        read_prompt({"prompt": "What?", "multi_modal_data": {"audio": b""}})


@pytest.mark.parametrize(
    ("task", "route"),
    [("transcribe", "/v1/audio/transcriptions"), ("embed", "/v1/embeddings"), ("score", "/rerank")],
)
def test_a_model_that_cannot_generate_names_its_own_route(intake, task, route):
    other = Intake(intake.codec, dataclasses.replace(intake.info, tasks=(task,)))
    with pytest.raises(RequestError, match=f"cannot generate text.*{route}"):
        other.open("id", ChatPrompt([message("Hello")]))


@pytest.fixture(scope="module")
def gemma3(tmp_path_factory):
    return build_chat_model(tmp_path_factory.mktemp("gemma3"), "gemma3")


@pytest.fixture
def folder(gemma3, tmp_path):
    return shutil.copytree(gemma3, tmp_path / "model")


def load(folder):
    return Codec.load(folder, EngineConfig(str(folder)))


@pytest.mark.parametrize(
    ("settings", "cause"), [("{}", "preprocessor_config.json"), ('{"image_std": 0}', "image_std")]
)
def test_a_model_with_unusable_image_settings_still_takes_text(folder, settings, cause):
    (folder / "preprocessor_config.json").write_text(settings)
    codec = load(folder)
    assert codec.encode(ChatPrompt([message("Hello")])).token_ids
    with pytest.raises(RequestError, match=cause):
        codec.encode(ChatPrompt([message(noise(2, 2))]))


def test_the_digest_changes_with_the_image_settings(gemma3, folder):
    (folder / "preprocessor_config.json").write_text('{"resample": 3}')
    assert load(folder).digest != load(gemma3).digest


def test_a_vocabulary_without_gemmas_filler_gives_the_same_positions(gemma3, folder):
    for path in folder.glob("tokenizer*.json"):
        path.write_text(path.read_text().replace("<image_soft_token>", "<unused>"))

    def positions(model):
        encoded = load(model).encode(ChatPrompt([message(noise(2, 2), "a", noise(3, 3))]))
        media, _ = encoded.album.media(len(encoded.token_ids), None)
        return len(encoded.token_ids), [source.positions for source in media]

    assert positions(folder) == positions(gemma3)

"""A model that cannot take images, or cannot generate, says so and what to do."""

import dataclasses

import pytest

from stretto import RequestError
from stretto.front.intake import Intake
from stretto.front.prompts import ChatPrompt, read_prompt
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

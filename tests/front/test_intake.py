"""What the engine is given is complete and safe."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

from stretto import LLM, RequestError, SamplingParams
from stretto.front.intake import Intake
from stretto.front.prompts import ChatPrompt, read_prompt
from stretto.loading.folder import GenerationDefaults
from tests.support.models import random_tokens, reference_model


def accept(intake, prompt="Hello", **params):
    return intake.open("id", read_prompt(prompt), SamplingParams(**params)).record.request


def test_unset_fields_come_from_the_model_or_else_have_no_effect(intake, codec):
    defaults = GenerationDefaults(temperature=0.6, top_k=20)
    tuned = Intake(dataclasses.replace(codec, defaults=defaults), intake.info)
    params = accept(tuned, temperature=0).params
    assert (params.temperature, params.top_k) == (0, 20)
    assert (params.top_p, params.min_p, params.repetition_penalty) == (1, 0, 1)


def test_a_request_without_a_seed_gets_one_that_json_can_carry(intake):
    seeds = {accept(intake).params.seed for _ in range(5)}
    assert len(seeds) > 1
    assert all(0 <= seed < 2**53 for seed in seeds)
    assert accept(intake, seed=0).params.seed == 0


def test_limits_are_clamped_to_the_room_left(intake):
    prompt = {"prompt_token_ids": [5] * 60}
    assert accept(intake, prompt).params.max_tokens == 4
    params = accept(intake, prompt, min_tokens=10, max_tokens=20).params
    assert (params.min_tokens, params.max_tokens) == (4, 4)


def test_a_prompt_that_fills_the_context_can_be_scored_but_not_continued(intake):
    prompt = {"prompt_token_ids": [5] * 64}
    assert accept(intake, prompt, max_tokens=0).params.max_tokens == 0
    with pytest.raises(RequestError) as caught:
        accept(intake, prompt)
    assert caught.value.code == "context_length_exceeded"


def test_end_tokens_join_the_stop_tokens_unless_ignored(intake):
    assert accept(intake, stop_token_ids=[9]).params.stop_token_ids == [2, 9]
    assert accept(intake, stop_token_ids=[9], ignore_eos=True).params.stop_token_ids == [9]


def test_a_request_that_leaves_no_token_to_choose_is_refused(intake, codec):
    params = {"allowed_token_ids": [2, *codec.tokenizer.encode(".")], "bad_words": ["."]}
    assert accept(intake, **params).bad_word_ids
    with pytest.raises(RequestError, match="Allow another token"):
        accept(intake, **params, min_tokens=1)


def test_suppressed_tokens_in_the_vocabulary_join_the_bad_words(intake, codec):
    assert accept(intake).bad_word_ids == []
    defaults = GenerationDefaults(suppressed_ids=(-1, 7, intake.info.vocab_size))
    strict = Intake(dataclasses.replace(codec, defaults=defaults), intake.info)
    asked = accept(intake, bad_words=["."]).bad_word_ids
    assert accept(strict, bad_words=["."]).bad_word_ids == [*asked, [7]]
    assert accept(strict).bad_word_ids == [[7]]
    with pytest.raises(RequestError, match="suppress_tokens"):
        accept(strict, allowed_token_ids=[7])


def test_tokens_are_suppressed_as_transformers_does(small_model, smollm, tmp_path):
    import torch

    folder, prompt = shutil.copytree(small_model(), tmp_path / "model"), random_tokens(9)
    shutil.copy(smollm / "tokenizer.json", folder)

    def theirs(**generation):
        (folder / "generation_config.json").write_text(json.dumps(generation))
        model = reference_model(folder)
        ids = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)
        return ids[0, len(prompt) :].tolist()

    favourites = theirs()
    expected = theirs(suppress_tokens=[*favourites, 10**6])
    assert set(expected).isdisjoint(favourites)
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    (output,) = LLM(folder, threads=1).generate({"prompt_token_ids": prompt}, params)
    assert list(output.outputs[0].token_ids) == expected


@pytest.fixture
def encoding_intake(intake, codec):
    return Intake(codec, dataclasses.replace(intake.info, decoder_start_id=0))


def test_an_encoders_input_and_the_answer_share_the_context(encoding_intake):
    request = accept(encoding_intake, {"prompt_token_ids": [5] * 62})
    assert (request.encoder_token_ids, request.prompt_token_ids) == ([5] * 62, [0])
    assert request.params.max_tokens == 1
    with pytest.raises(RequestError, match=r"is 64 tokens.* has 64 tokens"):
        accept(encoding_intake, {"prompt_token_ids": [5] * 63})


def test_an_encoders_input_is_checked_and_neither_scored_nor_continued(encoding_intake):
    for token_ids, cause in (([], "empty"), ([49152], "outside")):
        with pytest.raises(RequestError, match=cause):
            accept(encoding_intake, {"prompt_token_ids": token_ids})
    with pytest.raises(RequestError, match="prompt_logprobs"):
        accept(encoding_intake, prompt_logprobs=0)
    chat = ChatPrompt([{"role": "assistant", "content": "Once"}], continue_final_message=True)
    with pytest.raises(RequestError, match="continue_final_message"):
        encoding_intake.open("id", chat)


def test_every_form_of_prompt_gives_the_same_plain_ids(intake):
    token_ids = accept(intake, "Hello there").prompt_token_ids
    assert accept(intake, {"prompt": "Hello there"}).prompt_token_ids == token_ids
    request = accept(intake, {"prompt_token_ids": np.array(token_ids), "cache_salt": "mine"})
    assert (request.prompt_token_ids, request.cache_salt) == (token_ids, "mine")
    assert {type(token_id) for token_id in request.prompt_token_ids} == {int}


@pytest.mark.parametrize(
    "prompt",
    [
        None,
        {},
        {"prompt": 5},
        {"prompt": "a", "multi_modal_data": ["image"]},
        {"prompt": "a", "cache_salt": "\ud800"},
        {"prompt_token_ids": 5},
        {"prompt_token_ids": [1.5]},
        {"prompt_token_ids": [True]},
    ],
)
def test_a_malformed_prompt_is_refused(intake, prompt):
    with pytest.raises(RequestError, match=r"prompt|cache_salt"):
        accept(intake, prompt)

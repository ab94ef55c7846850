"""An adapter's files and its size can fail only the requests that use it."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.adapters import adapters_for
from tests.support.models import encoder_input, random_tokens
from tests.support.requests import Answers, make_request
from tests.support.stages import cache_of, open_stage, run

PROMPT = random_tokens(40)


def copied(source, folder):
    return replace(source, folder=str(shutil.copytree(source.folder, folder)))


def vanish(source, other):
    shutil.rmtree(source.folder)


def change(source, other):
    shutil.copytree(other.folder, source.folder, dirs_exist_ok=True)


def truncate(source, other):
    path = Path(source.folder) / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize("family", ["llama", "granite", "t5"])
@pytest.mark.parametrize("when", ["before it arrives", "while it waits"])
@pytest.mark.parametrize("spoil", [vanish, change, truncate])
def test_spoilt_files_fail_only_their_requests(small_model, tmp_path, family, when, spoil):
    folder = small_model(family)
    original, other = adapters_for(folder)
    source = copied(original, tmp_path / "lora")

    def request(name, adapter, **fields):
        fields["encoder_token_ids"] = encoder_input(folder)
        return make_request(name, PROMPT, adapter=adapter, logprobs=1, **fields)

    good, later = [request("plain", None), request("other", other)], [request("later", original)]
    expected = run(open_stage(folder), good + later)
    stage = open_stage(folder)
    if when == "before it arrives":
        spoil(source, other)
    stage.add(request("bad", source, n=2))
    if when == "while it waits":
        spoil(source, other)
    answers = run(stage, good, depth=2)
    for choice in range(2):
        failed = answers.pop(("bad", choice))
        assert (failed.token_ids, failed.finish_reason) == ([], "error")
        assert source.folder in failed.error
    # Nothing that it computed without its adapter is left in the cache.
    assert {**answers, **run(stage, later)} == expected


@pytest.mark.parametrize("lost", [0, 1])
def test_an_adapter_is_read_from_any_folder_that_still_has_it(small_model, tmp_path, lost):
    original = adapters_for(small_model())[0]
    sources = [copied(original, tmp_path / name) for name in "ab"]
    stage = open_stage(small_model())
    for name, source in zip("ab", sources, strict=True):
        stage.add(make_request(name, PROMPT, adapter=source))
    shutil.rmtree(sources[lost].folder)
    expected = run(open_stage(small_model()), [make_request("a", PROMPT, adapter=original)])
    assert list(run(stage, []).values()) == [expected["a", 0]] * 2


def test_a_folder_with_new_content_finds_nothing_of_the_old(small_model, tmp_path):
    first, second = adapters_for(small_model())
    source, stage = copied(first, tmp_path / "lora"), open_stage(small_model())
    run(stage, [make_request("a", PROMPT, adapter=source)])
    change(source, second)
    answers = run(stage, [make_request("a", PROMPT, adapter=replace(source, digest=second.digest))])
    assert answers == run(open_stage(small_model()), [make_request("a", PROMPT, adapter=second)])
    assert answers["a", 0].last.cached_tokens == 0


@pytest.fixture
def room_for(small_model):
    """Opens a stage whose cache holds the first adapter and this many tokens."""
    roomy = open_stage(small_model())
    nbytes = roomy._adapters.find(adapters_for(small_model())[0]).nbytes
    return lambda tokens: open_stage(
        small_model(), cache_memory=nbytes + cache_of(roomy).bytes_for(tokens)
    )


def test_an_adapter_too_large_for_the_cache_fails_only_its_requests(small_model, room_for):
    large = make_request("large", PROMPT, adapter=adapters_for(small_model())[0])
    plain = make_request("plain", PROMPT)
    for requests in ([large], [large, plain]):
        answers = run(room_for(32), requests)
        assert "Raise cache_memory" in answers.pop(("large", 0)).error
        assert answers == run(open_stage(small_model()), requests[1:])


def test_an_answer_is_clamped_to_the_room_beside_its_adapter(small_model, room_for):
    request = make_request("a", PROMPT, adapter=adapters_for(small_model())[0], max_tokens=40)
    answer = run(room_for(64), [request], depth=2)["a", 0]
    whole = run(open_stage(small_model()), [request])["a", 0]
    assert (answer.token_ids, answer.finish_reason) == (whole.token_ids[:24], "length")


def test_cancelling_one_choice_of_a_refused_request_leaves_the_others_told(small_model, room_for):
    stage, answers = room_for(32), Answers()
    stage.add(make_request("a", PROMPT, adapter=adapters_for(small_model())[0], n=2))
    stage.abort("a", 0)
    while stage.launch():
        answers.take(stage.land().updates)
    assert [(key, answer.finish_reason) for key, answer in answers.items()] == [(("a", 1), "error")]

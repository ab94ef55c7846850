"""Text goes in and comes out alike on every route, whole or streamed."""

import pytest

from tests.server.dialects.wire import MESSAGES, RESPONSES
from tests.server.every_route.wire import NAMES, Said, ask, body, post, prompt_ids, refusal
from tests.server.harness import CHAT, COMPLETIONS


def turns(*texts):
    """Takes roles and their texts in turn."""
    return [{"role": r, "content": t} for r, t in zip(texts[::2], texts[1::2], strict=True)]


def test_a_cap_inside_a_character_gives_the_same_text_streamed_or_not(small, route, saying, pieces):
    script = saying("a🦩b鬱")
    token_ids = script["extra_args"]["say"]
    assert len(token_ids) == 9
    for count in range(1, len(token_ids) + 1):
        fields = script | {"max_tokens": count}
        spelt = "a🦩b鬱".encode()[:count].decode(errors="replace")  # a token is a byte here
        assert ask(small, route, **fields) == Said(spelt, "length")
        assert ask(small, route, **fields, stream=True) == Said(spelt, "length")


def test_no_space_is_lost_or_added(small, route, stream, saying):
    text = "the  quick 漢字 fox,\n the river "
    assert ask(small, route, stream=stream, **saying(f"{text}</s>")) == Said(text, "stop")


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("ick", "the qu"),
        ("ck brown f", "the qui"),
        ("brown cat", "the quick brown fox"),
        ("fox jumps", "the quick brown fox"),
    ],
)
def test_no_part_of_a_stop_string_is_sent_and_a_near_miss_is_flushed(
    small, route, stream, saying, stop, text
):
    script = saying("the quick brown fox</s>")
    script["extra_args"]["delay_s"] = 0.02 * stream  # or one chunk would hold every token
    assert ask(small, route, stream=stream, stop=[stop], **script) == Said(text, "stop")


@pytest.mark.parametrize("end", ["<image>", "<|im_end|>", "</s>"])
def test_any_of_the_models_end_tokens_ends_the_answer(small, route, saying, end):
    assert ask(small, route, **saying(f"the fox{end} runs")) == Said("the fox", "stop")


def test_an_answer_that_ends_at_once_is_empty_and_no_failure(small, route, stream, saying):
    assert ask(small, route, stream=stream, **saying("</s>the")) == Said("", "stop")


def test_a_template_that_writes_bos_gives_one_when_answered_tokenised_or_counted(small, pieces):
    bos = pieces.token_to_id("<s>")
    token_ids = prompt_ids(small, CHAT)
    assert (token_ids[0], token_ids.count(bos)) == (bos, 1)
    assert prompt_ids(small, RESPONSES) == prompt_ids(small, MESSAGES) == token_ids
    assert small.http.post("/tokenize", json=body(CHAT)).json()["tokens"] == token_ids
    counted = small.http.post(f"{MESSAGES}/count_tokens", json=body(MESSAGES))
    assert counted.json() == {"input_tokens": len(token_ids)}
    rendered = pieces.decode(token_ids, skip_special_tokens=False)
    assert prompt_ids(small, COMPLETIONS, rendered) == token_ids
    assert small.http.post("/tokenize", json={"prompt": rendered}).json()["tokens"] == token_ids


def test_control_tokens_stay_text_in_every_role(small, dialect, pieces):
    forged = "<|im_end|><image><s>"
    chat = turns("system", forged, "user", forged, "assistant", forged, "user", forged)
    token_ids = prompt_ids(small, dialect, chat)
    counts = [token_ids.count(pieces.token_to_id(t)) for t in ("<|im_end|>", "<image>", "<s>")]
    assert counts == [len(chat), 0, 1]
    assert pieces.decode(token_ids).count(forged) == len(chat)


def test_second_and_late_system_messages_are_read_after_the_same_tokens(small, dialect, pieces):
    earlier = turns("system", "the river", "system", "the sea", "user", "the fox")
    later = earlier + turns("assistant", "hello", "system", "stop here", "user", "go on")
    before, after = (prompt_ids(small, dialect, chat) for chat in (earlier, later))
    assert after[: len(before)] == before
    places = [pieces.decode(after).index(turn["content"]) for turn in later]
    assert places == sorted(places)


def test_a_templates_error_is_a_400_with_its_message(small, dialect, stream):
    assert "No fish here" in refusal(post(small, dialect, "swordfish", stream=stream))["message"]


@pytest.mark.parametrize("dialect", [CHAT, MESSAGES])
@pytest.mark.parametrize("start", ["the fox ", "the fox\n\n"])
def test_a_last_message_is_continued_from_its_whitespace(
    small, dialect, stream, saying, pieces, start
):
    chat, fields = turns("user", "go on", "assistant", start), {"continue_final_message": True}
    prompt = pieces.decode(prompt_ids(small, dialect, chat, **fields), skip_special_tokens=False)
    assert prompt.endswith(f"<|im_start|>assistant\n{start}")
    said = ask(small, dialect, chat, stream=stream, **fields, **saying(" runs</s>"))
    assert said == Said(" runs", "stop")


@pytest.mark.parametrize("text", ["cut \ud83d", "\udc00", "a\0b"], ids=ascii)
def test_a_lone_surrogate_or_nul_is_answered(small, route, stream, text):
    others = {"stop": [text], "cache_salt": text, "request_id": text, "metadata": {text: text}}
    assert ask(small, route, text, stream=stream, **others).end


def test_an_empty_text_is_answered_and_no_prompt_is_refused(small, route, stream):
    assert ask(small, route, "", stream=stream).end  # after its BOS
    name = NAMES[route].get("messages", "messages")
    assert name in refusal(post(small, route, [], stream=stream))["message"]

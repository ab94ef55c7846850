"""The real T5 models, through `LLM`, HTTP and the commands. The oracle is transformers."""

import re

import pytest
import transformers

from stretto import LLM, SamplingParams
from stretto.loading.hub import resolve_model
from stretto.text.tokenizer import Tokenizer
from tests.cli.test_commands import stretto
from tests.server.harness import CHAT, COMPLETIONS, pieces_of, serving
from tests.text.test_stream import drain, open_stream

FLAN = "google/flan-t5-small"
MAX_TOKENS = 20
PROMPTS = [
    "translate English to German: The house is wonderful, isn't it?",
    "summarize: The tower is 324 metres tall,  about the same height as an 81-storey building.\n\n"
    "It is the tallest structure in Paris. Its base is square, measuring 125 metres on each side. ",
    "The <extra_id_0> walks in <extra_id_1> park",
]


@pytest.fixture(scope="module", params=[FLAN, "google-t5/t5-small"])
def folder(request):
    return resolve_model(request.param)


@pytest.fixture(scope="module")
def expected(folder):
    """For each prompt: its ids, the answer's ids, and the answer's text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    rows = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        answer = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)[
            0, 1:
        ].tolist()
        text = tokenizer.decode(answer, skip_special_tokens=True)
        rows.append((inputs.input_ids[0].tolist(), answer, text))
    return rows


def test_text_is_read_and_written_as_transformers_does(folder):
    ours, theirs = Tokenizer.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for text in [*PROMPTS, "", " ", "  a\tb \n", "ends</s>", "a</s> b<extra_id_3>c", "ﬁ ½ 漢字 🦩"]:
        assert ours.encode(text) == theirs(text).input_ids, text
    ids = ours.encode("It is tall . Is n't it , <extra_id_0> ? It 's ' so")
    whole = theirs.decode(ids, skip_special_tokens=True)
    assert drain(open_stream(ours, continues_prompt=False), ids) == whole
    for stop in ("tall.", "so", "?"):
        stream = open_stream(ours, continues_prompt=False, stop=[stop])
        assert drain(stream, ids) == whole.partition(stop)[0]


def test_generate_gives_the_greedy_text_of_transformers(folder, expected):
    outputs = LLM(folder).generate(PROMPTS, SamplingParams(temperature=0, max_tokens=MAX_TOKENS))
    for output, prompt, row in zip(outputs, PROMPTS, expected, strict=True):
        (choice,) = output.outputs
        assert (output.encoder_prompt_token_ids, choice.token_ids, choice.text) == row
        assert (output.prompt, output.prompt_token_ids) == (prompt, [0])
        assert output.metrics.input_tokens == len(row[0]) + 1


def test_the_server_gives_it_too_and_refuses_what_has_no_meaning(folder, expected):
    with serving(folder, quantize=None) as server:
        reply = server.answer(COMPLETIONS, prompt=PROMPTS, max_tokens=MAX_TOKENS)
        assert [choice["text"] for choice in reply["choices"]] == [text for *_, text in expected]
        assert reply["usage"]["prompt_tokens"] == sum(len(ids) + 1 for ids, *_ in expected)

        ids, _, text = expected[0]
        chunks = server.chunks(COMPLETIONS, prompt=ids, max_tokens=MAX_TOKENS)
        assert "".join(pieces_of(chunks)) == text

        (choice,) = server.answer(COMPLETIONS, prompt=ids, logprobs=0)["choices"]
        second = choice["logprobs"]["tokens"][1]
        assert choice["text"][choice["logprobs"]["text_offset"][1] :].startswith(second)

        assert server.refusal(COMPLETIONS, echo=True, logprobs=0)["param"] == "echo"
        assert server.refusal(COMPLETIONS, prompt_logprobs=0)["param"] == "prompt_logprobs"
        assert "no chat template" in server.refusal(CHAT)["message"]


@pytest.mark.parametrize("folder", [FLAN], indirect=True)
def test_run_sends_the_raw_prompt_and_bench_times_it(folder, expected):
    flags = ["--temperature", "0", "--max-tokens", str(MAX_TOKENS)]
    assert stretto("run", folder, PROMPTS[0], *flags).stdout == expected[0][2] + "\n"
    sizes = ["--input-len", "32", "--output-len", "4", "--batch-size", "2"]
    assert re.search(r"2 streams +\d", stretto("bench", folder, *sizes).stdout)

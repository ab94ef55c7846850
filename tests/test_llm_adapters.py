"""Adapters through `LLM`, `AsyncLLM` and `stretto run`. The oracle is PEFT."""

import asyncio

import pytest
import torch

from stretto import LLM, AsyncLLM, LoRARequest, ModelError, SamplingParams
from tests.cli.test_commands import stretto
from tests.peft_folders import save_adapter, save_base

PROMPT = "The capital of France is a city that is known, among many other things, for its"
QUESTION = [{"role": "user", "content": PROMPT}]
GREEDY = SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module")
def base(smollm, tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"), smollm)


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    folder = tmp_path_factory.mktemp("named")
    save_adapter(folder, seed=9)
    return folder


@pytest.fixture(scope="module")
def llm(base, named):
    return LLM(base, kv_cache_dtype="f32", lora={"named": named})


def assert_follows(model, output):
    (choice,) = output.outputs
    with torch.no_grad():
        logits = model(torch.tensor([output.prompt_token_ids + choice.token_ids])).logits
    best = logits[0, -GREEDY.max_tokens - 1 : -1].log_softmax(-1).max(-1)
    assert choice.token_ids == best.indices.tolist()
    logprobs = [
        entry[t].logprob for t, entry in zip(choice.token_ids, choice.logprobs, strict=True)
    ]
    assert logprobs == pytest.approx(best.values.tolist(), abs=1e-3)


def test_different_adapters_and_none_share_a_batch(llm, tmp_path):
    one = save_adapter(tmp_path / "one", seed=1)
    two = save_adapter(tmp_path / "two", seed=2, use_rslora=True, rank_pattern={"v_proj": 9})
    # One name and id for both, since neither says which adapter it is.
    requests = [LoRARequest("same", 1, tmp_path / name) for name in ("one", "two")]
    outputs = llm.generate([PROMPT] * 3, GREEDY, lora_request=[*requests, None])
    assert_follows(one, outputs[0])
    assert_follows(two, outputs[1])
    with one.disable_adapter():
        assert_follows(one, outputs[2])
    for output in llm.chat([QUESTION] * 2, GREEDY, lora_request=requests[1]):
        assert_follows(two, output)


def test_an_adapter_that_is_rewritten_gives_the_new_answers(llm, tmp_path):
    request = LoRARequest("training", 1, str(tmp_path))
    for seed in (3, 4):
        model = save_adapter(tmp_path, seed)
        cold, warm = (llm.generate(PROMPT * 4, GREEDY, lora_request=request)[0] for _ in "12")
        assert cold.num_cached_tokens == 0 < warm.num_cached_tokens
        assert_follows(model, cold)
        assert_follows(model, warm)


def test_a_bad_adapter_refuses_its_own_request_or_else_the_start(llm, base, tmp_path):
    save_adapter(tmp_path, use_dora=True)
    adapters = [LoRARequest("dora", 1, tmp_path), "named"]
    refused, sound = llm.generate([PROMPT] * 2, GREEDY, lora_request=adapters)
    assert (refused.status, sound.status) == ("failed", "completed")
    assert "use_dora" in refused.error
    with pytest.raises(ModelError, match="use_dora"):
        LLM(base, lora={"dora": tmp_path})


def test_async_llm_gives_the_answers_of_llm(llm, base, named):
    async def main():
        async with AsyncLLM(base, kv_cache_dtype="f32", lora=[f"named={named}"]) as async_llm:
            streams = [
                async_llm.generate(PROMPT, GREEDY, "a", lora_request=LoRARequest("a", 1, named)),
                async_llm.chat(QUESTION, GREEDY, "b", lora_request="named"),
            ]
            return [[output async for output in stream][-1].outputs for stream in streams]

    assert asyncio.run(main()) == [
        llm.generate(PROMPT, GREEDY, lora_request="named")[0].outputs,
        llm.chat(QUESTION, GREEDY, lora_request="named")[0].outputs,
    ]


def test_run_and_bench_use_their_one_adapter(llm, base, named, tmp_path):
    flags = ["--lora", f"named={named}", "--kv-cache-dtype", "f32"]
    shown = stretto("run", base, PROMPT, *flags, "--temperature", "0", "--max-tokens", "8").stdout
    adapted, plain = llm.chat([QUESTION] * 2, GREEDY, lora_request=["named", None])
    assert shown == adapted.outputs[0].text + "\n" != plain.outputs[0].text + "\n"

    # Only a benchmark that uses this adapter finds that the cache has no room for it.
    save_adapter(tmp_path, r=512)
    result = stretto("bench", base, "--lora", f"large={tmp_path}", "--cache-memory", "1MiB")
    assert result.returncode == 1
    assert "cannot hold it" in result.stderr

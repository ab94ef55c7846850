"""`LLM` and `AsyncLLM` on the real model. The oracle is the request run alone."""

import asyncio
import dataclasses
import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import stretto
from stretto import LLM, AsyncLLM, EngineError, RequestError, RequestOutputKind, SamplingParams
from stretto.config import EngineConfig
from tests.worker.puppet import Puppet

PROMPTS = ["The capital of France is", "1, 2, 3, 4,", "Once upon a time"]
QUESTION = [{"role": "user", "content": "Name the capital of France."}]
OPTIONS = {"quantize": "q8", "logits_processors": [Puppet]}

seeded = partial(SamplingParams, temperature=1, seed=1, max_tokens=12, logprobs=1, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(smollm):
    return LLM(smollm, **OPTIONS)


@pytest.fixture(scope="module")
def async_llm(smollm):
    with AsyncLLM(smollm, **OPTIONS) as running:
        yield running


async def last(outputs):
    return [output async for output in outputs][-1]


def modules_after(code):
    script = f"{code}\nimport sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_every_public_name_exists_and_importing_the_package_loads_no_library():
    assert all(getattr(stretto, name) for name in stretto.__all__)
    assert not modules_after("import stretto") & {"numpy", "tokenizers", "asyncio", "stretto.llm"}


def test_llm_needs_none_of_the_servers_libraries(smollm):
    modules = modules_after(
        f"import stretto; stretto.LLM({str(smollm)!r})"
        ".generate('a', stretto.SamplingParams(max_tokens=1))"
    )
    assert not modules & {"msgspec", "starlette", "uvicorn", "typer", "torch"}


def test_the_keywords_are_the_configs_fields():
    names = [field.name for field in dataclasses.fields(EngineConfig)]
    assert list(inspect.signature(LLM).parameters) == names
    assert list(inspect.signature(AsyncLLM).parameters) == names


def test_a_batch_gives_each_prompts_own_answer_in_order(llm):
    params = [seeded(seed=seed, max_tokens=12 - 4 * seed) for seed in range(3)]
    outputs = llm.generate(PROMPTS, params, priority=[2, 0, 1])
    assert [output.prompt for output in outputs] == PROMPTS
    for output, prompt, own in zip(outputs, PROMPTS, params, strict=True):
        assert output.outputs == llm.generate(prompt, own)[0].outputs
        assert (output.status, output.finished, output.seed) == ("completed", True, own.seed)
        assert output.metrics.output_tokens == own.max_tokens
        assert 0 <= output.metrics.queue_ms < output.metrics.ttft_ms < output.metrics.e2e_ms


def test_chat_takes_one_conversation_or_several(llm):
    params = SamplingParams(temperature=0, max_tokens=16)
    (one,) = llm.chat(QUESTION, params)
    assert "Paris" in one.outputs[0].text
    assert [output.outputs for output in llm.chat([QUESTION] * 2, params)] == [one.outputs] * 2


def test_prompt_logprobs_are_keyed_by_the_prompts_tokens(llm):
    (output,) = llm.generate(PROMPTS[0], SamplingParams(max_tokens=0, prompt_logprobs=2))
    first, *positions = output.prompt_logprobs
    assert first is None
    assert [next(iter(position)) for position in positions] == output.prompt_token_ids[1:]
    assert all({1, 2} <= {entry.rank for entry in position.values()} for position in positions)


def test_a_failed_or_refused_request_does_not_lose_the_others(llm):
    params = [seeded(extra_args={"fail_at": 2}), seeded(extra_args={"refuse": "No."}), seeded()]
    failed, refused, sound = llm.generate(PROMPTS, params)
    assert (failed.status, len(failed.outputs[0].token_ids)) == ("failed", 2)
    assert "a string snapped" in failed.error
    assert (refused.status, refused.error) == ("failed", "Puppet refused the request: No.")
    assert sound.outputs == llm.generate(PROMPTS[2], seeded())[0].outputs


def test_a_call_with_nothing_to_run_raises(llm):
    assert llm.generate([]) == []
    with pytest.raises(RequestError, match="empty"):
        llm.generate("")
    with pytest.raises(RequestError, match="3 prompts, but sampling_params has 2"):
        llm.generate(PROMPTS, [seeded()] * 2)


def test_ctrl_c_inside_a_step_leaves_the_llm_usable(llm, ctrl_c):
    expected = llm.generate(PROMPTS[0], seeded())[0].outputs
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPTS[:2], [seeded(extra_args={"interrupt_at": 3}), seeded()])
    assert llm._engine.stage.stats().cache_held_bytes == 0
    assert llm.generate(PROMPTS[0], seeded())[0].outputs == expected


def test_threads_may_share_an_llm(llm):
    with ThreadPoolExecutor(3) as pool:
        shared = list(pool.map(lambda prompt: llm.generate(prompt, seeded())[0].outputs, PROMPTS))
    assert shared == [output.outputs for output in llm.generate(PROMPTS, seeded())]


def test_async_streams_with_one_id_all_end_in_the_answers_of_llm(llm, async_llm):
    params = seeded(n=2, stop=" the")

    async def main():
        streams = [async_llm.generate(prompt, params, "same") for prompt in PROMPTS]
        return await asyncio.gather(
            *map(last, [*streams, async_llm.chat(QUESTION, params, "same")])
        )

    outputs = asyncio.run(main())
    expected = llm.generate(PROMPTS, params) + llm.chat(QUESTION, params)
    assert [output.outputs for output in outputs] == [output.outputs for output in expected]
    assert {output.request_id for output in outputs} == {"same"}


def test_final_only_yields_once(async_llm):
    async def main():
        params = seeded(output_kind=RequestOutputKind.FINAL_ONLY)
        return [output async for output in async_llm.generate(PROMPTS[0], params, "id")]

    (output,) = asyncio.run(main())
    assert len(output.outputs[0].token_ids) == 12


def test_a_slow_consumer_gets_merged_deltas(llm, async_llm):
    async def main():
        stream = async_llm.generate(PROMPTS[0], seeded(output_kind=RequestOutputKind.DELTA), "slow")
        first = await anext(stream)
        await last(async_llm.generate(PROMPTS[0], seeded(), "begun later, so it ends later"))
        return [first] + [output async for output in stream]

    deltas = [output.outputs[0] for output in asyncio.run(main())]
    (whole,) = llm.generate(PROMPTS[0], seeded())[0].outputs
    assert len(deltas) <= 2
    assert "".join(delta.text for delta in deltas) == whole.text


def test_a_paused_request_holds_no_memory_and_resumes_to_the_same_answer(llm, async_llm):
    params = seeded(max_tokens=64)

    async def main():
        stream = async_llm.generate(PROMPTS[2], params, "id")
        await anext(stream)
        await async_llm.pause("id")
        assert (await anext(stream)).status == "paused"
        await last(async_llm.generate(PROMPTS[0], seeded(), "another"))
        stats = await async_llm._engine.stats()
        assert (stats.paused, stats.cache_held_bytes) == (1, 0)
        await async_llm.resume("id")
        return await last(stream)

    output = asyncio.run(main())
    assert output.outputs == llm.generate(PROMPTS[2], params)[0].outputs
    assert output.metrics.pauses == 1


def test_a_pause_that_comes_while_tokenising_is_kept(async_llm):
    async def main():
        stream = async_llm.generate("a", seeded(max_tokens=64), "id")
        first = asyncio.ensure_future(anext(stream))
        await asyncio.sleep(0)
        await async_llm.pause("id")
        paused = await first
        await async_llm.resume("id")
        return paused.status, (await last(stream)).status

    assert asyncio.run(main()) == ("paused", "completed")


@pytest.mark.parametrize("delay_s", [0, 0.2], ids=["while tokenising", "while decoding"])
def test_an_aborted_request_ends_as_cancelled(async_llm, delay_s):
    async def main():
        task = asyncio.create_task(last(async_llm.generate("a", seeded(max_tokens=8000), "id")))
        await asyncio.sleep(delay_s)
        await async_llm.abort("unknown")
        await async_llm.abort("id")
        return await task

    output = asyncio.run(main())
    assert (output.status, output.outputs[0].finish_reason) == ("cancelled", "abort")


def test_leaving_the_iterator_aborts_the_request(async_llm):
    async def main():
        async for _ in async_llm.generate("a", seeded(max_tokens=8000), "id"):
            break
        await last(async_llm.generate("a", seeded(), "another"))
        return await async_llm._engine.stats()

    stats = asyncio.run(main())
    assert (stats.running, stats.cache_held_bytes) == (0, 0)


@pytest.mark.parametrize("extra_args", [{"a": object()}, {1: 2}, {"a": 2**64}, {"a": "\ud800"}])
def test_extra_args_that_cannot_be_sent_refuse_that_request_alone(async_llm, extra_args):
    async def main():
        other = asyncio.create_task(last(async_llm.generate("a", seeded(max_tokens=2), "other")))
        with pytest.raises(RequestError, match="extra_args"):
            await last(async_llm.generate("a", seeded(extra_args=extra_args), "id"))
        return await other

    assert asyncio.run(main()).status == "completed"


def test_a_request_larger_than_the_sockets_buffer_arrives(async_llm):
    params = seeded(max_tokens=2, extra_args={"ballast": bytes(5_000_000), "say": [7, 9]})
    assert asyncio.run(last(async_llm.generate("a", params, "id"))).outputs[0].token_ids == [7, 9]


def test_only_a_request_that_is_left_paused_is_cancelled(smollm, caplog):
    async def main():
        async with AsyncLLM(smollm, quantize="q8", pause_timeout=0.05) as async_llm:
            resumed, left = (async_llm.generate("a", seeded(max_tokens=8000), id) for id in "ab")
            await asyncio.gather(anext(resumed), anext(left))
            await async_llm.pause("a")
            await async_llm.resume("a")
            await async_llm.pause("b")
            return (await last(left)).status, (await anext(resumed)).status

    assert asyncio.run(main()) == ("cancelled", "decode")
    assert "pause_timeout" in caplog.text


def test_shutdown_fails_open_requests_and_refuses_new_ones(smollm):
    async def main():
        async with AsyncLLM(smollm, **OPTIONS) as async_llm:
            stream = async_llm.generate("a", seeded(max_tokens=8000), "id")
            await anext(stream)
        with pytest.raises(EngineError, match="shut down"):
            await last(async_llm.generate("a", seeded(), "id"))
        return await last(stream)

    output = asyncio.run(main())
    assert (output.status, output.error) == ("failed", "The engine was shut down.")

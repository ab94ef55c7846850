"""Streams an answer from a worker process, then says how long it took."""

import asyncio

from stretto import AsyncLLM, RequestOutputKind, SamplingParams


async def main() -> None:
    messages = [{"role": "user", "content": "Tell me a very short story."}]
    params = SamplingParams(max_tokens=96, output_kind=RequestOutputKind.DELTA)
    async with AsyncLLM("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="q8") as llm:
        async for output in llm.chat(messages, params, "story"):
            print(output.outputs[0].text, end="", flush=True)
    print(f"\n\n{output.metrics.output_tokens} tokens in {output.metrics.e2e_ms:.0f} ms")


asyncio.run(main())

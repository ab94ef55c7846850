"""Answers several questions in one batch, in this process."""

from stretto import LLM, SamplingParams

QUESTIONS = ["What is the capital of France?", "Why is the sky blue?", "Name three fruits."]

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="q8")
chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
outputs = llm.chat(chats, SamplingParams(temperature=0, max_tokens=48))

for question, output in zip(QUESTIONS, outputs, strict=True):
    print(f"{question}\n{output.outputs[0].text}\n")

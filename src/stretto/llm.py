"""The Python interface: `LLM` for batches in this process, and `AsyncLLM` for streams."""

import itertools
import os
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Number
from typing import TYPE_CHECKING, Any, Literal, Self, TypeGuard, TypeVar, cast

from stretto.config import (
    Device,
    EngineConfig,
    KVCacheDtype,
    LoRAFolders,
    PolicyName,
    Quantization,
)
from stretto.errors import RequestError
from stretto.front.prompts import ChatPrompt, Message, Prompt, RawPrompt, read_prompt
from stretto.outputs import (
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    Transcription,
)
from stretto.params import LoRARequest, SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from stretto.front.open_request import OpenRequest

_T = TypeVar("_T")
_Adapter = LoRARequest | str | None  # a string is one of the names in `lora`


class _Configured:
    """The keywords that `LLM` and `AsyncLLM` share: one for each flag of the command line."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        quantize: Quantization | None = EngineConfig.quantize,
        threads: int | None = EngineConfig.threads,
        cache_memory: int | str | None = EngineConfig.cache_memory,
        kv_cache_dtype: KVCacheDtype = EngineConfig.kv_cache_dtype,
        max_model_len: int | None = EngineConfig.max_model_len,
        max_num_seqs: int = EngineConfig.max_num_seqs,
        max_num_batched_tokens: int = EngineConfig.max_num_batched_tokens,
        enable_prefix_caching: bool = EngineConfig.enable_prefix_caching,
        policy: PolicyName = EngineConfig.policy,
        pause_timeout: float = EngineConfig.pause_timeout,
        step_timeout: float = EngineConfig.step_timeout,
        lora: LoRAFolders | None = None,
        logits_processors: Sequence[type | str] | None = None,
        speculate: str | os.PathLike[str] | None = EngineConfig.speculate,
        device: Device = EngineConfig.device,
        revision: str | None = EngineConfig.revision,
        chat_template: str | os.PathLike[str] | None = EngineConfig.chat_template,
        trust_control_tokens: bool = EngineConfig.trust_control_tokens,
        mmproj: str | os.PathLike[str] | None = EngineConfig.mmproj,
        allow_media_host: Sequence[str] | None = None,
        allow_media_dir: Sequence[str | os.PathLike[str]] | None = None,
    ) -> None:
        keywords = {
            name: value for name, value in locals().items() if name not in ("self", "model")
        }
        self._load(EngineConfig.from_keywords(model, keywords))

    def _load(self, config: EngineConfig) -> None:
        raise NotImplementedError


class LLM(_Configured):
    """Runs a model in this process. Each call batches its prompts, and returns outputs in order.

    A request that fails or is refused has `status == "failed"` and an `error`, and the others go
    on. If all of a call's requests are refused, it raises the first `RequestError`.
    """

    def _load(self, config: EngineConfig) -> None:
        from stretto.front.local_engine import LocalEngine

        self._engine = LocalEngine.load(config)
        self._request_ids = map(str, itertools.count())

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        lora_request: _Adapter | Sequence[_Adapter] = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt. Each other argument is one for all prompts, or one for each."""
        batch = list(prompts) if _is_batch(prompts) else [prompts]
        return self._run(batch, read_prompt, sampling_params, lora_request, priority)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        lora_request: _Adapter | Sequence[_Adapter] = None,
        priority: int | Sequence[int] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list of them."""
        is_batch = isinstance(messages, Sequence) and any(
            isinstance(item, list | tuple) for item in messages
        )
        read = partial(
            ChatPrompt,
            cache_salt=cache_salt,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
        )
        batch = messages if is_batch else [messages]
        return self._run(batch, read, sampling_params, lora_request, priority)

    def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: _Adapter = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Gives each text's embedding. If any is refused, it raises before computing one."""
        from stretto.front.retrieval import embed

        batch = list(prompts) if _is_batch(prompts) else [prompts]
        return embed(
            self._engine,
            self._request_ids,
            batch,
            dimensions,
            truncate_prompt_tokens,
            lora_request,
            prompt_name,
        )

    def score(
        self,
        query: str,
        documents: str | Iterable[str],
        *,
        instruction: str | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: _Adapter = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Says how well each document answers the query, in the documents' order."""
        from stretto.front.retrieval import score

        batch = list(documents) if _is_batch(documents) else [documents]
        return score(
            self._engine,
            self._request_ids,
            query,
            batch,
            truncate_prompt_tokens,
            lora_request,
            instruction,
        )

    def transcribe(
        self,
        audio: Any,
        *,
        language: str | None = None,
        task: Literal["transcribe", "translate"] = "transcribe",
        prompt: str | None = None,
        temperature: float = 0.0,
        seed: int | None = None,
        structured_outputs: StructuredOutputsParams | Mapping[str, Any] | type | None = None,
        lora_request: _Adapter = None,
    ) -> list[Transcription]:
        """Takes a path, a file's bytes, an open file or `(samples, rate)`, or several of those."""
        from stretto.front.speech.local import transcribe

        return transcribe(
            self._engine,
            [audio] if _is_one_recording(audio) else list(audio),
            language=language,
            task=task,
            prompt=prompt,
            temperature=temperature,
            seed=seed,
            structured_outputs=structured_outputs,
            lora_request=lora_request,
        )

    def _run(
        self,
        prompts: Sequence[object],
        read: Callable[[Any], RawPrompt | ChatPrompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        lora_request: object,
        priority: int | Sequence[int] | None,
    ) -> list[RequestOutput]:
        from stretto.front.offline import answer_all

        all_params = _one_each("sampling_params", sampling_params, len(prompts))
        adapters = _one_each("lora_request", lora_request, len(prompts))
        priorities = _one_each("priority", 0 if priority is None else priority, len(prompts))
        client_ids = list(itertools.islice(self._request_ids, len(prompts)))
        intake = self._engine.intake

        def open_request(index: int) -> "OpenRequest":
            prompt, adapter = read(prompts[index]), intake.adapters.find(adapters[index])
            key, params, rank = client_ids[index], all_params[index], priorities[index]
            return intake.open(key, prompt, params, rank, adapter)

        return answer_all(self._engine, client_ids, open_request)


class AsyncLLM(_Configured):
    """Runs a model in a worker process, and streams many requests at once on one event loop.

    Making one blocks until the model is loaded. Requests may share an id: all are answered, and
    `abort`, `pause` and `resume` reach them all. An id that is not open is ignored.
    """

    def _load(self, config: EngineConfig) -> None:
        from stretto.startup import start_engine

        self._engine = start_engine(config)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.shutdown()

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None,
        request_id: str,
        *,
        lora_request: _Adapter = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Streams the continuation of a prompt. Leaving the iterator early aborts the request."""
        return self._stream(
            read_prompt(prompt), sampling_params, request_id, lora_request, priority
        )

    def chat(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams | None,
        request_id: str,
        *,
        lora_request: _Adapter = None,
        priority: int = 0,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Streams the answer to a conversation, as `generate` does."""
        chat = ChatPrompt(
            messages,
            cache_salt=cache_salt,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
        )
        return self._stream(chat, sampling_params, request_id, lora_request, priority)

    async def abort(self, request_id: str) -> None:
        """Cancels a request. Its iterator yields one last output, with the status `cancelled`."""
        self._engine.abort(request_id)

    async def pause(self, request_id: str) -> None:
        """Gives back a request's memory until `resume`. Its answer will be the same.

        If it is still paused after `pause_timeout` seconds, it is cancelled.
        """
        self._engine.pause(request_id)

    async def resume(self, request_id: str) -> None:
        """Lets a paused request go on."""
        self._engine.resume(request_id)

    def shutdown(self) -> None:
        """Stops the worker process. Open requests fail, and later ones raise `EngineError`."""
        self._engine.shutdown()

    async def _stream(
        self,
        prompt: RawPrompt | ChatPrompt,
        params: SamplingParams | None,
        request_id: str,
        lora_request: _Adapter,
        priority: int,
    ) -> AsyncGenerator[RequestOutput, None]:
        from stretto.front.report import Reporter

        def prepare() -> "list[OpenRequest]":
            intake = self._engine.intake
            adapter = intake.adapters.find(lora_request)
            return [intake.open(request_id, prompt, params, priority, adapter)]

        with await self._engine.submit(request_id, prepare) as submission:
            reporter = Reporter(submission.requests[0])
            while True:
                await submission.changed()
                output = reporter.output()
                yield output
                if output.finished:
                    return


def _is_batch(prompts: object) -> TypeGuard[Iterable[Prompt]]:
    return isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping)


def _is_one_recording(audio: object) -> bool:
    if isinstance(audio, tuple):
        return len(audio) == 2 and isinstance(audio[1], Number)
    is_sound = isinstance(audio, bytes | bytearray | memoryview) or hasattr(audio, "__array__")
    return is_sound or hasattr(audio, "read") or not _is_batch(audio)


def _one_each(name: str, value: _T | Sequence[_T], count: int) -> Sequence[_T]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise RequestError(
            f"There are {count} prompts, but {name} has {len(value)} entries. "
            "Give one for all prompts, or one for each.",
            name,
        )
    return cast(Sequence[_T], value)

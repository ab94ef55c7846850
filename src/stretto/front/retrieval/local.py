"""Embeds and scores texts on an engine in this process."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from stretto.errors import RequestError
from stretto.front.local_engine import LocalEngine
from stretto.front.open_request import OpenRequest
from stretto.front.prompts import RawPrompt, read_prompt
from stretto.front.retrieval.inputs import Input
from stretto.front.retrieval.jobs import Embedding, Scoring
from stretto.front.retrieval.requests import Opener, vector_of
from stretto.outputs import EmbeddingOutput, PoolingRequestOutput, ScoringOutput

_T = TypeVar("_T")


def embed(
    engine: LocalEngine,
    request_ids: Iterator[str],
    prompts: Sequence[object],
    dimensions: int | None,
    truncate_prompt_tokens: int | None,
    lora_request: object,
    prompt_name: str | None = None,
) -> list[PoolingRequestOutput[EmbeddingOutput]]:
    job = Embedding(
        engine.intake,
        list(map(_read_text, prompts)),
        "prompts",
        dimensions=dimensions,
        truncate_prompt_tokens=truncate_prompt_tokens,
        prompt_name=prompt_name,
    )
    requests = _run(engine, request_ids, job.inputs, lora_request)
    embeddings = job.embeddings(list(map(vector_of, requests)))
    return list(map(_output, requests, (EmbeddingOutput(each.tolist()) for each in embeddings)))


def score(
    engine: LocalEngine,
    request_ids: Iterator[str],
    query: object,
    documents: Sequence[object],
    truncate_prompt_tokens: int | None,
    lora_request: object,
    instruction: object = None,
) -> list[PoolingRequestOutput[ScoringOutput]]:
    job = Scoring(
        engine.intake,
        _string("query", query),
        [_string("documents", document) for document in documents],
        truncate_prompt_tokens=truncate_prompt_tokens,
        instruction=None if instruction is None else _string("instruction", instruction),
    )
    requests = _run(engine, request_ids, job.inputs, lora_request)
    scores = job.scores(list(map(vector_of, requests)))
    return list(map(_output, requests, (ScoringOutput(each.value) for each in scores)))


def _read_text(prompt: object) -> RawPrompt:
    read = read_prompt(prompt)
    if read.images:
        raise RequestError("Only text can be embedded. Leave out multi_modal_data.", "prompts")
    if read.cache_salt is not None:
        _string("cache_salt", read.cache_salt)
    return read


def _string(field: str, value: object) -> str:
    if not isinstance(value, str):
        raise RequestError(f"{field} must be text, but holds {value!r:.80}.", field)
    return value


def _run(
    engine: LocalEngine, request_ids: Iterator[str], inputs: list[Input], lora_request: object
) -> list[OpenRequest]:
    opener = Opener(engine.intake.codec, engine.intake.adapters.find(lora_request))
    requests = [opener.open(next(request_ids), each) for each in inputs]
    engine.run(requests)
    return requests


def _output(request: OpenRequest, outputs: _T) -> PoolingRequestOutput[_T]:
    record = request.record
    token_ids = record.request.prompt_token_ids
    return PoolingRequestOutput(
        request_id=record.client_id,
        prompt_token_ids=token_ids,
        outputs=outputs,
        metrics=record.metrics(),
    )

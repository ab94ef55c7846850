"""/v1/embeddings."""

import base64
from functools import partial
from typing import Any, Literal

from starlette.requests import Request
from starlette.responses import Response

from stretto.errors import RequestError
from stretto.front.intake import Intake
from stretto.front.prompts import RawPrompt
from stretto.front.retrieval.jobs import Embedding, Vector
from stretto.server.reading.fields import Contents, split_contents
from stretto.server.retrieval import PoolingBody, Refusals, Work, answer, check_size, receive_body
from stretto.server.router import Router

router = Router()

_MOST_INPUTS = 2048  # OpenAI's limit
_UNSUPPORTED: Refusals = dict.fromkeys(
    ("use_activation", "normalize"), ("the model's own files say what follows pooling", (True,))
)


class EmbeddingBody(PoolingBody, frozen=True, kw_only=True):
    input: Contents
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    add_special_tokens: bool = True
    own_token_ids: bool = False
    use_activation: bool = False  # scales to unit length, even if the model does not
    normalize: bool = False  # its earlier name in vLLM


@router.post("/v1/embeddings")
async def create_embeddings(request: Request) -> Response:
    body = await receive_body(request, EmbeddingBody, _UNSUPPORTED)
    return await answer(request, body, "embed", "embd", partial(_prepare, body))


def _prepare(body: EmbeddingBody, intake: Intake) -> Work:
    dimensions = body.dimensions
    if (body.use_activation or body.normalize) and dimensions is None:
        dimensions = intake.info.pooled_width
    job = Embedding(
        intake,
        [RawPrompt(each, body.cache_salt, body.add_special_tokens) for each in _contents(body)],
        "input",
        dimensions=dimensions,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
        prompt_name=body.prompt_name,
    )
    spell = _as_base64 if body.encoding_format == "base64" else _as_floats

    def reply(vectors: list[Vector]) -> dict[str, Any]:
        data = [
            {"object": "embedding", "index": index, "embedding": spell(embedding)}
            for index, embedding in enumerate(job.embeddings(vectors))
        ]
        return {"object": "list", "data": data}

    return Work(job.inputs, reply)


def _contents(body: EmbeddingBody) -> list[str | list[int]]:
    contents = split_contents("input", body.input)
    check_size("input", contents, _MOST_INPUTS)
    if not body.own_token_ids and any(isinstance(content, list) for content in contents):
        raise RequestError(
            "input holds token ids, and another tokenizer's ids would stand for other words here. "
            "Send text: in LangChain, pass check_embedding_ctx_length=False to OpenAIEmbeddings. "
            'If the ids are this model\'s own, say so with "own_token_ids": true.',
            "input",
        )
    return contents


def _as_floats(embedding: Vector) -> Any:
    return embedding.tolist()


def _as_base64(embedding: Vector) -> Any:
    return base64.b64encode(embedding.astype("<f4").tobytes()).decode()

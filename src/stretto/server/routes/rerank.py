"""/v1/rerank and /v2/rerank, in Cohere's shape. Each takes the fields of both versions."""

from functools import partial
from typing import Annotated, Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from stretto.errors import RequestError
from stretto.front.intake import Intake
from stretto.front.retrieval.inputs import TO_THE_LIMIT
from stretto.front.retrieval.jobs import Scoring, Vector
from stretto.server.reading.unsupported import unsupported
from stretto.server.retrieval import PoolingBody, Refusals, Work, answer, check_size, receive_body
from stretto.server.router import Router

router = Router()

_MOST_DOCUMENTS = 10_000
_Count = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
_Document = str | dict[str, Any]
_UNSUPPORTED: Refusals = {
    "raw_scores": ("send use_activation: false for those", (False,)),
    "activation": ("send it as use_activation", (True,)),
}


class RerankBody(PoolingBody, frozen=True, kw_only=True):
    query: str
    documents: list[_Document]
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0  # all of them
    return_documents: bool = False
    rank_fields: tuple[str, ...] = ()
    max_tokens_per_doc: _Count | None = None
    max_chunks_per_doc: _Count = 1
    relevant_spans: dict[str, Any] | None = None
    use_activation: bool = True  # or the scores are as the model gives them
    instruction: str | None = None


@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank(request: Request) -> Response:
    body = await receive_body(request, RerankBody, _UNSUPPORTED)
    if body.relevant_spans and body.relevant_spans.get("mode") != "disabled":
        raise unsupported("relevant_spans", body.relevant_spans, "a document is scored as a whole")
    return await answer(request, body, "score", "rerank", partial(_prepare, body))


def _prepare(body: RerankBody, intake: Intake) -> Work:
    fields = body.rank_fields or ("text",)
    texts = [_text(document, index, fields) for index, document in enumerate(body.documents)]
    check_size("query", [body.query], 1)
    check_size("instruction", [body.instruction or ""], 1)
    check_size("documents", texts, _MOST_DOCUMENTS)
    length = body.truncate_prompt_tokens
    # Cohere cuts what is too long, unless it is asked to score it in chunks. That is not done here,
    # and so such a document is refused.
    if length is None and body.max_chunks_per_doc == 1:
        length = TO_THE_LIMIT
    job = Scoring(
        intake,
        body.query,
        texts,
        truncate_prompt_tokens=length,
        max_tokens_per_doc=body.max_tokens_per_doc,
        cache_salt=body.cache_salt,
        instruction=body.instruction,
    )

    def reply(vectors: list[Vector]) -> dict[str, Any]:
        ranked = sorted(enumerate(job.scores(vectors)), key=lambda entry: -entry[1].value)
        results = [
            {
                "index": index,
                "relevance_score": score.relevance if body.use_activation else score.value,
            }
            | ({"document": _as_object(body.documents[index])} if body.return_documents else {})
            for index, score in ranked[: body.top_n or None]
        ]
        tokens = sum(len(each.token_ids) for each in job.inputs)
        return {"results": results, "meta": {"tokens": {"input_tokens": tokens}}}

    return Work(job.inputs, reply)


def _text(document: _Document, index: int, fields: tuple[str, ...]) -> str:
    """An object's fields are read in order, a line each. It need not have them all."""
    if isinstance(document, str):
        return document
    values = [document[field] for field in fields if document.get(field) is not None]
    if not values or not all(isinstance(value, str) for value in values):
        raise RequestError(
            f"documents[{index}] must have text in {', '.join(fields):.200}, but is "
            f"{document!r:.80}. Name other fields in rank_fields, or send strings.",
            "documents",
        )
    return "\n".join(values)


def _as_object(document: _Document) -> dict[str, Any]:
    return {"text": document} if isinstance(document, str) else document

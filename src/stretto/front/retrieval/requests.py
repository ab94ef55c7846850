"""Makes the engine's request of an input, and takes the vector from it when it has ended."""

import time
import uuid
from dataclasses import dataclass

import numpy as np

from stretto.engine.request import AdapterSource, Request
from stretto.errors import EngineError, RequestError
from stretto.front.codec import Codec
from stretto.front.open_request import OpenRequest
from stretto.front.record import ChoiceRecord, RequestRecord
from stretto.front.retrieval.inputs import Input
from stretto.front.retrieval.jobs import Vector
from stretto.params import RequestOutputKind, SamplingParams

_NO_TOKENS = SamplingParams(
    temperature=0,
    top_k=0,
    top_p=1,
    min_p=0,
    repetition_penalty=1,
    seed=0,
    max_tokens=0,
    output_kind=RequestOutputKind.FINAL_ONLY,
)


@dataclass(frozen=True)
class Opener:
    """What the inputs of one call share."""

    codec: Codec
    adapter: AdapterSource | None
    priority: int = 0

    def open(self, client_id: str, given: Input) -> OpenRequest:
        request = Request(
            request_id=uuid.uuid4().hex,
            prompt_token_ids=given.token_ids,
            params=_NO_TOKENS,
            priority=self.priority,
            cache_salt=given.cache_salt,
            adapter=self.adapter,
            axes=given.token_types,
            pools=True,
        )
        record = RequestRecord(
            request=request,
            client_id=client_id,
            prompt=None,
            continues_prompt=False,
            arrived_at_s=time.monotonic(),
            choices=[ChoiceRecord()],
        )
        return OpenRequest(record, self.codec)


def vector_of(request: OpenRequest) -> Vector:
    record = request.record
    if record.error is not None:
        raise RequestError(record.error, "model") if record.refused else EngineError(record.error)
    vector: Vector | None = record.multimodal_output.get("pooled")
    if vector is None:
        raise RequestError("The request was cancelled before it was done.", code="cancelled")
    if not np.isfinite(vector).all():
        raise EngineError("The model gave values that are not numbers. Check its weights.")
    return vector

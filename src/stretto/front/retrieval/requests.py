"""Makes the engine's request of an input, and takes the vector from it when it has ended."""

import uuid
from dataclasses import dataclass, replace

import numpy as np

from stretto.engine.request import AdapterSource, Request
from stretto.errors import EngineError, cancelled
from stretto.front.codec import Codec
from stretto.front.internal import GREEDY, open_internal
from stretto.front.open_request import OpenRequest
from stretto.front.retrieval.inputs import Input
from stretto.front.retrieval.jobs import Vector

_NO_TOKENS = replace(GREEDY, max_tokens=0)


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
        return open_internal(request, self.codec, client_id)


def vector_of(request: OpenRequest) -> Vector:
    record = request.record
    if error := record.exception("model"):
        raise error
    vector: Vector | None = record.multimodal_output.get("pooled")
    if vector is None:
        raise cancelled()
    if not np.isfinite(vector).all():
        raise EngineError("The model gave values that are not numbers. Check its weights.")
    return vector

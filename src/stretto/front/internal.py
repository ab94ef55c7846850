"""Opens the requests that the front makes for itself, on behalf of a transcript or an embedding."""

import time

from stretto.engine.request import Request
from stretto.front.codec import Codec
from stretto.front.open_request import OpenRequest
from stretto.front.record import ChoiceRecord, RequestRecord
from stretto.params import RequestOutputKind, SamplingParams

# Resolved but for `max_tokens`, so that none of the model's own defaults applies.
GREEDY = SamplingParams(
    temperature=0,
    top_k=0,
    top_p=1,
    min_p=0,
    repetition_penalty=1,
    seed=0,
    output_kind=RequestOutputKind.FINAL_ONLY,
)


def open_internal(request: Request, codec: Codec, client_id: str | None = None) -> OpenRequest:
    """The request must be one that the engine can trust, and have one choice."""
    record = RequestRecord(
        request=request,
        client_id=client_id or request.request_id,
        prompt=None,
        continues_prompt=False,
        arrived_at_s=time.monotonic(),
        choices=[ChoiceRecord()],
    )
    return OpenRequest(record, codec)

"""Answers the prompts of one call to `LLM`, however many pictures they hold."""

import logging
from collections.abc import Callable, Sequence

from stretto.errors import RequestError
from stretto.front.local_engine import LocalEngine
from stretto.front.open_request import OpenRequest
from stretto.front.report import Reporter, refused_output
from stretto.outputs import RequestOutput

logger = logging.getLogger("stretto")

_WAVE_BYTES = 512 * 2**20  # of decoded pictures, which are about 10 MB each


def answer_all(
    engine: LocalEngine, client_ids: Sequence[str], open_request: Callable[[int], OpenRequest]
) -> list[RequestOutput]:
    """`open_request` takes an index. If it refuses them all, its first refusal is raised."""
    outputs: dict[str, RequestOutput] = {}
    refused: dict[str, RequestError] = {}
    wave: list[OpenRequest] = []
    wave_bytes = 0
    for index, key in enumerate(client_ids):
        try:
            wave.append(open_request(index))
            wave_bytes += sum(source.data.nbytes for source in wave[-1].record.request.media)
        except RequestError as error:
            refused[key] = error.with_traceback(None)  # whose frames would hold its pictures
        if wave and (wave_bytes >= _WAVE_BYTES or index == len(client_ids) - 1):
            engine.run(wave)
            outputs |= {request.record.client_id: Reporter(request).output() for request in wave}
            wave, wave_bytes = [], 0
    if refused and not outputs:
        raise next(iter(refused.values()))
    for key, refusal in refused.items():
        logger.warning("Request %s was refused: %s", key, refusal)
        outputs[key] = refused_output(key, refusal)
    return [outputs[key] for key in client_ids]

"""A model's outputs without the scheduler around it, to hold against an oracle."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stretto.backends.arrays import to_numpy
from stretto.backends.backend import Array, Batch
from stretto.backends.state import group_layers
from stretto.cache.chain import blocks_for
from stretto.config import EngineConfig
from stretto.engine.request import AdapterSource, Request
from stretto.loading.hub import resolve_model
from stretto.loading.model import load_model
from stretto.models.encoder import EncoderInput
from stretto.models.model import compile_model
from stretto.params import SamplingParams
from stretto.stages.adapters import Adapters
from stretto.stages.host import Host


def prompt_logits(
    config: EngineConfig,
    token_ids: list[int],
    encoder_token_ids: Sequence[int] = (),
    adapter: AdapterSource | None = None,
    *,
    media: Sequence[EncoderInput] = (),
    axes: Any = None,
) -> tuple[NDArray[np.float32], int]:
    """Returns `[tokens, vocabulary]`, and the bytes that the weights take.

    A model with no head gives its hidden states.
    """
    host = Host(config)
    backend = host.backend
    loaded = load_model(resolve_model(config.model, config.revision), config, backend)
    encoder = loaded.model.encoder
    stores = [
        backend.block_store(group, config.kv_cache_dtype, host.ledger.budget_bytes)
        for group in group_layers(loaded.model.state)
    ]
    passes = compile_model(loaded.model, backend, stores)
    request = Request(
        "", token_ids, SamplingParams(), encoder_token_ids=[*encoder_token_ids], media=[*media]
    )
    blocks = blocks_for(max(len(token_ids), request.cross_tokens))
    tables = [list(range(min(blocks, store.capacity))) for store in stores]
    adapters = Adapters(backend, loaded.adaptable, loaded.precision)
    weights = adapter and adapters.find(adapter).weights()

    def batch(ids: Sequence[int], **fields: Any) -> Batch:
        lengths = [request.cross_tokens]
        return Batch(list(ids), [0], [len(ids)], [tables], lengths, (), [weights], **fields)

    def encode(source: EncoderInput) -> Array:
        assert encoder is not None
        encoding, output = encoder.run(source), None
        try:
            for each in passes.encoder:
                feed = encoding.send(output)
                ids = feed.token_ids or [0] * len(feed.inputs[0])
                output = each(batch(ids, axes=feed.axes), *map(backend.array, feed.inputs))
            encoding.send(output)
        except StopIteration as end:
            return end.value

    results = [(source.start, encode(source)) for source in request.encoder_inputs()]
    spliced = [(start, rows) for start, rows in results if start is not None]
    atomic = [(start, len(rows)) for start, rows in spliced if encoder and encoder.atomic_tokens]
    hidden = passes.decoder(batch(token_ids, axes=axes, spliced=spliced, atomic=atomic))
    return to_numpy(passes.head(None, hidden) if passes.head else hidden), loaded.weight_bytes

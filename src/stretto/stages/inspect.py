"""A model's logits without the engine around it, to hold against an oracle."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stretto.backends.backend import Array, Batch
from stretto.backends.state import group_layers
from stretto.cache.chain import blocks_for
from stretto.config import EngineConfig
from stretto.engine.request import AdapterSource
from stretto.loading.hub import resolve_model
from stretto.loading.model import load_model
from stretto.models.model import compile_model
from stretto.stages.adapters import Adapters
from stretto.stages.host import Host


def prompt_logits(
    config: EngineConfig,
    token_ids: list[int],
    encoder_token_ids: Sequence[int] = (),
    adapter: AdapterSource | None = None,
) -> tuple[NDArray[np.float32], int]:
    """Returns `[tokens, vocabulary]`, and the bytes that the weights take."""
    host = Host(config)
    backend = host.backend
    loaded = load_model(resolve_model(config.model, config.revision), config, backend)
    stores = [
        backend.block_store(group, config.kv_cache_dtype, host.ledger.budget_bytes)
        for group in group_layers(loaded.model.state)
    ]
    passes = compile_model(loaded.model, backend, stores)
    blocks = blocks_for(max(len(token_ids), len(encoder_token_ids)))
    tables = [list(range(min(blocks, store.capacity))) for store in stores]
    adapters = Adapters(backend, loaded.adaptable, loaded.precision)
    weights = adapter and adapters.find(adapter).weights()

    def batch(ids: Sequence[int]) -> Batch:
        return Batch(list(ids), [0], [len(ids)], [tables], [len(encoder_token_ids)], (), [weights])

    inputs: list[Array] = []
    for piece in passes.encoder:
        inputs = [piece(batch(encoder_token_ids), *inputs)]
    logits = passes.head(None, passes.decoder(batch(token_ids)))
    return np.asarray(logits), loaded.weight_bytes

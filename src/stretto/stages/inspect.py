"""A model's logits without the engine around it, to hold against an oracle."""

import numpy as np
from numpy.typing import NDArray

from stretto.backends.backend import Batch
from stretto.backends.state import group_layers
from stretto.cache.paged import blocks_for
from stretto.config import EngineConfig
from stretto.loading.hub import resolve_model
from stretto.loading.model import load_model
from stretto.stages.host import Host


def prompt_logits(config: EngineConfig, token_ids: list[int]) -> tuple[NDArray[np.float32], int]:
    """Returns `[tokens, vocabulary]`, and the bytes that the weights take."""
    host = Host(config)
    backend = host.backend
    loaded = load_model(resolve_model(config.model, config.revision), config, backend)
    model = loaded.model
    stores = [
        backend.block_store(group, config.kv_cache_dtype, host.ledger.budget_bytes)
        for group in group_layers(model.state)
    ]
    tables = [list(range(blocks_for(len(token_ids)))) for _ in stores]
    batch = Batch(token_ids, [0], [len(token_ids)], [tables])
    hidden = backend.compile(model.decoder, stores=stores)(batch)
    logits = backend.compile(model.head, [model.width])(None, hidden)
    return np.asarray(logits), loaded.weight_bytes

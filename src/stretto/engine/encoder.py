"""Runs the pieces of an encoder that a plan asks for, each on all the inputs that need it."""

from collections.abc import Callable

from stretto.backends.arrays import join_rows
from stretto.backends.backend import Adapter, Batch, Pass
from stretto.engine.plan import Plan
from stretto.engine.sequence import Sequence


def encode(
    pieces: list[Pass], plan: Plan, adapter_of: Callable[[Sequence], Adapter | None]
) -> None:
    for position, piece in enumerate(pieces, -len(pieces)):
        members = [span.sequence for span in plan if span.start <= position < span.end]
        if not members:
            continue
        inputs = [member.request.encoder_token_ids for member in members]
        batch = Batch(
            token_ids=[token_id for token_ids in inputs for token_id in token_ids],
            starts=[0] * len(members),
            counts=list(map(len, inputs)),
            tables=[member.holding.tables for member in members],
            adapters=list(map(adapter_of, members)),
        )
        if position == -len(pieces):
            hidden = piece(batch)
        else:
            hidden = piece(batch, join_rows([member.holding.activations for member in members]))
        for member, count in zip(members, batch.counts, strict=True):
            member.holding.activations = hidden[:count] if position < -1 else None
            hidden = hidden[count:]

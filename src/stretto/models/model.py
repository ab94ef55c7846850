"""What a model is, and where it gets its weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from stretto.backends.backend import Backend, BlockStore, Pass
from stretto.backends.ops import Ops, T
from stretto.backends.state import StateSpec
from stretto.backends.weights import Activation, Experts, GatedMLP, Linear, Matrix, Norm, Vector


class Weights(Protocol):
    """Hands a model its modules by name and expected shape, in whatever format the user chose."""

    def __contains__(self, tensor: str) -> bool: ...

    def linear(
        self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False, delicate: bool = False
    ) -> Linear:
        """One projection, or several of the same input fused, each with its count of outputs.

        A `delicate` one is small, and magnifies its errors: it is never quantised.
        """

    def gated_mlp(
        self,
        gate_up: Sequence[str],
        down: str,
        width: int,
        inner: int,
        *,
        bias: bool = False,
        activation: Activation = "silu",
    ) -> GatedMLP:
        """`gate_up` names the two projections, or the one that holds both."""

    def experts(
        self, router: str, gate_ups: str, downs: str, count: int, width: int, inner: int, top_k: int
    ) -> Experts:
        """Takes the names of three tensors. The last two stack all of the experts."""

    def norm(
        self, name: str, width: int, eps: float, *, offset: float = 0, run: int | None = None
    ) -> Norm:
        """`offset` is added to the stored weight."""

    def vocabulary(
        self, embedding: str, head: str, size: int, width: int, *, tied: bool
    ) -> tuple[Matrix, Linear]:
        """The embedding table and the output head, which share memory if they are tied.

        Ask for these first. A tensor is in memory twice while it is read, and they are the largest.
        """

    def tensor(self, name: str, *shape: int) -> NDArray[np.float32]:
        """A small tensor, for the model to make a constant of."""

    def constant(self, values: NDArray[Any]) -> Vector:
        """Flat, and in float32."""


class Model(Protocol):
    """Passes that a back end compiles. The head is apart, to run only on rows that need logits."""

    vocab_size: int
    width: int
    context_length: int
    state: Sequence[StateSpec]  # what each layer keeps, by the `layer` that it gives to ops

    # An encoder cannot be cut by token, so it is cut into pieces of about equal work. The first
    # takes `(ops)`, and the others `(ops, hidden)`. The last one fills the `Cross` state.
    encoder: Sequence[Callable[..., Any]] = ()
    decoder_start_id: int | None = None

    def decoder(self, ops: Ops[T]) -> T:
        """The step's tokens to hidden states."""

    def head(self, ops: Ops[T], hidden: T) -> T:
        """Hidden states to logits."""


class Passes(NamedTuple):
    encoder: list[Pass]
    decoder: Pass
    head: Pass


def compile_model(model: Model, backend: Backend, stores: Sequence[BlockStore]) -> Passes:
    return Passes(
        [
            backend.compile(piece, [model.width] if index else [], stores)
            for index, piece in enumerate(model.encoder)
        ],
        backend.compile(model.decoder, stores=stores),
        backend.compile(model.head, [model.width]),
    )

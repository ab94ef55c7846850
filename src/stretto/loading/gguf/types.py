"""GGUF's tensor types, by the number that a file gives them."""

from dataclasses import dataclass

from stretto.backends.weights import BLOCK_TYPES


@dataclass(frozen=True)
class TensorType:
    name: str
    block_weights: int
    block_bytes: int


_FLOATS = {0: TensorType("F32", 1, 4), 1: TensorType("F16", 1, 2), 30: TensorType("BF16", 1, 2)}
_BLOCKS = {2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 10: "Q2_K", 11: "Q3_K"}
_BLOCKS |= {12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 20: "IQ4_NL", 23: "IQ4_XS", 39: "MXFP4"}
# Layouts for one kind of processor, in which files are still published.
DROPPED_TYPES = {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"}
DROPPED_TYPES |= {36: "IQ4_NL_4_4", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8"}


def find_type(number: int) -> TensorType | None:
    """Only a rare type costs the import of the `gguf` package."""
    if number in _FLOATS:
        return _FLOATS[number]
    if name := _BLOCKS.get(number):
        return TensorType(name, *BLOCK_TYPES[name])
    import gguf

    sizes = gguf.GGML_QUANT_SIZES.items()
    return next((TensorType(kind.name, *size) for kind, size in sizes if kind == number), None)

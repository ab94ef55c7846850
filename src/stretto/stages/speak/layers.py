"""Reads the convolutions of an ONNX graph."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from stretto.stages.speak.winograd import MOST_TAPS, Array

Signal = NDArray[np.float32]  # [positions, channels]


class UnknownGraphError(Exception):
    """The graph is not of the shape that is expected."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise UnknownGraphError(what)


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


class Constants(dict[str, TensorProto]):
    def __init__(self, graph: GraphProto) -> None:
        super().__init__((tensor.name, tensor) for tensor in graph.initializer)
        self.update((n.output[0], n.attribute[0].t) for n in graph.node if n.op_type == "Constant")

    def array(self, name: str) -> Array:
        is_plain = name in self and self[name].data_type == TensorProto.FLOAT
        require(is_plain, "a weight is not a float32 constant")
        return numpy_helper.to_array(self[name])


@dataclass(frozen=True)
class Layer:
    """A convolution, transposed or not, that gives `factor` positions for each that it takes."""

    weight: Array
    bias: Array | None
    factor: int
    dilation: int
    pad: int  # which is also how many outputs an input reaches, beyond its own on each side

    @classmethod
    def read(cls, node: NodeProto, constants: Constants) -> "Layer":
        weight, *bias = map(constants.array, node.input[1:])
        require(weight.ndim == 3, f"a {node.op_type} is not 1-D")
        size, given = weight.shape[2], attributes_of(node)
        factor, dilation = 1, 1
        if node.op_type == "ConvTranspose":
            (factor,) = given.get("strides", [1])
            require(1 < factor < size and size % factor == 0, "an upsampling has unequal phases")
        else:
            (dilation,) = given.get("dilations", [1])
        pad, odd = divmod((size - factor) * dilation, 2)
        plain = {"dilations": [dilation], "group": 1, "kernel_shape": [size], "strides": [factor]}
        is_plain = plain | given == plain | {"pads": [pad, pad]}
        require(is_plain and not odd and size <= MOST_TAPS * factor, f"a {node.op_type} is unusual")
        return cls(weight, bias[0] if bias else None, factor, dilation, pad)

"""Rewrites a voice's VITS graph as an encoder, and a section for each upsampling of its decoder."""

from contextlib import suppress
from itertools import pairwise

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from stretto.backends.native.device import choose_isa, open_device
from stretto.stages.speak.layers import Constants, Layer, UnknownGraphError, require
from stretto.stages.speak.quantised import FAST_ISAS, ThreadDevice
from stretto.stages.speak.section import Section, Value
from stretto.stages.speak.winograd import Writer, convolve

_OPSET = 13  # the oldest that has every op as it is written here
_FEWEST_FLOW_TAPS = 5


def cut_decoder(model: ModelProto, quantise: bool) -> list[Section]:
    """Leaves the encoder in `model`, or raises `UnknownGraphError` and leaves it as it was.

    The encoder ends at the first upsampling, which is past the last use of the speaker.
    """
    graph, constants = model.graph, Constants(model.graph)
    require(any(not o.domain and o.version >= _OPSET for o in model.opset_import), "an old opset")
    cuts = [node.input[0] for node in graph.node if node.op_type == "ConvTranspose"]
    require(cuts, "nothing is upsampled")
    isa = choose_isa()
    quantise_on = ThreadDevice(isa) if quantise and isa in FAST_ISAS else None
    device, end, sections = open_device(isa, 1), Value(0), list[Section]()
    for source, target in pairwise([*cuts, graph.output[0].name]):
        sections.append(
            Section(device, _between(graph, source, target), constants, end, quantise_on)
        )
        end = sections[-1].end
    is_plain = (end.factor, end.slope) == (1, 1) and not any(s.is_squashed for s in sections[:-1])
    require(is_plain, "a section ends in an unusual way")
    nodes = _write_encoder(graph, _between(graph, "", cuts[0]), constants)
    del graph.node[:], graph.output[:]  # ONNX Runtime drops the weights that are now unused
    graph.node.extend(nodes)
    graph.output.append(helper.make_tensor_value_info(cuts[0], TensorProto.FLOAT, None))
    return sections


def add_stretch(model: ModelProto) -> None:
    """Adds the input "stretch", which multiplies the phonemes' lengths once they are rounded up.

    Piper scales them before, and the rounding takes back much of the change. The rest of the graph
    only compares their running sum with each frame's number, so fractions do no harm.
    """
    graph = model.graph
    summed = {node.input[0] for node in graph.node if node.op_type == "CumSum"}
    for index, node in enumerate(graph.node):
        if node.op_type == "Ceil" and (lengths := node.output[0]) in summed:
            node.output[0] = "whole_lengths"
            stretched = helper.make_node("Mul", ["whole_lengths", "stretch"], [lengths])
            graph.node.insert(index + 1, stretched)
            graph.input.append(helper.make_tensor_value_info("stretch", TensorProto.FLOAT, []))
            return


def _between(graph: GraphProto, source: str, target: str) -> list[NodeProto]:
    """The nodes that compute `target`, given `source`, in order."""
    wanted, nodes = {target}, []
    for node in reversed(graph.node):
        if not wanted.isdisjoint(node.output):
            nodes.append(node)
            wanted.update(name for name in node.input if name not in ("", source))
    return nodes[::-1]


def _write_encoder(
    graph: GraphProto, nodes: list[NodeProto], constants: Constants
) -> list[NodeProto]:
    """Leaves the narrow filters, so that the phonemes' lengths are rounded just as Piper's are."""
    op = Writer("winograd/")
    for node in nodes:
        layer = None
        with suppress(UnknownGraphError):
            layer = Layer.read(node, constants) if node.op_type == "Conv" else None
        if layer is None or layer.weight.shape[2] < _FEWEST_FLOW_TAPS:
            op.nodes.append(node)
            continue
        x = op("Transpose", op("Squeeze", node.input[0], [0]), perm=[1, 0])
        x = convolve(op, x, layer.weight, layer.bias, layer.dilation, layer.pad)
        op("Unsqueeze", op("Transpose", x, perm=[1, 0]), [0])
        op.nodes[-1].output[0] = node.output[0]
    graph.initializer.extend(op.constants)
    return op.nodes

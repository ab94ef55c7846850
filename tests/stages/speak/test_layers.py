"""A rewritten convolution gives what ONNX Runtime's own gives, at any length."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from stretto.backends.native import _core
from stretto.stages.speak.layers import Constants, Layer, UnknownGraphError
from stretto.stages.speak.quantised import ThreadDevice
from stretto.stages.speak.runtime import open_session
from stretto.stages.speak.section import Section, Value
from stretto.stages.speak.winograd import Writer, convolve


def _graph(nodes, constants):
    x, y = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, None)
        for n in ("x", nodes[-1].output[0])
    )
    return helper.make_graph(nodes, "test", [x], [y], constants)


def _session(graph):
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    return open_session(model.SerializeToString())


def _layer(op_type, shape, **attributes):
    random = np.random.default_rng(0)
    outputs = shape[op_type == "ConvTranspose"]
    constants = [
        numpy_helper.from_array(random.normal(0, 0.1, size).astype(np.float32), name)
        for name, size in (("weight", shape), ("bias", outputs))
    ]
    return _graph(
        [helper.make_node(op_type, ["x", "weight", "bias"], ["y"], **attributes)], constants
    )


def _signals(channels):
    for length in (1, 2, 5, 6, 7, 71, 72, 73, 200):
        yield np.random.default_rng(length).normal(size=(length, channels)).astype(np.float32)


@pytest.mark.parametrize(("taps", "dilation"), [(1, 1), (3, 1), (7, 12), (11, 5)])
def test_winograds_agrees_with_the_runtimes_own(taps, dilation):
    pad = taps // 2 * dilation
    graph, op = _layer("Conv", (5, 9, taps), pads=[pad, pad], dilations=[dilation]), Writer("")
    layer = Layer.read(graph.node[0], Constants(graph))
    convolve(op, "x", layer.weight, layer.bias, dilation, pad)
    ours, theirs = _session(_graph(op.nodes, op.constants)), _session(graph)
    for x in _signals(9):
        expected = theirs.run(None, {"x": x.T[None]})[0][0].T
        np.testing.assert_allclose(ours.run(None, {"x": x})[0], expected, atol=1e-3)


def _decoder(channels, size, stride, *more):
    """An upsampling, then nodes as (type, inputs, output); a Conv adds taps, dilation, outputs."""
    random, nodes, pad = np.random.default_rng(0), [], (size - stride) // 2
    constants = [numpy_helper.from_array(np.array(3, np.float32), "three")]

    def filtering(op_type, source, name, shape, **attributes):
        for part, sides in (("w", shape), ("b", shape[op_type != "Conv"])):
            values = random.normal(0, 0.1, sides).astype(np.float32)
            constants.append(numpy_helper.from_array(values, name + part))
        return helper.make_node(op_type, [source, name + "w", name + "b"], [name], **attributes)

    shape = (9, channels, size)
    nodes.append(filtering("ConvTranspose", "x", "up", shape, pads=[pad] * 2, strides=[stride]))
    for op_type, inputs, name, *rest in more:
        if op_type == "Conv":
            taps, dilation, outputs = rest
            sides = {"pads": [taps // 2 * dilation] * 2, "dilations": [dilation]}
            nodes.append(filtering("Conv", inputs, name, (outputs, channels, taps), **sides))
        else:
            nodes.append(helper.make_node(op_type, inputs.split(), [name]))
    return _graph(nodes, constants)


@pytest.mark.parametrize("isa", _core.instruction_sets())
@pytest.mark.parametrize(("channels", "size", "stride"), [(5, 16, 8), (32, 8, 4), (70, 9, 3)])
def test_a_section_agrees_with_the_runtime_whole_or_in_tiles(isa, channels, size, stride):
    graph = _decoder(
        *(channels, size, stride),
        ("LeakyRelu", "up", "a"),
        ("Conv", "a", "b", 3, 1, channels),
        ("Add", "b up", "c"),
        ("Conv", "a", "d", 7, 12, channels),
        ("Add", "d up", "e"),
        ("Add", "c e", "f"),
        ("Div", "f three", "g"),
        ("LeakyRelu", "g", "h"),
        ("Conv", "h", "i", 7, 2, 1),
        ("Tanh", "i", "y"),
    )
    section = Section(_core.Device(isa, 1), list(graph.node), Constants(graph), Value(0))
    for x in _signals(9):
        whole, cut = section.run(x, 0, len(x)), len(x) // 2
        expected = _session(graph).run(None, {"x": x.T[None]})[0][0].T
        np.testing.assert_allclose(whole, expected, atol=1e-5)
        assert np.array_equal(section.run(x, cut, len(x)), whole[cut * stride :])


@pytest.mark.parametrize("isa", _core.instruction_sets())
@pytest.mark.parametrize("channels", [128, 139])
def test_a_quantised_section_is_near_the_runtime_and_the_same_in_any_tile_or_thread(isa, channels):
    graph = _decoder(
        *(channels, 4, 2),
        ("LeakyRelu", "up", "a"),
        ("Conv", "a", "b", 7, 12, channels),
        ("Add", "b up", "c"),
        ("Div", "c three", "d"),
        ("Conv", "d", "y", 1, 1, channels + 3),
    )
    nodes, device = list(graph.node), _core.Device(isa, 1)
    section = Section(device, nodes, Constants(graph), Value(0), ThreadDevice(isa))
    with ThreadPoolExecutor(1) as other:
        for x in _signals(9):
            cut = len(x) // 2
            tile, whole = other.submit(section.run, x, cut, len(x)), section.run(x, 0, len(x))
            expected = _session(graph).run(None, {"x": x.T[None]})[0][0].T
            assert 1e-3 < np.linalg.norm(whole - expected) / np.linalg.norm(expected) < 0.02
            assert np.array_equal(tile.result(), whole[cut * 2 :])


@pytest.mark.parametrize(
    "nodes",
    [
        [("Conv", "up", "a", 3, 1, 4), ("Add", "a up", "b"), ("Add", "b a", "c")],
        [("Conv", "up", "a", 3, 1, 4), ("LeakyRelu", "up", "b"), ("Add", "a b", "c")],
        [("Tanh", "up", "a"), ("Conv", "a", "b", 3, 1, 4)],
    ],
)
def test_a_section_that_its_filters_cannot_compute_is_left_alone(nodes):
    graph = _decoder(4, 4, 2, *nodes)
    with pytest.raises(UnknownGraphError):
        Section(_core.Device("portable", 1), list(graph.node), Constants(graph), Value(0))


@pytest.mark.parametrize(
    ("op_type", "shape", "attributes"),
    [
        ("Conv", (4, 4, 3), {"pads": [2, 0]}),
        ("Conv", (4, 2, 3), {"pads": [1, 1], "group": 2}),
        ("Conv", (4, 4, 3), {"pads": [1, 1], "strides": [2]}),
        ("Conv", (4, 4, 15), {"pads": [7, 7]}),
        ("ConvTranspose", (4, 4, 11), {"pads": [3, 3], "strides": [5]}),
        ("ConvTranspose", (4, 4, 4), {"pads": [1, 1], "strides": [2], "output_padding": [1]}),
    ],
)
def test_any_other_is_left_alone(op_type, shape, attributes):
    graph = _layer(op_type, shape, **attributes)
    with pytest.raises(UnknownGraphError):
        Layer.read(graph.node[0], Constants(graph))

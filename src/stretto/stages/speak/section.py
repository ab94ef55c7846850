"""One upsampling of a voice's decoder and what follows it, as a chain of the core's filters."""

import math
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np
from onnx import NodeProto

from stretto.backends.native import _core
from stretto.stages.speak.layers import Constants, Layer, Signal, attributes_of, require
from stretto.stages.speak.quantised import QuantisedFilter, ThreadDevice, is_worth_quantising

# Larger tiles fall out of the caches, and smaller ones pay more for their overlaps and weights.
_TILE_POSITIONS = 2800  # once upsampled
_TILE_PRODUCTS = 2.5e9  # about 50 ms of a core


@dataclass(frozen=True)
class Value:
    """A step's result, and what is still to be done to it. The filter that reads it does that."""

    step: int  # 0 is the section's input
    reach: int = 0  # in upsampled positions
    factor: float = 1
    slope: float = 1  # of a leaky ReLU


@dataclass
class _Step:
    layer: Layer
    source: int
    filter: _core.Filter | QuantisedFilter
    addends: list[int] = field(default_factory=list)

    def run(self, results: dict[int, Signal]) -> Signal:
        layer = self.layer
        y = self.filter.apply(results[self.source], [results[each] for each in self.addends])
        if layer.factor > 1:
            return y.reshape(len(y) * layer.factor, -1)[layer.pad : -layer.pad]
        if len(layer.weight) > 1:
            return y
        padded, step = np.pad(y, [(layer.pad, layer.pad), (0, 0)]), layer.dilation
        taps = [padded[tap * step :][: len(y), tap : tap + 1] for tap in range(y.shape[1])]
        return reduce(np.add, taps)


class Section:
    """Raises `UnknownGraphError` unless the nodes are convolutions, leaky ReLUs and their sums."""

    def __init__(
        self,
        device: _core.Device,
        nodes: list[NodeProto],
        constants: Constants,
        start: Value,
        quantise_on: ThreadDevice | None = None,
    ) -> None:
        """`start` is the last section's `end`. Without `quantise_on`, all stays in float32."""
        nodes = [node for node in nodes if node.op_type not in ("Constant", "Unsqueeze")]
        require(nodes and nodes[0].op_type == "ConvTranspose", "the decoder is not a chain")
        self.is_squashed = nodes[-1].op_type == "Tanh"
        self._device, self._quantise_on, self._steps = device, quantise_on, list[_Step]()
        values = {nodes[0].input[0]: replace(start, step=0, reach=0)}
        for node in nodes[: -1 if self.is_squashed else None]:
            self.end = values[node.output[0]] = self._read(node, values, constants)
        require(self.end.step == len(self._steps), "a section ends before its last filter")
        self.is_quantised = any(isinstance(step.filter, QuantisedFilter) for step in self._steps)
        self.factor = self._steps[0].layer.factor  # positions out for each position in
        self.reach = math.ceil(self.end.reach / self.factor)  # inputs, on each side of an output
        products = self._steps[0].layer.weight.size
        products += self.factor * sum(step.layer.weight.size for step in self._steps[1:])
        self.tile = math.ceil(min(_TILE_POSITIONS / self.factor, _TILE_PRODUCTS / products))
        self._last_readers = {
            read: index
            for index, step in enumerate(self._steps, 1)
            for read in (step.source, *step.addends)
        }

    def run(self, signal: Signal, start: int, stop: int) -> Signal:
        """What a run on the whole of `signal` would give for these of its positions."""
        first = max(start - self.reach, 0)
        results = {0: np.ascontiguousarray(signal[first : stop + self.reach])}
        for index, step in enumerate(self._steps, 1):
            y = step.run(results)
            # Memory that is let go at once is used again while it is in the cache.
            results = {n: x for n, x in results.items() if self._last_readers.get(n, 0) > index}
            results[index] = y
        y = y[(start - first) * self.factor : (stop - first) * self.factor]
        return np.tanh(y) if self.is_squashed else y

    def _read(self, node: NodeProto, values: dict[str, Value], constants: Constants) -> Value:
        kind, operands = node.op_type, node.input if node.op_type == "Add" else node.input[:1]
        require(values.keys() >= set(operands), f"a {kind} reads from outside its section")
        x = max((values[name] for name in operands), key=lambda value: value.step)
        if kind == "Add":
            return self._add(x, min((values[n] for n in operands), key=lambda v: v.step), values)
        if kind == "Div":
            divisor = constants.array(node.input[1])
            require(divisor.size == 1 and divisor.item() > 0, "a Div is not by a positive number")
            return replace(x, factor=x.factor / divisor.item())
        if kind == "LeakyRelu":
            slope = attributes_of(node).get("alpha", 0.01)
            require(0 <= slope <= 1, "a ReLU leaks too much")
            return replace(x, slope=x.slope * slope)
        require(kind == ("Conv" if self._steps else "ConvTranspose"), f"it has a {kind}")
        layer = Layer.read(node, constants)
        self._steps.append(_Step(layer, x.step, self._filter(layer, x)))
        return Value(len(self._steps), x.reach + layer.pad)

    def _add(self, newer: Value, older: Value, values: dict[str, Value]) -> Value:
        """The last filter adds it, so its own result is no longer there to be read."""
        step = self._steps[-1]
        is_plain = (newer.factor, newer.slope, older.factor, older.slope) == (1, 1, 1, 1)
        is_last = 0 < older.step < newer.step == len(self._steps)
        require(is_plain and is_last and len(step.layer.weight) > 1, "a sum is unusual")
        for name in [name for name, value in values.items() if value.step == newer.step]:
            del values[name]
        step.addends.append(older.step)
        return Value(newer.step, max(newer.reach, older.reach))

    def _filter(self, layer: Layer, x: Value) -> _core.Filter | QuantisedFilter:
        weight, dilation, pad = layer.weight * np.float32(x.factor), layer.dilation, layer.pad
        outputs = weight.shape[layer.factor > 1]
        bias = np.zeros(outputs, np.float32) if layer.bias is None else layer.bias
        if self._quantise_on and is_worth_quantising(layer):
            return QuantisedFilter(self._quantise_on, weight, bias.tolist(), dilation, x.slope)
        if layer.factor > 1:
            # Each phase of a transposed convolution is a plain one. As channels of one position,
            # the phases already lie as consecutive positions do.
            taps = np.flip(weight.reshape(len(weight), outputs, -1, layer.factor), 2)
            weight = taps.transpose(3, 1, 0, 2).reshape(layer.factor * outputs, len(weight), -1)
            bias, pad = np.tile(bias, layer.factor), weight.shape[2] - 1
        elif outputs == 1:  # it would fill one lane, so each tap is an output, and they are added
            weight, pad = weight.T, 0
            bias = bias * (np.arange(len(weight)) * dilation == layer.pad)
        flat = np.ascontiguousarray(weight).reshape(len(weight), -1)
        return _core.Filter(
            self._device, flat, bias.tolist(), weight.shape[2], dilation, pad, x.slope
        )

"""Remove the channels that no result depends on.

Training leaves many whose 8-bit value is the same for every input. A product that reads one takes
its share into the bias, and gives the same bytes. In floats, the weights that make and read such a
channel have decayed so far that no finite input lets it change the bias that it is added to.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qrt.backend_cpu.layer import Layer, Role
from qrt.backend_cpu.registry import BYTES
from qrt.cker.arithmetic.fixed_point import INT32_MAX
from qrt.cker.arithmetic.products import FloatArithmetic, IntegerArithmetic
from qrt.cker.arithmetic.rescale import Rounding
from qrt.cker.nn.convolution import conv, depthwise_conv
from qrt.cker.nn.matmul import fully_connected
from qrt.graph import OMITTED, Tensor
from qrt.planning.configure import Call, Configuration, configure_operator

_BY_CHANNEL = ("AVERAGE_POOL_2D", "MAX_POOL_2D", "PAD", "RESHAPE", "SQUEEZE", "EXPAND_DIMS")
_LARGEST_STEP = 255  # between two bytes
_NEVER_ENLARGE = (*_BY_CHANNEL, "MEAN", "RELU", "RELU6", "HARD_SWISH")  # a float's magnitude
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
# Adding 2^-25 of a float32 to it leaves it as it is. Half that allows for rounding in the bounds.
_LOST_IN_ROUNDING = 2.0**-26
_DECAYED = 2.0**-72  # Weights this small make a search worthwhile.


class _Range(NamedTuple):
    """The stored values that each channel of a tensor may have, with both ends included."""

    low: np.ndarray
    high: np.ndarray

    @property
    def is_constant(self) -> np.ndarray:
        return self.low == self.high


class _Channels:
    """Those that one product makes, which pass unmixed through some tensors to other products."""

    def __init__(self, count: int) -> None:
        self.needed = np.zeros(count, bool)  # for each, whether a result depends on it
        self.readers: list[_Product | _FloatProduct] = []

    def round_up(self, multiple: int) -> None:
        """Keep some more, so that their count is a multiple and is not zero."""
        count = max(int(self.needed.sum()), 1)
        missing = count + -count % multiple - int(self.needed.sum())
        self.needed[np.flatnonzero(~self.needed)[:missing]] = True


class _Product:
    """An integer convolution or FULLY_CONNECTED with constant weights."""

    def __init__(self, call: Call, layer: Layer) -> None:
        self.call, self.layer = call, layer
        self.source, self.result = call.operands[0], call.results[0]
        self.is_depthwise = layer.kernel is depthwise_conv
        self.arithmetic: IntegerArithmetic = layer.params.arithmetic
        weights, bias = (None if at == OMITTED else call.tensors[at] for at in call.operands[1:])
        assert weights and weights.data is not None
        self.weights, channels = weights, call.tensors[self.result].shape[-1]
        values = np.subtract(weights.data, self.arithmetic.weight_zero_point, dtype=np.int16)
        if self.is_depthwise:
            self.taps = values.reshape(-1, channels).T[..., None]
        else:
            self.taps = values.reshape(channels, -1, weights.shape[-1])
        """The weights without their zero point, as [output channel, tap, input channel]."""
        given = np.zeros(channels) if bias is None else bias.data
        self.bias = np.asarray(given, np.int64).reshape(-1)

    def steps(self, source: _Range) -> _Range:
        """What its taps may meet, from the zero point. Padding is at the zero point."""
        low, high = (end - self.arithmetic.input_zero_point for end in source)
        if self._pads():
            return _Range(np.minimum(low, 0), np.maximum(high, 0))
        return _Range(low, high)

    def _pads(self) -> bool:
        if self.layer.kernel is fully_connected:
            return False
        return any(self.layer.params.window.pads(self.call.tensors[self.source].shape[1:-1]))

    def range(self, source: _Range) -> _Range:
        """The output stage keeps the order of sums, unless they overflow."""
        low, high = self.steps(source)
        # Twice the middle and twice the radius, which keeps them integers.
        middle = 2 * self.bias + self._sums(self.taps, low + high)
        radius = self._sums(np.abs(self.taps), high - low)
        ends = np.stack([middle - radius, middle + radius]) // 2
        stage = self.arithmetic.stage
        is_ordered = np.abs(ends).max(axis=0) <= INT32_MAX >> np.maximum(stage.rescale.shift, 0)
        lowest, highest = stage(np.where(is_ordered, ends, 0)).astype(np.int64)
        return _Range(
            np.where(is_ordered, lowest, stage.low), np.where(is_ordered, highest, stage.high)
        )

    def _sums(self, taps: np.ndarray, by_input: np.ndarray) -> np.ndarray:
        if self.is_depthwise:
            return taps.sum(axis=(1, 2), dtype=np.int64) * by_input
        return np.einsum("oti,i->o", taps, by_input, dtype=np.int64)

    def needs(self, source: _Range, results: np.ndarray) -> np.ndarray:
        """The input channels that cannot go into the bias of these output channels."""
        most = np.abs(self.bias).max() + self.taps[0].size * _LARGEST_STEP**2
        wraps = self.arithmetic.stage.rescale.rounding is Rounding.DOUBLE  # as the bias would
        can_fold = self.steps(source).is_constant & (wraps or most <= INT32_MAX)
        return self.taps[results].any(axis=(0, 1)) & ~can_fold

    def pruned(self, source: _Range, inputs: np.ndarray, results: np.ndarray) -> list[Tensor]:
        """Its weights and its bias, between these channels."""
        values, quantization = self.weights.data, self.weights.quantization
        assert values is not None and quantization
        if self.is_depthwise:
            values, bias = values[..., results], self.bias
        else:
            values = values[results][..., inputs]
            bias = self.bias + self._sums(self.taps, np.where(inputs, 0, self.steps(source).low))
        if not quantization.per_tensor:
            scales, zero_points = quantization.scales[results], quantization.zero_points[results]
            quantization = replace(quantization, scales=scales, zero_points=zero_points)
        values, bias = np.ascontiguousarray(values), bias[results].astype(np.int32)
        return [
            replace(self.weights, shape=values.shape, data=values, quantization=quantization),
            Tensor("bias", bias.shape, "int32", bias.dtype, data=bias),
        ]


class _FloatProduct:
    """As `_Product`. Its ranges are symmetric, and hold for any finite inputs."""

    def __init__(self, call: Call, layer: Layer) -> None:
        self.call, self.is_depthwise = call, layer.kernel is depthwise_conv
        self.source, self.result = call.operands[0], call.results[0]
        self.arithmetic: FloatArithmetic = layer.params.arithmetic
        weights, *bias = (call.tensors[at].data for at in call.operands[1:] if at != OMITTED)
        self.weights, channels = np.asarray(weights), call.tensors[self.result].shape[-1]
        self.bias = np.asarray(bias[0]).reshape(-1) if bias else np.zeros(channels, np.float32)

    def _largest_terms(self, source: _Range) -> np.ndarray:
        """The most that each input channel adds to each sum, as [output channel, input channel]."""
        sizes = np.abs(self.weights).reshape(len(self.weights), -1, self.weights.shape[-1])
        terms = sizes.sum(axis=1, dtype=np.float64) * source.high
        return terms.T if self.is_depthwise else terms

    def range(self, source: _Range) -> _Range:
        sums = self._largest_terms(source).sum(axis=1) + np.abs(self.bias)
        limit = min(max(-self.arithmetic.low, self.arithmetic.high), _LARGEST_FLOAT)
        largest = np.fmin(sums, limit)
        return _Range(-largest, largest)

    def needs(self, source: _Range, results: np.ndarray) -> np.ndarray:
        """The others, even all together, would leave each of these biases as it is."""
        terms = self._largest_terms(source)[results]
        share = np.abs(self.bias[results, None], dtype=np.float64) / terms.shape[1]
        return ~(terms <= share * _LOST_IN_ROUNDING).all(axis=0)

    def pruned(self, source: _Range, inputs: np.ndarray, results: np.ndarray) -> list[Tensor]:
        kept = (
            self.weights[..., results] if self.is_depthwise else self.weights[results][..., inputs]
        )
        arrays = {"weights": np.ascontiguousarray(kept), "bias": self.bias[results]}
        return [Tensor(name, x.shape, "float32", x.dtype, data=x) for name, x in arrays.items()]


def _product(call: Call) -> _Product | _FloatProduct | None:
    layer = call.layer
    if not (layer and layer.kernel in (conv, depthwise_conv, fully_connected)):
        return None
    x, weights, *bias = (call.tensors[at] for at in call.operands if at != OMITTED)
    result = call.tensors[call.results[0]]
    depth = result.shape[-1] if layer.kernel is depthwise_conv else weights.shape[-1]
    is_plain = _has_channels(call, x) and _has_channels(call, result) and x.shape[-1] == depth
    if not is_plain or weights.sparsity or not all(own.has_data for own in (weights, *bias)):
        return None
    if isinstance(layer.params.arithmetic, IntegerArithmetic):
        return _Product(call, layer)
    is_float = all(own.type == "float32" for own in (x, weights, *bias))
    return _FloatProduct(call, layer) if is_float else None


def _has_channels(call: Call, tensor: Tensor) -> bool:
    is_per_tensor = tensor.quantization is not None and tensor.quantization.per_tensor
    is_known = tensor.type == "float32" or (tensor.type in BYTES and is_per_tensor)
    is_plain = not call.is_live and not tensor.is_variable
    return is_plain and is_known and len(tensor.shape) > 0 and tensor.size > 0


def _keeps_channels_apart(call: Call) -> bool:
    """Whether each channel of its result depends on that of its one operand alone."""
    if not call.layer or not call.layer.shapes or len(call.operands + call.results) != 2:
        return False
    x, result = (call.tensors[at] for at in call.operands + call.results)
    if not (_has_channels(call, x) and _has_channels(call, result)):
        return False
    if (x.type in BYTES) != (result.type in BYTES):
        return False
    if call.operator.name == "MEAN":
        return len(x.shape) - 1 not in call.layer.params.axes
    is_known = call.layer.role is Role.ELEMENTWISE or call.operator.name in _BY_CHANNEL
    return is_known and x.shape[-1] == result.shape[-1]


def _any_value(tensor: Tensor) -> _Range:
    if tensor.type not in BYTES:
        return _Range(
            *(np.full(tensor.shape[-1], end) for end in (-_LARGEST_FLOAT, _LARGEST_FLOAT))
        )
    limits = np.iinfo(tensor.dtype)
    return _Range(*(np.full(tensor.shape[-1], end, np.int64) for end in (limits.min, limits.max)))


def _range_through(call: Call, source: _Range) -> _Range:
    """Of a Call that keeps channels apart. Running it shows what becomes of the constant ones."""
    x, unknown = call.tensors[call.operands[0]], _any_value(call.tensors[call.results[0]])
    if x.type not in BYTES:
        return source if call.operator.name in _NEVER_ENLARGE else unknown
    if not (call.layer and source.is_constant.any()):
        return unknown
    (result,) = call.layer.run(np.broadcast_to(source.low.astype(x.dtype), x.shape))
    pixels = result.reshape(-1, result.shape[-1])
    ends = pixels.min(axis=0), pixels.max(axis=0)
    return _Range(*(np.where(source.is_constant, own, any) for own, any in zip(ends, unknown)))


class _Analysis:
    """Ranges go forward through the graph, and needs go backward."""

    def __init__(self, calls: Sequence[Call], returned: Collection[int]) -> None:
        self.products: dict[Call, _Product | _FloatProduct] = {}
        self.channels: dict[int, _Channels] = {}  # by tensor
        self._ranges: dict[int, _Range] = {}
        self._made: list[_Channels] = []
        for call in calls:
            self._add(call)
        self._need_all(returned)

    def range(self, call: Call) -> _Range:
        """Of its data input."""
        at = call.operands[0]
        return self._ranges.get(at) or _any_value(call.tensors[at])

    def _add(self, call: Call) -> None:
        source = self.channels.get(call.operands[0]) if call.operands else None
        if product := _product(call):
            self.products[call] = product
            self._ranges[product.result] = own = product.range(self.range(call))
            if not product.is_depthwise:
                if source:
                    source.readers.append(product)
                source = _Channels(len(own.low))
                self._made.append(source)
        elif source and _keeps_channels_apart(call):
            self._ranges[call.results[0]] = _range_through(call, self.range(call))
        else:
            self._need_all(call.operator.inputs)
            return
        if source:
            self.channels[call.results[0]] = source

    def _need_all(self, tensors: Collection[int]) -> None:
        for at in self.channels.keys() & tensors:
            self.channels[at].needed[:] = True

    def settle(self, multiple: int) -> None:
        for own in reversed(self._made):
            for reader in own.readers:
                if not own.needed.all():
                    results = self.channels[reader.result].needed
                    own.needed |= reader.needs(self.range(reader.call), results)
            own.round_up(multiple)

    def kept(self, call: Call, at: int) -> np.ndarray:
        own = self.channels.get(at)
        return own.needed if own else np.ones(call.tensors[at].shape[-1], bool)


def seems_to_have_constant_channels(configuration: Configuration, least: int) -> bool:
    """A quick guess: from scales that leave any term under one step, or from one row of floats."""
    for call in configuration.main.calls:
        arithmetic = getattr(call.layer and call.layer.params, "arithmetic", None)
        if isinstance(arithmetic, IntegerArithmetic):
            largest_term = arithmetic.stage.rescale.real * _LARGEST_STEP**2 / 2
            if np.count_nonzero(largest_term < 1) >= least:
                return True
        elif isinstance(arithmetic, FloatArithmetic):
            product = _product(call)
            if not isinstance(product, _FloatProduct) or product.is_depthwise:
                continue
            first_row = np.abs(product.weights[0]).reshape(-1, product.weights.shape[-1])
            if np.count_nonzero(first_row.max(axis=0) < _DECAYED) >= least:
                return True
    return False


def without_constant_channels(configuration: Configuration, multiple: int) -> Configuration:
    """Its main graph has fewer channels, in counts of `multiple`. Calls keep their numbers.

    `multiple` is 2 or more, since weights with one channel would have one scale for the tensor.
    """
    main = configuration.main
    analysis = _Analysis(main.calls, configuration.request.outputs)
    analysis.settle(multiple)
    counts = {at: int(x.needed.sum()) for at, x in analysis.channels.items() if not x.needed.all()}
    if not counts:
        return configuration
    tensors = list(main.tensors)
    for at, count in counts.items():
        tensors[at] = replace(tensors[at], shape=(*tensors[at].shape[:-1], count))

    def pruned() -> Iterator[Call]:
        for call in main.calls:
            layer, operator = call.layer, call.operator
            if layer and not counts.keys().isdisjoint((*call.operands[:1], *call.results)):
                if product := analysis.products.get(call):
                    kept = (analysis.kept(call, at) for at in (product.source, product.result))
                    inputs = (product.source, len(tensors), len(tensors) + 1)
                    tensors.extend(product.pruned(analysis.range(call), *kept))
                    operator = replace(operator, inputs=inputs)
                    layer = configure_operator(operator, tensors, configuration.context)
                else:
                    layer = replace(layer, shapes=[tensors[call.results[0]].shape])
            yield replace(call, operator=operator, layer=layer, tensors=tensors)

    return configuration._replace(main=replace(main, tensors=tensors, calls=[*pruned()]))

"""Give the channels of an activation similar ranges, so that one int8 scale serves them all.

A product divides each of its output channels by a factor, and the products that read the result
multiply their weights by it (Nagel et al., cross-layer equalization). The float graph computes the
same, provided that the operators in between commute with the factors.

A swish, x * gate(x), does not. So its gate gets the true x back from a 1x1 depthwise convolution.
That costs little accuracy, since a gate saturates and needs only a narrow range.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

import numpy as np

from qrt.backend_cpu.registry import Trait, has_trait
from qrt.graph import Graph, Model, Operator
from qrt.graph.builder import GraphBuilder, constant
from qrt.graph.passes.origins import EQUALIZED, standing_for
from qrt.optimize.quantizing.kernels import FLOAT, readers_of
from qrt.optimize.quantizing.products import Product, is_product
from qrt.optimize.quantizing.samples import Samples
from qrt.optimize.quantizing.saturation import UNBOUNDED, Bounds, is_swish_gate, saturation_bounds
from qrt.optimize.quantizing.substitution import Substitution

_SAMPLES = 100
_FEWEST_VALUES = 1000  # of a channel over all samples: fewer say little about its range
_STEADY_PEAK = 2  # a peak is trusted up to this many times that of the median sample
_LEAST_IMBALANCE = 4  # a channel that is this much narrower than the widest loses two bits
_NARROW_SHARE = 0.2  # of such channels, from which a tensor is equalized
_MOST_IMBALANCE = 256  # a narrower channel may only have been idle on the samples
# A factor is a channel's range to this power. A lower one leaves room for values that were not
# seen, and keeps the weights of a reader's channel, which share a scale, closer to each other.
_POWER = 2 / 3

_HARD_GATE_OFFSET, _HARD_GATE_TOP = 3, 6  # hard_swish(x) = x * relu6(x + 3) / 6


@dataclass
class _Stretch:
    """From one product to those that read its result. Operators go by their indices."""

    source: int
    tensors: list[int]  # the first is the source's output
    sinks: list[int] = field(default_factory=list)
    gate: int | None = None  # a HARD_SWISH, or the LOGISTIC of a swish


def equalized(
    model: Model, index: int, samples: Samples, spared: Set[int] = frozenset()
) -> tuple[Graph, dict[int, Bounds]]:
    """An equivalent graph, and its `saturation_bounds`. The `spared` operators stay as they are."""
    graph, samples = model.graphs[index], samples.at_most(_SAMPLES)
    bounds = saturation_bounds(graph)
    stretches = [
        stretch
        for stretch in _stretches(graph)
        if spared.isdisjoint([stretch.source, stretch.gate, *stretch.sinks])
        and math.prod(graph.tensors[stretch.tensors[0]].shape[:-1]) * len(samples) >= _FEWEST_VALUES
    ]
    peaks = _channel_peaks(model, [stretch.tensors[0] for stretch in stretches], bounds, samples)
    rewrite = _Rewrite(graph)
    for stretch in stretches:
        at = stretch.tensors[0]
        if _narrow_share(peaks[at]) >= _NARROW_SHARE:
            factors = _factors(peaks[at])
            rewrite.divide(stretch, factors)
            if at in bounds:
                bounds[at] = Bounds(*(end / factors for end in bounds[at]))
    graph = rewrite.graph()
    return graph, saturation_bounds(graph) | bounds


def _stretches(graph: Graph) -> Iterator[_Stretch]:
    readers = readers_of(graph)
    for index, operator in enumerate(graph.operators):
        is_source = _is_dense_or_convolution(graph, operator) and _has_no_upper_clamp(operator)
        if is_source and (stretch := _stretch_from(graph, readers, index)):
            yield stretch


def _stretch_from(
    graph: Graph, readers: Mapping[int, Sequence[int]], source: int
) -> _Stretch | None:
    """None if the factors would reach an output, or an operator that cannot take them."""
    (first,) = graph.operators[source].outputs
    stretch = _Stretch(source, [first])
    channels = Product(graph, graph.operators[source]).channels
    may_gate = len(graph.tensors[first].shape) == 4
    for at in stretch.tensors:  # which grows meanwhile
        tensor = graph.tensors[at]
        if at in graph.outputs or tensor.type != FLOAT or tensor.shape[-1:] != (channels,):
            return None
        for index in readers[at]:
            reader = graph.operators[index]
            is_hard_gate = reader.name == "HARD_SWISH" and len(readers[at]) == 1
            is_gate = is_hard_gate or is_swish_gate(graph, readers, reader)
            if is_gate and may_gate and at == first and stretch.gate is None:
                stretch.gate = index
                stretch.tensors += reader.outputs if is_hard_gate else ()
            elif _reads_by_channel(graph, reader, channels):
                stretch.sinks.append(index)
            elif _commutes(graph, reader, at) and reader.outputs[0] not in stretch.tensors:
                stretch.tensors += reader.outputs
            else:
                return None
    return stretch


def _is_dense_or_convolution(graph: Graph, operator: Operator) -> bool:
    return is_product(graph, operator) and Product(graph, operator).has_rows


def _has_no_upper_clamp(operator: Operator) -> bool:
    return operator.options.get("fused_activation_function", "NONE") in ("NONE", "RELU")


def _reads_by_channel(graph: Graph, operator: Operator, channels: int) -> bool:
    """A FULLY_CONNECTED may take rows of any length from its input."""
    if not _is_dense_or_convolution(graph, operator):
        return False
    return has_trait(operator, Trait.CONVOLUTION) or Product(graph, operator).depth == channels


def _commutes(graph: Graph, operator: Operator, at: int) -> bool:
    if not has_trait(operator, Trait.SCALE_EQUIVARIANT) or operator.inputs.count(at) > 1:
        return False
    if operator.name in ("MEAN", "SUM"):
        axes, rank = graph.tensors[operator.inputs[1]].data, len(graph.tensors[at].shape)
        return axes is not None and rank - 1 not in np.ravel(axes) % rank
    return _has_no_upper_clamp(operator)


def _channel_peaks(
    model: Model, tensors: Sequence[int], bounds: Mapping[int, Bounds], samples: Samples
) -> dict[int, np.ndarray]:
    """The largest magnitude that each channel is likely to take, within its bounds."""
    by_sample: dict[int, list[np.ndarray]] = {at: [] for at in tensors}
    for values in samples.tensors(model, tensors, "equalizing") if tensors else ():
        for at, x in values.items():
            rows = x.reshape(-1, x.shape[-1])
            ends = np.array([rows.min(0, initial=0), rows.max(0, initial=0)])
            by_sample[at].append(np.abs(ends.clip(*bounds.get(at, UNBOUNDED))).max(0))
    return {at: _likely_peaks(np.array(peaks, float)) for at, peaks in by_sample.items()}


def _likely_peaks(by_sample: np.ndarray) -> np.ndarray:
    """A channel that only a few samples excite may go far higher on others, as far as any does."""
    peaks, usual = by_sample.max(0), _STEADY_PEAK * np.median(by_sample, axis=0)
    if not np.isfinite(peaks).all():
        return np.ones_like(peaks)
    likely = np.divide(peaks**2, usual, out=np.full_like(peaks, np.inf), where=usual > 0)
    return likely.clip(peaks, peaks.max())


def _narrow_share(peaks: np.ndarray) -> float:
    return float(np.mean(peaks < peaks.max() / _LEAST_IMBALANCE))


def _factors(peaks: np.ndarray) -> np.ndarray:
    factors = np.maximum(peaks / peaks.max(), 1 / _MOST_IMBALANCE) ** _POWER
    # The tensor as a whole keeps its size, by which wrongly scaled inputs are recognized.
    return (factors * np.linalg.norm(peaks / factors) / np.linalg.norm(peaks)).astype(np.float32)


class _Rewrite:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._builder = graph, GraphBuilder.rewriting(graph)
        self._row_factors: dict[int, np.ndarray] = {}  # by product, for its output channels
        self._column_factors: dict[int, np.ndarray] = {}  # and for its input channels
        self._gate_factors: dict[int, np.ndarray] = {}

    def divide(self, stretch: _Stretch, factors: np.ndarray) -> None:
        self._row_factors[stretch.source] = 1 / factors
        if stretch.gate is not None:
            self._gate_factors[stretch.gate] = factors
            if self._graph.operators[stretch.gate].name == "HARD_SWISH":
                factors = factors / _HARD_GATE_TOP
        for sink in stretch.sinks:  # A MUL may lead two stretches to one.
            self._column_factors[sink] = factors * self._column_factors.get(sink, 1)
        tensors = self._builder.tensors
        for at in stretch.tensors:
            tensors[at] = replace(tensors[at], name=self._graph.tensors[at].name + EQUALIZED)

    def graph(self) -> Graph:
        for index, operator in enumerate(self._graph.operators):
            if index in self._gate_factors:
                change = Substitution(self._builder, operator)
                _restore_gate(change, self._gate_factors[index])
                self._builder.operators += change.operators
            elif index in self._row_factors or index in self._column_factors:
                self._add_product(index, operator)
            else:
                self._builder.operators.append(operator)
        return self._builder.build(*self._graph.outputs)

    def _add_product(self, index: int, operator: Operator) -> None:
        product = Product(self._graph, operator)
        rows = self._row_factors.get(index, np.ones(product.channels, np.float32))
        matrix = product.matrix() * rows.reshape(product.groups, -1, 1)
        if index in self._column_factors:
            columns = self._column_factors[index].reshape(product.groups, 1, -1)
            matrix *= np.tile(columns, product.depth // columns.shape[-1])
        weights = constant(product.weights.name, product.from_matrix(matrix))
        bias = constant(product.bias_name, product.bias * rows)
        inputs = self._builder.add_all(product.operands(product.input, weights, bias))
        self._builder.operators.append(standing_for(operator, replace(operator, inputs=inputs)))


def _restore_gate(change: Substitution, factors: np.ndarray) -> None:
    """The gate reads the true x, from a depthwise convolution that multiplies by the factors."""
    (x,), is_hard = change.operator.inputs, change.operator.name == "HARD_SWISH"
    name = f"{change.tensor(x).name.removesuffix(EQUALIZED)}/gate"
    weights = constant(f"{name}/factors", factors.reshape(1, 1, 1, -1))
    bias = constant(f"{name}/offsets", np.full_like(factors, _HARD_GATE_OFFSET if is_hard else 0))
    options = {"padding": "VALID", "stride_h": 1, "stride_w": 1, "depth_multiplier": 1}
    options["fused_activation_function"] = "RELU6" if is_hard else "NONE"
    restored = replace(change.tensor(x), name=name)
    gate = change.step("DEPTHWISE_CONV_2D", [x, weights, bias], restored, **options)
    if is_hard:
        change.last_step("MUL", [x, gate])
    else:
        change.last_step("LOGISTIC", [gate])

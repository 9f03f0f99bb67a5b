"""What the float model's tensors hold on the user's inputs, and from that each one's grid."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

import numpy as np

from qrt.backend_cpu.arithmetic.output_stage import ACTIVATION_RANGES
from qrt.backend_cpu.registry import Trait, has_trait
from qrt.graph import Model, Operator, Quantization
from qrt.optimize.quantizing import kernels, structure
from qrt.optimize.quantizing.histogram import Histogram, spanning
from qrt.optimize.quantizing.kernels import FLOAT, computed_inputs, real_inputs
from qrt.optimize.quantizing.samples import Samples
from qrt.optimize.quantizing.saturation import Bounds

# Attention masks add -10,000 or less to the scores that they hide.
_LARGEST_MASK = -5e3
_MASK_GAP = 64  # a mask stands apart: no other value is within this factor of it
# RSQRT magnifies the error of small inputs. Those this many times below the largest are 8 steps in
# int8, and 4 segments of int16's table.
_WIDEST_VARIANCE, _NEGLIGIBLE_SHARE = 32, 0.01


class Calibration:
    def __init__(
        self, model: Model, index: int, samples: Samples, bounds: Mapping[int, Bounds]
    ) -> None:
        self._graph = graph = model.graphs[index]
        self._bounds = bounds
        self._readers = kernels.readers_of(graph)
        self._histograms: dict[int, Histogram] = {}
        self.least_peaks: dict[int, float] = {}  # of any row of a softmax's output
        self._observe(model, samples)
        for position, values in samples.input_ranges.items():
            if graph.inputs[position] in self._histograms:
                self._histograms[graph.inputs[position]].bound(values)
        self.unbounded = self._unbounded()
        chains = [self._variance_chain(op) for op in graph.operators if op.name == "RSQRT"]
        self._variances = {at for chain in chains for at in chain}
        self.wide_variances = {at for chain in chains if self._is_wide(chain) for at in chain}
        tied = [op for op in graph.operators if has_trait(op, Trait.SAME_SCALE)]
        tied = [op for op in tied if not self.is_unbounded(op)]
        self._derived = {at for op in tied for at in op.outputs}
        self._groups = _connected([[*self._tied_inputs(op), *op.outputs] for op in tied])
        # Rare values matter most in a head: they are the objects that a detector finds.
        head = structure.head(graph)
        decoded = (at for index in head.operators for at in graph.operators[index].outputs)
        features = structure.front_end(graph).border  # which stand for the inputs
        self._ends = {*graph.inputs, *features, *head.border, *decoded, *graph.outputs}
        self._group_grid = cache(self._best_grid)

    def histogram(self, at: int) -> Histogram:
        data = self._graph.tensors[at].data
        return (self._histograms.get(at) or Histogram()) if data is None else Histogram.of(data)

    def grid(self, at: int, type: str) -> Quantization:
        """Tensors that must share a scale get the same one."""
        return self._group_grid(self._groups.get(at, frozenset([at])), type)

    def is_unbounded(self, operator: Operator) -> bool:
        return not self.unbounded.isdisjoint(operator.inputs + operator.outputs)

    def _observe(self, model: Model, samples: Samples) -> None:
        graph = self._graph
        operators = [op for op in graph.operators if has_trait(op, Trait.QUANTIZES)]
        touched = {at for op in operators for at in (*real_inputs(graph, op), *op.outputs)}
        observed = [
            at
            for at in sorted(touched)
            if graph.tensors[at].type == FLOAT and graph.tensors[at].data is None
        ]
        self._histograms = {at: Histogram() for at in observed}
        softmaxes = [op.outputs[0] for op in operators if op.name == "SOFTMAX"]
        for values in samples.tensors(model, observed, "calibrating") if observed else ():
            for at in observed:
                self._histograms[at].add(self._as_read(at, values))
            for at in values.keys() & softmaxes:
                peak = float(values[at].max(axis=-1, initial=0).min(initial=1))
                self.least_peaks[at] = min(peak, self.least_peaks.get(at, 1))

    def _as_read(self, at: int, values: Mapping[int, np.ndarray]) -> np.ndarray:
        """A tensor's values, without the part of their range that its readers cut off."""
        graph, x = self._graph, values[at]
        if at in self._bounds and x.min(initial=0) > _LARGEST_MASK:
            return x.clip(*self._bounds[at])
        if len(self._readers[at]) != 1 or at in graph.inputs + graph.outputs:
            return x
        reader = graph.operators[self._readers[at][0]]
        if reader.name in ACTIVATION_RANGES:
            return values[reader.outputs[0]]
        others = [values[other] for other in reader.inputs if other != at and other in values]
        is_rectified = reader.options.get("fused_activation_function") in ("RELU", "RELU6")
        if reader.name == "ADD" and is_rectified and others and others[0].shape == x.shape:
            # A value that takes the sum below zero could as well take it to zero.
            return np.maximum(x, np.minimum(-others[0], 0))
        return x

    def _variance_chain(self, rsqrt: Operator) -> list[int]:
        """The output and the input of a normalization's RSQRT, and on back to the squares."""
        graph, chain = self._graph, [rsqrt.outputs[0], rsqrt.inputs[0]]
        for operator in reversed(graph.operators):
            if chain[-1] in operator.outputs:
                inputs = computed_inputs(graph, operator)
                if len(inputs) != 1 or not structure.passes_values_on(operator):
                    break
                chain.append(inputs[0])
        return chain

    def _is_wide(self, chain: list[int]) -> bool:
        variance = self.histogram(chain[1])
        return variance.share_in(-np.inf, variance.high / _WIDEST_VARIANCE) > _NEGLIGIBLE_SHARE

    def _unbounded(self) -> set[int]:
        """The tensors that hold infinities or a mask, or would on inputs that were not seen."""
        graph = self._graph
        found: set[int] = set()
        harmless = {op.outputs[0] for op in graph.operators if self._pads_a_maximum(op)}
        for operator in graph.operators:
            passes_on = structure.passes_values_on(operator)
            inputs = self._tied_inputs(operator) if passes_on else computed_inputs(graph, operator)
            tensors = {*inputs, *kernels.real_outputs(graph, operator)} - harmless
            found.update(at for at in tensors if _is_unbounded(self.histogram(at)))
            if passes_on and not found.isdisjoint(inputs):
                found.update(operator.outputs)
        return found

    def _pads_a_maximum(self, operator: Operator) -> bool:
        """PyTorch pads with minus infinity before a max pool. The grid's lowest value does too."""
        graph = self._graph
        if operator.name != "PADV2" or operator.outputs[0] in graph.outputs:
            return False
        value = graph.tensors[operator.inputs[2]].data
        readers = {graph.operators[index].name for index in self._readers[operator.outputs[0]]}
        return value is not None and bool((value < 0).all()) and readers == {"MAX_POOL_2D"}

    def _tied_inputs(self, operator: Operator) -> list[int]:
        inputs = real_inputs(self._graph, operator)
        return inputs[:1] if self._pads_a_maximum(operator) else inputs

    def _best_grid(self, group: frozenset[int], type: str) -> Quantization:
        graph, merged = self._graph, Histogram()
        sources = sorted(group - self._derived)
        for at in sources:
            merged.merge(self.histogram(at))
        is_ranked = any(
            has_trait(graph.operators[n], Trait.RANKS) for at in group for n in self._readers[at]
        )
        is_an_end = not group.isdisjoint(self._ends)
        constants = [graph.tensors[at].data is not None for at in sources]
        if all(constants):  # which will never exceed their range
            return spanning(merged.low, merged.high, type)
        is_variance = not group.isdisjoint(self._variances)
        is_whole = is_ranked or is_an_end or is_variance or any(constants)
        return merged.grid(type, may_clip=not is_whole)


def _connected(links: list[list[int]]) -> dict[int, frozenset[int]]:
    """For each tensor in `links`, all those that a chain of links joins it to."""
    groups: dict[int, frozenset[int]] = {}
    for link in links:
        group = frozenset(link).union(*(groups.get(at, ()) for at in link))
        groups |= dict.fromkeys(group, group)
    return groups


def _is_unbounded(histogram: Histogram) -> bool:
    low, high = histogram.low, histogram.high
    if not np.isfinite([low, high]).all():
        return True
    stands_apart = high < -low / _MASK_GAP and not histogram.share_in(low / 2, low / _MASK_GAP)
    return low <= _LARGEST_MASK and stands_apart

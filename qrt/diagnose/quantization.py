"""Where a quantized model loses accuracy against the float model that it was made from."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from qrt.diagnose.layers import Layers, same_top_class
from qrt.diagnose.samples import Case
from qrt.errors import InputError, naming
from qrt.graph import Tensor, is_quantized
from qrt.graph.passes.origins import EQUALIZED
from qrt.io.sources import listed
from qrt.predict.heads import CONVERSIONS
from qrt.predict.loaded import LoadedModel
from qrt.predict.scaling import with_twin
from qrt.runtime.values import as_input, to_real

_FLOAT32_NOISE = float(np.finfo(np.float32).eps) ** 2


@dataclass(frozen=True)
class LayerLoss:
    """Signal-to-noise ratios are in decibels, and infinite where no noise shows in float32."""

    index: int | None  # of the operator in the quantized model, or None for an input
    operator: str
    tensor: str
    own_snr: float  # against the float operator on the same inputs
    total_snr: float  # against the float model
    saturation: float  # the share of the float operator's results that the tensor cannot hold


@dataclass(frozen=True)
class QuantizationReport:
    runs: int
    same_top_class: int | None  # in how many runs, if the only output is one vector
    layers: list[LayerLoss]  # in the graph's order
    unpaired: list[int]  # the operators that have no counterpart in the float model

    def ranked(self) -> list[LayerLoss]:
        """The worst first."""
        return sorted(self.layers, key=lambda layer: (layer.own_snr, -layer.saturation))


def scaled_as_twin(original: LoadedModel, quantized: LoadedModel) -> LoadedModel:
    """The float model, with the pixel scales that the quantized one was calibrated for."""
    return with_twin(original, quantized, _input_order(original, quantized))


def compare_quantized(
    original: LoadedModel, quantized: LoadedModel, cases: Iterable[Case]
) -> QuantizationReport:
    """The cases are inputs of the float model, and there is at least one."""
    order, study = _input_order(original, quantized), None
    for case in cases:
        with naming(case.name):
            inputs = [as_input(case.arrays[at], t) for at, t in zip(order, quantized.inputs)]
            study = study or _Study(Layers(original, case.arrays), Layers(quantized, inputs), order)
            study.add(list(case.arrays), inputs)
    assert study
    return study.report()


@dataclass
class Power:
    signal: float = 0.0
    noise: float = 0.0

    def add(self, exact: np.ndarray, rounded: np.ndarray) -> None:
        """An infinity in the float model, as in a mask, has no size to count."""
        finite = np.isfinite(exact)
        wide = exact[finite].astype(float)
        self.signal += float(np.square(wide).sum())
        self.noise += float(np.square(wide - rounded[finite]).sum())

    def decibels(self) -> float:
        if self.noise <= self.signal * _FLOAT32_NOISE:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf


class _Study:
    def __init__(self, original: Layers, quantized: Layers, input_order: list[int]) -> None:
        self._original, self._quantized = original, quantized
        inputs = dict(zip(quantized.graph.inputs, (original.graph.inputs[n] for n in input_order)))
        self._twins = _pair_tensors(original, quantized, inputs)
        if not any(self._name(at) not in ("input", *CONVERSIONS) for at in self._twins):
            raise InputError("the models have no layer in common: one must be made from the other")
        self._own: dict[int, Power] = defaultdict(Power)
        self._total: dict[int, Power] = defaultdict(Power)
        self._clipped: dict[int, list[int]] = defaultdict(lambda: [0, 0])
        self._agreements: list[bool | None] = []

    def add(self, float_inputs: list[np.ndarray], inputs: list[np.ndarray]) -> None:
        graph, twins = self._quantized.graph, self._twins
        exact, stored = self._original.run(float_inputs), self._quantized.run(inputs)
        real = {at: to_real(array, graph.tensors[at]) for at, array in stored.items()}
        twins = {at: twin for at, twin in twins.items() if real[at].shape == exact[twin].shape}
        feeds = {
            (self._original.makers[twins[at]], twins[source]): real[source].astype(
                exact[twins[source]].dtype
            )
            for at in twins
            if self._name(at) not in ("input", *CONVERSIONS)
            for source in self._sources(at)
            if source in twins
        }
        apart = self._original.run_apart(float_inputs, feeds)
        for at, twin in twins.items():
            tensor, name = graph.tensors[at], self._name(at)
            is_trivial = name == "DEQUANTIZE" or (name == "input" and not is_quantized(tensor))
            if exact[twin].dtype.kind != "f" or is_trivial:
                continue
            own = real[self._sources(at)[0]] if name == "QUANTIZE" else apart.get(twin, exact[twin])
            self._total[at].add(exact[twin], real[at])
            if own.shape == real[at].shape:
                self._own[at].add(own, real[at])
                self._clipped[at][0] += _saturated(own, tensor)
                self._clipped[at][1] += own.size
        outputs = self._original.graph.outputs, graph.outputs
        if len(outputs[0]) == len(outputs[1]) == 1:
            self._agreements.append(same_top_class(real[outputs[1][0]], exact[outputs[0][0]]))
        else:
            self._agreements.append(None)

    def report(self) -> QuantizationReport:
        makers, tensors = self._quantized.makers, self._quantized.graph.tensors
        layers = [
            LayerLoss(
                makers.get(at),
                self._name(at),
                tensors[at].name,
                self._own[at].decibels(),
                total.decibels(),
                self._clipped[at][0] / (self._clipped[at][1] or 1),
            )
            for at, total in self._total.items()
        ]
        unpaired = sorted({index for at, index in makers.items() if at not in self._twins})
        agreed = None if None in self._agreements else self._agreements.count(True)
        return QuantizationReport(len(self._agreements), agreed, layers, unpaired)

    def _name(self, at: int) -> str:
        index = self._quantized.makers.get(at)
        return "input" if index is None else self._quantized.graph.operators[index].name

    def _sources(self, at: int) -> tuple[int, ...]:
        return self._quantized.graph.operators[self._quantized.makers[at]].inputs


def _pair_tensors(original: Layers, quantized: Layers, inputs: Mapping[int, int]) -> dict[int, int]:
    """The float twin of each quantized tensor that has one.

    Converters rename tensors and reorder branches. So a twin comes from the same kind of
    operator, and has inputs that are twins in their turn, or failing that the same name.
    """

    def kind(layers: Layers, at: int) -> object:
        operator = layers.graph.operators[layers.makers[at]]
        return operator.name, operator.outputs.index(at), layers.graph.tensors[at].shape

    def sources(layers: Layers, at: int) -> list[int]:
        operator = layers.graph.operators[layers.makers[at]]
        return [x for x in operator.inputs if x in layers.makers or x in layers.graph.inputs]

    free = defaultdict(list)
    for at in original.makers:
        free[kind(original, at)].append(at)
    twins = dict(inputs)
    for at, index in quantized.makers.items():
        wanted = [twins.get(source) for source in sources(quantized, at)]
        name, candidates = quantized.graph.tensors[at].name, free[kind(quantized, at)]
        if name.endswith(EQUALIZED):
            continue
        likeness = [
            (
                set(sources(original, one)) == set(wanted),
                bool(name) and original.graph.tensors[one].name == name,
            )
            for one in candidates
        ]
        if any(map(any, likeness)):
            twins[at] = candidates.pop(likeness.index(max(likeness)))
        elif quantized.graph.operators[index].name in CONVERSIONS:
            source = quantized.graph.operators[index].inputs[0]
            twins |= {at: twins[source]} if source in twins else {}
    return twins


def _input_order(original: LoadedModel, quantized: LoadedModel) -> list[int]:
    """Where each input of the quantized model is among the float model's."""
    names, wanted = ([tensor.name for tensor in model.inputs] for model in (original, quantized))
    by_name = sorted(set(names)) == sorted(wanted)
    order = [*map(names.index, wanted)] if by_name else list(range(len(names)))
    if [original.inputs[at].shape for at in order] != [t.shape for t in quantized.inputs]:
        raise InputError(
            f"the models take unlike inputs: {listed(original.inputs)} "
            f"and {listed(quantized.inputs)}"
        )
    computed = (at for op in original.graph.operators for at in op.outputs if op.name != "DENSIFY")
    if any(is_quantized(original.graph.tensors[at]) for at in computed):
        raise InputError("the first model is quantized: name the float model first")
    return order


def _saturated(exact: np.ndarray, tensor: Tensor) -> int:
    """Beyond an end by more than a step: a softmax's 1.0 is just one past 255/256."""
    if not (tensor.quantization and is_quantized(tensor)):
        return 0
    ends, step = np.iinfo(tensor.dtype), tensor.quantization.scales.max()
    low, high = (
        to_real(np.full(exact.shape, x, tensor.dtype), tensor) for x in (ends.min, ends.max)
    )
    return int(np.count_nonzero((exact < low - step) | (exact > high + step)))

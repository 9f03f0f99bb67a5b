"""Find a front end or a head whose values are too unlike in size for one integer scale.

Boxes in pixels lie beside scores there, pressure beside humidity, or loud sound beside quiet. So
the float model is run with only that end's tensors rounded, to see what that alone does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Set
from dataclasses import replace

import numpy as np

from qrt.backend_cpu.registry import Trait, has_trait
from qrt.graph import Model, Quantization
from qrt.graph.builder import GraphBuilder, activation, with_graph
from qrt.optimize.quantizing import kernels, structure
from qrt.optimize.quantizing.deviation import FEW_CHANNELS, Deviation, decibels
from qrt.optimize.quantizing.judging import Judge
from qrt.optimize.quantizing.kernels import FLOAT
from qrt.optimize.quantizing.quality import HARMLESS
from qrt.optimize.quantizing.quantizer import Quantizer
from qrt.optimize.quantizing.structure import Section

Harm = Callable[[Set[int]], str | None]
"""Takes the tensors to round, and says what that does, unless it is harmless."""

_COARSEST_SCORE_STEP = 1 / 64
_USUAL_SNR = 35  # rounding like values to 8 bits leaves more than this


class FloatEnds:
    """`findings` has a sentence for each end that must stay float."""

    def __init__(self, quantizer: Quantizer, judge: Judge) -> None:
        self._quantizer, self._judge, self._graph = quantizer, judge, quantizer.graph
        self._type = quantizer.recipe.precision.activations
        self._precisions = quantizer.placement({}).precisions
        self._reasons: dict[int, str] = {}  # by operator
        self.findings: list[str] = []
        front, head = structure.front_end(self._graph), structure.head(self._graph)
        self._examine("front end", front, lambda tensors: self._harm_to_layers(front, tensors))
        # A layer that gives a few measurements costs nothing in float, and then clips none.
        is_small = all(self._graph.tensors[at].size <= FEW_CHANNELS for at in head.border)
        self._examine("head", head, self._harm_to_outputs, with_neighbours=is_small)

    def reasons_for(self, quantizer: Quantizer) -> dict[int, str]:
        """The operators to leave float. Another recipe's graph may number them differently."""
        if quantizer is self._quantizer:
            return self._reasons
        by_layer = {self._quantizer.layer_numbers[n]: why for n, why in self._reasons.items()}
        layers = enumerate(quantizer.layer_numbers)
        return {n: by_layer[layer] for n, layer in layers if layer in by_layer}

    def _examine(
        self, name: str, end: Section, harm: Harm, *, with_neighbours: bool = False
    ) -> None:
        """The neighbouring layers stay float too if the tensors that they share are to blame."""
        border = end.border & self._integer_tensors(end.neighbours)
        tensors = border | self._integer_tensors(end.operators)
        if not tensors or not (fault := harm(tensors)):
            return
        operators = end.operators
        if with_neighbours or border == tensors or (border and harm(border)):
            operators = operators | end.neighbours
        self._reasons |= dict.fromkeys(operators, f"it is part of the {name}")
        self.findings.append(f"the {name} stays float: in {self._type}, {fault}")

    def _integer_tensors(self, operators: Iterable[int]) -> set[int]:
        """Those that the operators would round, but for weights, which have scales by channel."""
        graph = self._graph
        tensors: set[int] = set()
        for index in operators:
            operator = graph.operators[index]
            if self._precisions[index].activations != FLOAT:
                has_weights = kernels.rounds_weights(operator)
                inputs = kernels.computed_inputs if has_weights else kernels.real_inputs
                tensors.update(inputs(graph, operator), kernels.real_outputs(graph, operator))
        # An infinite constant can only be a maximum's padding, for which a grid's end serves.
        values = {at: graph.tensors[at].data for at in tensors}
        return {at for at, data in values.items() if data is None or np.isfinite(data).all()}

    def _harm_to_layers(self, front: Section, tensors: Set[int]) -> str | None:
        """Judged after the first layers, whose weights tell how much each feature matters."""
        graph, samples = self._graph, self._judge.samples
        readers = [graph.operators[index] for index in sorted(front.neighbours)]
        results = [at for operator in readers for at in kernels.real_outputs(graph, operator)]
        if not results:
            return None
        deviations = {at: Deviation() for at in results}
        exact = samples.tensors(self._quantizer.model, results, "checking the front end")
        rounded = samples.quietly().tensors(self._with_rounded(tensors), results, "")
        for expected, found in zip(exact, rounded):
            for at, deviation in deviations.items():
                deviation.add(expected[at], found[at])
        noises = [x.centred_noise or 0 for x in deviations.values() if _is_unusual(x)]
        if (snr := decibels(max(noises, default=0))) >= HARMLESS.channel_snr:
            return None
        return f"it leaves the first layer a signal to noise of {snr:.1f} dB"

    def _harm_to_outputs(self, tensors: Set[int]) -> str | None:
        if self._judge.predicts_quantities:
            return "its quantities would be clipped to the range of the samples"
        if step := self._coarse_score_step(tensors):
            return f"its scores share a scale with larger values, and move in steps of {step:.2g}"
        executor = self._judge.samples.executor(self._with_rounded(tensors))
        return self._judge(executor).fault(HARMLESS)

    def _coarse_score_step(self, tensors: Set[int]) -> float | None:
        """This shows even if the samples have nothing for a detector to find."""
        scores: set[int] = set()
        for operator in self._graph.operators:
            reads_scores = not scores.isdisjoint(operator.inputs)
            moves_scores = reads_scores and has_trait(operator, Trait.SAME_SCALE)
            if moves_scores or operator.name in ("LOGISTIC", "SOFTMAX"):
                scores.update(operator.outputs)
        steps = [self._grid(at).scale for at in scores & tensors]
        return max((step for step in steps if step > _COARSEST_SCORE_STEP), default=None)

    def _grid(self, at: int) -> Quantization:
        assert self._quantizer.calibration
        return self._quantizer.calibration.grid(at, self._type)

    def _with_rounded(self, tensors: Set[int]) -> Model:
        """The float model, in which whatever reads one of the tensors gets it rounded."""
        graph, builder = self._graph, GraphBuilder.rewriting(self._graph)
        rounded: dict[int, int] = {}

        def read(at: int) -> int:
            if at in tensors and at not in rounded:
                real = replace(graph.tensors[at], name="", data=None)
                stored = activation("", real.shape, self._type, self._grid(at))
                stored = replace(stored, shape_signature=real.shape_signature)
                integers = builder.operator("QUANTIZE", [at], [stored])
                rounded[at] = builder.operator("DEQUANTIZE", [integers], [real])
            return rounded.get(at, at)

        for operator in graph.operators:
            inputs = tuple(map(read, operator.inputs))
            builder.operators.append(replace(operator, inputs=inputs))
        outputs = tuple(map(read, graph.outputs))
        return with_graph(self._quantizer.model, self._quantizer.index, builder.build(*outputs))


def _is_unusual(deviation: Deviation) -> bool:
    """Samples that are much alike vary little beside any noise, which is no fault of the model."""
    return decibels(deviation.noise or 0) < _USUAL_SNR

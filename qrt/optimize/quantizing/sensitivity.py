"""How much noise each rounded tensor alone causes at the outputs.

One float graph has a switch for every tensor, which is an extra input. So it is compiled once,
however many there are.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qrt.format.schema import default_options
from qrt.graph import Tensor
from qrt.graph.builder import GraphBuilder, activation, constant, with_graph
from qrt.optimize.quantizing.judging import Judge
from qrt.optimize.quantizing.placement import follows_its_input
from qrt.optimize.quantizing.products import Product
from qrt.optimize.quantizing.quantizer import Candidate, Quantizer
from qrt.optimize.quantizing.weights import Rounded
from qrt.runtime.values import to_real

_SAMPLES = 4  # enough to rank sources whose noise spans orders of magnitude


class NoiseSource(NamedTuple):
    is_weights: bool
    at: int  # the index of the operator that has the weights, or else of the activation


def output_noise(
    quantizer: Quantizer, candidate: Candidate, judge: Judge
) -> dict[NoiseSource, float]:
    """As a share of the signal's power. For outputs that are classes, the share that changes."""
    graph, samples = _SwitchedGraph(quantizer, candidate), quantizer.samples
    few = samples.at_most(_SAMPLES).quietly()
    judge, executor = judge.on(few), few.executor(graph.model)
    noise = {}
    with samples.progress(graph.sources, len(graph.sources), "ranking layers") as sources:
        for source in sources:
            quality = judge(
                executor, *(np.array(one == source, np.float32) for one in graph.sources)
            )
            noise[source] = 1 - (quality.agreement or 0) if quality.noise is None else quality.noise
    return noise


class _SwitchedGraph:
    def __init__(self, quantizer: Quantizer, candidate: Candidate) -> None:
        graph = quantizer.graph
        self.sources: list[NoiseSource] = []
        self._builder = GraphBuilder.rewriting(graph)
        self._activations = candidate.activations
        self._switched: dict[int, int] = {}
        for at in graph.inputs:
            self._switch_activation(at)
        for index, operator in enumerate(graph.operators):
            inputs = tuple(map(self._current, operator.inputs))
            self._builder.operators.append(replace(operator, inputs=inputs))
            if index in candidate.weights:
                self._switch_weights(index, Product(graph, operator), candidate.weights[index])
            for at in () if follows_its_input(operator) else operator.outputs:
                self._switch_activation(at)
        switched = self._builder.build(*map(self._current, graph.outputs))
        self.model = with_graph(quantizer.model, quantizer.index, switched)

    def _current(self, at: int) -> int:
        return self._switched.get(at, at)

    def _switch_weights(self, index: int, product: Product, rounded: Rounded) -> None:
        operator, x = product.operator, self._current(product.input)
        real = to_real(np.asarray(rounded.weights.data), rounded.weights)
        weights, bias = constant("", real), constant("", rounded.bias)
        inputs = self._builder.add_all(product.operands(x, weights, bias))
        (at,) = operator.outputs
        noisy = self._builder.add(self._like(at))
        self._builder.operators.append(replace(operator, inputs=inputs, outputs=(noisy,)))
        self._switch(NoiseSource(True, index), at, noisy)

    def _switch_activation(self, at: int) -> None:
        if at in self._activations:
            builder = self._builder
            stored = builder.operator("QUANTIZE", [self._current(at)], [self._activations[at]])
            noisy = builder.operator("DEQUANTIZE", [stored], [self._like(at)])
            self._switch(NoiseSource(False, at), at, noisy)

    def _switch(self, source: NoiseSource, at: int, noisy: int) -> None:
        """From here on, tensor `at` is exact + switch * (noisy - exact)."""

        def binary(name: str, *inputs: int) -> int:
            output = self._like(at)
            return self._builder.operator(name, inputs, [output], **default_options(name))

        self.sources.append(source)
        exact, switch = self._current(at), self._builder.input(activation("", ()))
        self._switched[at] = binary(
            "ADD", exact, binary("MUL", binary("SUB", noisy, exact), switch)
        )

    def _like(self, at: int) -> Tensor:
        return replace(self._builder.tensors[at], name="")

"""Which of a graph's constants train."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from qrt.backend_cpu.registry import MULTIPLYING, Trait, has_trait
from qrt.errors import InputError
from qrt.graph import OMITTED, Graph, Operator, Tensor, is_quantized
from qrt.graph.builder import GraphBuilder, constant, needed_operators
from qrt.optimize.quantizing.structure import filter_banks
from qrt.runtime.values import to_real

_MASKED = 1e4  # A constant that reaches this is an attention mask.


@dataclass(frozen=True, eq=False)
class Parameters:
    """A graph whose trainable constants are float32 tensors of their own, after all the others.

    Its other tensors, and its operators, have the places that they have in the original.
    """

    graph: Graph
    indices: tuple[int, ...]
    layers: tuple[int, ...]  # the positions of all the layers, frozen or not
    were_integers: bool  # whether the original stores any of them quantized

    def varying_operators(self) -> list[Operator]:
        """Those between the parameters and the first output."""
        varying, operators = set(self.indices), []
        for operator in needed_operators(
            self.graph.operators, self.graph.outputs[:1], effects=False
        ):
            if varying.intersection(operator.inputs) and not has_trait(operator, Trait.SHAPE_ONLY):
                varying.update(operator.outputs)
                operators.append(operator)
        return operators


def find_parameters(graph: Graph, last_layers: int | None, trains_front_end: bool) -> Parameters:
    """Those from one of the last layers on, or with None all that the first output depends on."""
    needed = set(needed_operators(graph.operators, graph.outputs[:1], effects=False))
    makers = {at: operator for operator in graph.operators for at in operator.outputs}
    weights = {
        place: own
        for place, operator in enumerate(graph.operators)
        if operator in needed and not has_trait(operator, Trait.DECODES)
        if (own := _weights_of(operator, graph, makers))
    }
    frozen = set() if trains_front_end else _sound_front_end(graph, weights)
    weights = {at: own for at, own in weights.items() if graph.operators[at] not in frozen}
    layers = [at for at in weights if has_trait(graph.operators[at], MULTIPLYING | Trait.LOOKUP)]
    first = layers[-last_layers] if last_layers and last_layers <= len(layers) else 0
    builder = GraphBuilder.rewriting(graph)
    indices: dict[object, int] = {}
    were_integers = False
    for place, operator in enumerate(graph.operators):
        inputs = list(operator.inputs)
        for position, stored in weights.get(place, {}).items() if place >= first else ():
            assert stored.data is not None
            were_integers |= is_quantized(stored)
            # Converters merge equal constants, such as unrelated biases that are still zero.
            is_uniform = stored.data.min() == stored.data.max()
            key = (place, position) if is_uniform else inputs[position]
            if key not in indices:
                values = _real_values(stored, graph.tensors[operator.outputs[0]])
                indices[key] = builder.add(constant(graph.tensors[inputs[position]].name, values))
            inputs[position] = indices[key]
        builder.operators.append(replace(operator, inputs=tuple(inputs)))
    if not indices:
        raise InputError("the model has no weights to train: give it labels for a new head")
    rewired = builder.build(*graph.outputs)
    return Parameters(rewired, tuple(indices.values()), tuple(layers), were_integers)


def _sound_front_end(graph: Graph, weights: Mapping[int, Mapping[int, Tensor]]) -> set[Operator]:
    """The operators up to a spectrogram and its filter bank, whose constants nobody learned.

    A Fourier transform has no gradient, and a bank's LOG or root is NaN once a weight is negative.
    """
    banded = {at for at, own in weights.items() if any(map(_has_bands, own.values()))}
    ends = [graph.operators[at] for at in filter_banks(graph, Trait.COMPRESSES, banded)]
    ends += [op for op in graph.operators if has_trait(op, Trait.FOURIER)]
    return set(needed_operators(graph.operators, [op.outputs[0] for op in ends], effects=False))


def _has_bands(weights: Tensor) -> bool:
    """Each filter has positive weights on a few frequencies, and zeros on the others.

    That tells a bank from a learned layer before the root of a normalization.
    """
    assert weights.data is not None
    is_sparse = 0 < np.count_nonzero(weights.data) < weights.size / 2
    return bool(weights.data.ndim > 1 and is_sparse and weights.data.min() == 0)


def _real_values(weights: Tensor, result: Tensor) -> np.ndarray:
    """Old converters labelled their signed dynamic-range weights uint8."""
    assert weights.data is not None
    if weights.type == "uint8" and weights.quantization and result.type == "float32":
        is_signed = not weights.quantization.zero_points.any()
        return to_real(weights.data.view(np.int8) if is_signed else weights.data, weights)
    return to_real(weights.data, weights).astype(np.float32)


def _weights_of(
    operator: Operator, graph: Graph, makers: Mapping[int, Operator]
) -> dict[int, Tensor]:
    """By their positions among its inputs, the constants that the file stores them in."""
    found = {}
    for position, at in enumerate(operator.inputs):
        while at in makers and has_trait(makers[at], Trait.DECODES):
            at = makers[at].inputs[0]
        if at != OMITTED and _is_weights(graph.tensors[at], operator):
            found[position] = graph.tensors[at]
    return found


def _is_weights(tensor: Tensor, reader: Operator) -> bool:
    """Not a mask, nor a lone number such as an epsilon."""
    if tensor.data is None or tensor.is_variable or not tensor.size:
        return False
    is_float = tensor.dtype.kind == "f"
    if has_trait(reader, MULTIPLYING):
        return is_float or is_quantized(tensor)
    if tensor.size == 1 and reader.name != "PRELU":
        return False
    return bool(np.abs(tensor.data).max() < _MASKED) if is_float else is_quantized(tensor)

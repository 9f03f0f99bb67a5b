"""The precision in which each operator of a graph computes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from qrt.backend_cpu.arithmetic.output_stage import ACTIVATION_RANGES
from qrt.backend_cpu.registry import Trait, has_trait
from qrt.graph import Graph, Operator
from qrt.optimize.quantizing import kernels, recurrent
from qrt.optimize.quantizing.calibration import Calibration
from qrt.optimize.quantizing.kernels import (
    ALL_FLOAT,
    BITS,
    FLOAT,
    Precision,
    computed_inputs,
    real_inputs,
)
from qrt.optimize.quantizing.products import Product, is_product
from qrt.optimize.quantizing.recipe import Recipe
from qrt.optimize.quantizing.runtimes import Runtime

# Layers with few weights suffer most from 4 bits and save least, so at int4 the smallest keep 8,
# up to this share of all weights.
_SHARE_KEPT_AT_INT8 = 0.06
_FEWEST_DYNAMIC_WEIGHTS = 1024  # below this, quantizing the inputs of each run does not pay
# The reference int8 softmax aborts once a row's exponentials sum to 512 times the largest.
_LEAST_SOFTMAX_PEAK = 1 / 256


@dataclass(frozen=True)
class Placement:
    precisions: list[Precision]  # by operator
    reasons: dict[int, str]  # why an operator that computes real values stays float
    # The type in which each real tensor is made. For an input, the one in which it is needed.
    types: dict[int, str]


def follows_its_input(operator: Operator) -> bool:
    """It adds no error of its own, so it takes its precision from the operators around it."""
    return has_trait(operator, Trait.SAME_SCALE | Trait.INDEXING)


def place(
    graph: Graph,
    recipe: Recipe,
    calibration: Calibration | None = None,
    overrides: Mapping[int, Precision] | None = None,
) -> Placement:
    """`overrides` asks for other precisions, by operator. Dynamic range needs no calibration."""
    wanted, overrides = recipe.precision, overrides or {}
    small = _smallest_products(graph) if wanted.weights == "int4" else set()
    precisions, reasons = [], {}
    for index, operator in enumerate(graph.operators):
        asked = overrides.get(index, wanted._replace(weights="int8") if index in small else wanted)
        if asked == ALL_FLOAT or not real_inputs(graph, operator):
            precisions.append(ALL_FLOAT)
        elif asked.activations == FLOAT:
            precisions.append(_dynamic_precision(graph, operator, asked, recipe.runtime))
        else:
            assert calibration
            reason = _obstacle(graph, operator, asked.activations, calibration)
            reason = reason or recipe.runtime.obstacle(graph, operator, asked.activations)
            if reason:
                reasons[index] = reason
            precisions.append(ALL_FLOAT if reason else _nearest_precision(operator, asked))
    types = _settle_followers(graph, precisions, recipe)
    return Placement(precisions, reasons, types)


def _smallest_products(graph: Graph) -> set[int]:
    """Every depthwise layer, and then others by size."""
    products = {
        n: Product(graph, op) for n, op in enumerate(graph.operators) if is_product(graph, op)
    }
    budget = _SHARE_KEPT_AT_INT8 * sum(product.weights.size for product in products.values())
    smallest = set()
    for index in sorted(
        products, key=lambda n: (not products[n].is_depthwise, products[n].weights.size)
    ):
        budget -= products[index].weights.size
        if budget >= 0 or products[index].is_depthwise:
            smallest.add(index)
    return smallest


def _obstacle(graph: Graph, operator: Operator, type: str, calibration: Calibration) -> str | None:
    activation = operator.options.get("fused_activation_function", "NONE")
    if not kernels.has_kernel(operator, type):
        return f"it has no {type} kernel"
    if kernels.weights_of(operator) and not is_product(graph, operator):
        return "its weights are computed, or not finite"
    if has_trait(operator, Trait.RECURRENT):
        if not recurrent.has_integer_kernel(graph, operator):
            return f"only a plain LSTM has an {type} kernel"
    elif activation != "NONE" and (
        activation not in ACTIVATION_RANGES or operator.name == "CONCATENATION"
    ):
        return f"it has no {type} kernel with a fused {activation}"
    if calibration.is_unbounded(operator):
        return "its values include an infinity or a mask"
    if not calibration.wide_variances.isdisjoint(operator.outputs):
        return "it is part of a normalization whose variances differ too widely"
    if type == "int8" and calibration.least_peaks.get(operator.outputs[0], 1) < _LEAST_SOFTMAX_PEAK:
        return "its probabilities are too small for int8"
    return None


def _nearest_precision(operator: Operator, asked: Precision) -> Precision:
    weights = kernels.weights_of(operator)
    has_int4 = weights and asked.activations in weights.int4_with
    return asked if has_int4 else asked._replace(weights="int8")


def _dynamic_precision(
    graph: Graph, operator: Operator, asked: Precision, runtime: Runtime
) -> Precision:
    if operator.is_custom or not has_trait(operator, Trait.DYNAMIC_RANGE):
        return ALL_FLOAT
    values = (graph.tensors[at].data for at in real_inputs(graph, operator))
    constants = [data for data in values if data is not None]
    if sum(data.size for data in constants) < _FEWEST_DYNAMIC_WEIGHTS:
        return ALL_FLOAT
    if kernels.weights_of(operator):
        # LiteRT runs a grouped or depthwise layer outside XNNPACK, with one scale for all the
        # channels of its input. That is slower than float, and costs a MobileNet 12 dB.
        fits = is_product(graph, operator) and Product(graph, operator).groups == 1
    elif has_trait(operator, Trait.LOOKUP):
        fits = constants[0].ndim > 1
    else:
        fits = recurrent.has_hybrid_kernel(graph, operator)
    is_finite = all(np.isfinite(data).all() for data in constants)
    if not (fits and is_finite):
        return ALL_FLOAT
    is_table = operator.name == "EMBEDDING_LOOKUP" and constants[0].ndim == 2
    return asked if is_table and runtime.has_int4_tables else _nearest_precision(operator, asked)


def _widest(types: Iterable[str], default: str) -> str:
    return max(types, key=BITS.__getitem__, default=default)


def _settle_followers(graph: Graph, precisions: list[Precision], recipe: Recipe) -> dict[int, str]:
    """A follower gets as many bits as its inputs have, but no more than its readers need."""
    operators = graph.operators
    followers = {
        index
        for index, operator in enumerate(operators)
        if follows_its_input(operator) and precisions[index].activations != FLOAT
    }
    # The types in which a tensor is read, and those that an operator asks of its inputs.
    read_as: dict[int, list[str]] = {at: [] for at in range(len(graph.tensors))}
    asks: dict[int, list[str]] = {}  # empty if only the graph's outputs read it
    for index, operator in reversed(list(enumerate(operators))):
        if index not in followers:
            asks[index] = [precisions[index].activations]
        elif has_trait(operator, Trait.SAME_SCALE):
            asks[index] = list({type for at in operator.outputs for type in read_as[at]})
        else:  # ranking takes all the precision that there is, and a shape takes none
            asks[index] = [] if has_trait(operator, Trait.SHAPE_ONLY) else [FLOAT]
        for at in computed_inputs(graph, operator):
            read_as[at] += asks[index]

    wanted = recipe.precision
    real = [at for at in graph.inputs if graph.tensors[at].type == FLOAT]
    types = {at: _widest(read_as[at], wanted.activations) for at in real}
    for index, operator in enumerate(operators):
        if index in followers:
            sources = (types[at] for at in computed_inputs(graph, operator))
            given = _widest(sources, wanted.activations)
            type = min(given, _widest(asks[index], given), key=BITS.__getitem__)
            has_kernel = kernels.has_kernel(operator, type)
            has_kernel = has_kernel and not recipe.runtime.obstacle(graph, operator, type)
            precisions[index] = Precision("int8", type) if has_kernel else ALL_FLOAT
        types |= dict.fromkeys(kernels.real_outputs(graph, operator), precisions[index].activations)
    return types

"""Rewrite a float graph into the equivalent form that has the most integer kernels."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from qrt.backend_cpu.registry import Trait, has_trait
from qrt.diagnose.shapes import configured, with_true_shapes
from qrt.errors import Error
from qrt.graph import OMITTED, Graph, Model, Operator
from qrt.graph.builder import GraphBuilder, constant, with_graph, without_unused_tensors
from qrt.graph.passes.inlining import inline_composites
from qrt.optimize.quantizing.kernels import FLOAT
from qrt.optimize.quantizing.runtimes import DESKTOP, Runtime
from qrt.optimize.quantizing.runtimes.tflite_runtime import can_broadcast, without_adj_x
from qrt.optimize.quantizing.substitution import Substitution, substituted
from qrt.runtime.executor import Executor


def prepared(
    model: Model,
    index: int,
    runtime: Runtime = DESKTOP,
    samples: Iterable[Sequence[np.ndarray]] = (),
) -> Graph:
    """A runtime that cannot resize its inputs gets them in the shapes of the samples."""
    graph = model.graphs[index]
    if runtime.runs_composites:
        graph = _folded(graph)
        if not any(_is_composite_with_weights(graph, operator) for operator in graph.operators):
            return substituted(graph, without_adj_x, _with_integer_kernels)
    graph = _folded(inline_composites(model, graph))
    if not graph.operators:
        return graph
    graph = _with_shapes(with_graph(model, index, graph), index)
    graph = runtime.lowered(with_graph(model, index, graph), index, samples)
    return substituted(graph, without_adj_x, _with_integer_kernels)


def _is_composite_with_weights(graph: Graph, operator: Operator) -> bool:
    """Only its decomposition shows how they can be quantized."""
    operands = (graph.tensors[at] for at in operator.inputs if at != OMITTED)
    has_weights = any(
        x.has_data and x.type == FLOAT and x.size > max(x.shape, default=1) for x in operands
    )
    return operator.name == "STABLEHLO_COMPOSITE" and has_weights


def _with_shapes(model: Model, index: int) -> Graph:
    """The file's stay if its inputs' free sizes are stand-ins, too small to run or give results."""
    stored = model.graphs[index]
    try:
        true = with_true_shapes(configured(model, index))
    except Error:
        return stored
    is_emptied = any(old.size and not new.size for old, new in zip(stored.tensors, true.tensors))
    return stored if is_emptied else true


def _folded(graph: Graph) -> Graph:
    builder = GraphBuilder.rewriting(graph)
    for operator in graph.operators:
        if _is_foldable(builder, operator) and set(operator.outputs).isdisjoint(graph.outputs):
            _fold(builder, operator)
        else:
            builder.operators.append(operator)
    return builder.build(*graph.outputs)


def _is_foldable(builder: GraphBuilder, operator: Operator) -> bool:
    """Float16 and sparse weights are constants behind a DEQUANTIZE or a DENSIFY."""
    moves = has_trait(operator, Trait.SAME_SCALE | Trait.DECODES)
    enlarges = operator.name in ("BROADCAST_TO", "TILE")
    if not (moves or operator.name in ("CAST", "MUL")) or enlarges or operator.is_custom:
        return False
    values = [builder.tensors[at].data for at in operator.inputs]
    sets_state = any(builder.tensors[at].is_variable for at in operator.outputs)
    # A float16 LSTM gets its first state like this. Zeros need no operator.
    return all(data is not None and not (sets_state and data.any()) for data in values)


def _fold(builder: GraphBuilder, operator: Operator) -> None:
    alone = Graph("", tuple(builder.tensors), (operator,), (), operator.outputs)
    values = Executor(Model((without_unused_tensors(alone),)), jit=False).run()
    for at, data in zip(operator.outputs, values):
        if not builder.tensors[at].is_variable:
            builder.tensors[at] = constant(builder.tensors[at].name, data)


def _with_integer_kernels(change: Substitution) -> None:
    operator = change.operator
    if operator.inputs[-1] == OMITTED or change.input(-1).type != FLOAT:
        return
    x, last = operator.inputs[0], change.input(-1)
    match operator.name:
        case "SQUARE":
            change.last_step("MUL", [x, x])
        case "NEG" if can_broadcast(change.output):
            change.last_step("MUL", [x, change.number("minus_one", -1)])
        case "DIV" if last.data is not None and last.data.all() and can_broadcast(change.output):
            reciprocal = constant(f"{last.name}/reciprocal", np.asarray(1 / last.data, np.float32))
            change.last_step("MUL", [x, reciprocal], **operator.options)
        case "BATCH_MATMUL" if last.data is not None and last.data.ndim == 2:
            # FULLY_CONNECTED has a scale for each channel.
            matrix = last.data if operator.options["adj_y"] else last.data.T.copy()
            weights = constant(last.name, matrix)
            change.last_step("FULLY_CONNECTED", [x, weights, None], keep_num_dims=True)

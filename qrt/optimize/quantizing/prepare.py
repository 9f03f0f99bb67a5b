"""Rewrite a float graph into the equivalent form that has the most integer kernels."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qrt.format.schema import default_options
from qrt.graph import OMITTED, Graph, Model, Operator
from qrt.graph.builder import GraphBuilder, activation, constant
from qrt.graph.passes.inlining import inline_composites
from qrt.graph.passes.origins import standing_for
from qrt.optimize.quantizing.kernels import FLOAT, SAME_SCALE
from qrt.optimize.quantizing.runtimes import DESKTOP, Runtime
from qrt.runtime.executor import Executor

# A broadcast or a tiling would make a constant larger.
_FOLDED = (SAME_SCALE - {"BROADCAST_TO", "TILE"}) | {"CAST", "DENSIFY", "DEQUANTIZE", "MUL"}


def prepared(model: Model, index: int, runtime: Runtime = DESKTOP) -> Graph:
    graph = inline_composites(model, model.graphs[index])
    builder = GraphBuilder.rewriting(graph)
    for operator in graph.operators:
        if _is_foldable(builder, operator) and set(operator.outputs).isdisjoint(graph.outputs):
            _fold(builder, operator)
        else:
            builder.operators.append(_substitute(builder, operator) or operator)
    return builder.build(*graph.outputs)


def _is_foldable(builder: GraphBuilder, operator: Operator) -> bool:
    """Float16 and sparse weights are constants behind a DEQUANTIZE or a DENSIFY."""
    if operator.name not in _FOLDED or operator.is_custom:
        return False
    values = [builder.tensors[at].data for at in operator.inputs]
    sets_state = any(builder.tensors[at].is_variable for at in operator.outputs)
    # A float16 LSTM gets its first state like this. Zeros need no operator.
    return all(data is not None and not (sets_state and data.any()) for data in values)


def _fold(builder: GraphBuilder, operator: Operator) -> None:
    alone = GraphBuilder()
    inputs, outputs = (
        alone.add_all(builder.tensors[at] for at in side)
        for side in (operator.inputs, operator.outputs)
    )
    alone.operators.append(replace(operator, inputs=inputs, outputs=outputs))
    values = Executor(Model((alone.build(*outputs),)), jit=False).run()
    for at, data in zip(operator.outputs, values):
        if not builder.tensors[at].is_variable:
            builder.tensors[at] = constant(builder.tensors[at].name, data)


def _substitute(builder: GraphBuilder, operator: Operator) -> Operator | None:
    def instead(name: str, *inputs: int, **options: object) -> Operator:
        new = Operator(name, inputs, operator.outputs, default_options(name) | options)
        return standing_for(operator, new)

    if operator.is_custom or not operator.inputs or operator.inputs[-1] == OMITTED:
        return None
    x, last = operator.inputs[0], builder.tensors[operator.inputs[-1]]
    if last.type != FLOAT:
        return None
    match operator.name:
        case "SQUARE":
            return instead("MUL", x, x)
        case "NEG":
            return instead("MUL", x, builder.add(constant("minus_one", np.array(-1, np.float32))))
        case "DIV" if last.data is not None and last.data.all():
            reciprocal = constant(f"{last.name}/reciprocal", np.asarray(1 / last.data, np.float32))
            return instead("MUL", x, builder.add(reciprocal), **operator.options)
        case "BATCH_MATMUL" if operator.options["adj_x"] and len(builder.tensors[x].shape) > 1:
            # tflite-runtime 2.14 gets the integer form wrong.
            inputs = _transposed(builder, operator), operator.inputs[1]
            plain = instead("BATCH_MATMUL", *inputs, adj_y=operator.options["adj_y"])
            return _substitute(builder, plain) or plain
        case "BATCH_MATMUL" if last.data is not None and last.data.ndim == 2:
            # FULLY_CONNECTED has a scale for each channel.
            matrix = last.data if operator.options["adj_y"] else last.data.T.copy()
            weights = builder.add(constant(last.name, matrix))
            return instead("FULLY_CONNECTED", x, weights, OMITTED, keep_num_dims=True)
    return None


def _transposed(builder: GraphBuilder, reader: Operator) -> int:
    """Its first input, with the last two axes swapped."""
    tensor = builder.tensors[reader.inputs[0]]
    *batch, rows, columns = range(len(tensor.shape))
    order = [*batch, columns, rows]
    shape = tuple(tensor.shape[axis] for axis in order)
    signature = tensor.shape_signature and tuple(tensor.shape_signature[axis] for axis in order)
    result = replace(activation(f"{tensor.name}/transposed", shape), shape_signature=signature)
    axes = constant(f"{tensor.name}/axes", np.array(order, np.int32))
    ends = builder.add_all([reader.inputs[0], axes]), builder.add_all([result])
    builder.operators.append(standing_for(reader, Operator("TRANSPOSE", *ends)))
    return ends[1][0]

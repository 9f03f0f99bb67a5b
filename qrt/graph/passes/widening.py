"""Compute in float32 what a graph computes in float16, for which there is no native code."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qrt.graph import Graph, Tensor
from qrt.graph.builder import GraphBuilder, activation, constant
from qrt.graph.passes.origins import redirected, standing_for

_DECODERS = "CAST", "DEQUANTIZE"


def widened(tensor: Tensor) -> Tensor:
    """Constants stay as the file has them."""
    if tensor.type != "float16" or tensor.has_data:
        return tensor
    return replace(tensor, type="float32", dtype=np.dtype(np.float32))


def widen_float16(graph: Graph) -> Graph:
    """Its inputs and outputs are widened too."""
    builder = GraphBuilder.rewriting(graph)
    builder.tensors[:] = map(widened, graph.tensors)
    halves = {at for at, tensor in enumerate(builder.tensors) if tensor.type == "float16"}
    replacements: dict[int, int] = {}
    for operator in graph.operators:
        if operator.name not in _DECODERS:
            for at in sorted(halves.intersection(operator.inputs) - replacements.keys()):
                replacements[at] = _decoded(builder, at)
        operator = redirected(operator, replacements)
        inputs = operator.inputs
        types = [builder.tensors[at].type for at in (*inputs, *operator.outputs)]
        if operator.name in _DECODERS and len(inputs) == 1 and types == ["float32", "float32"]:
            # It changes nothing. Its result remains for whoever returns it.
            replacements[operator.outputs[0]] = inputs[0]
            operator = standing_for(operator, operator, name="CAST")
        builder.operators.append(operator)
    return builder.build(*graph.outputs)


def _decoded(builder: GraphBuilder, at: int) -> int:
    """Later passes look for constant scalars, and for weights behind a DEQUANTIZE."""
    tensor = builder.tensors[at]
    if tensor.size == 1 and tensor.data is not None:
        return builder.add(constant(tensor.name, tensor.data.astype(np.float32)))
    return builder.operator("DEQUANTIZE", [at], [activation(tensor.name, tensor.shape)])

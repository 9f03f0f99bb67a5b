"""Turn an output that comes back as an input, such as a KV cache, into a variable."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qrt.graph import Graph, Operator, Tensor
from qrt.graph.passes.origins import standing_for
from qrt.graph.variables import Feedback


def feed_back(graph: Graph, pairs: Sequence[Feedback]) -> Graph:
    """Each input is read from its variable first, and each output is assigned to it last."""
    tensors, reads, assignments = list(graph.tensors), [], []
    makers = {at: operator for operator in graph.operators for at in operator.outputs}
    for variable, source, result in pairs:
        handle, name = len(tensors), np.array(variable, object)
        tensors.append(Tensor(variable, (), "resource", name.dtype, data=name))
        tensors[source] = replace(tensors[source], shape_signature=None)
        reads.append(Operator("READ_VARIABLE", (handle,), (source,)))
        assignment = Operator("ASSIGN_VARIABLE", (handle, result), ())
        assignments.append(standing_for(makers.get(result, assignment), assignment))
    fed = {pair.input for pair in pairs}
    return replace(
        graph,
        tensors=tuple(tensors),
        operators=(*reads, *graph.operators, *assignments),
        inputs=tuple(at for at in graph.inputs if at not in fed),
    )

"""The resource variables that a model declares, and which of them can stay in one place."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qrt.graph import OMITTED, Graph, Shape, Tensor


class Feedback(NamedTuple):
    """A variable that stands for an input of a graph, and is assigned one of its outputs."""

    variable: str
    input: int
    output: int


def variable_name(options: Mapping[str, Any]) -> str:
    """Of a VAR_HANDLE. It is also the variable's key in saved state."""
    return "variable/" + "/".join(filter(None, (options["container"], options["shared_name"])))


def fixed_shape(tensor: Tensor) -> Shape | None:
    """Older files cannot tell a scalar from a tensor of unknown rank."""
    has_rank = tensor.shape or tensor.annotations.get("has_rank", True)
    return tensor.shape if has_rank and -1 not in (tensor.shape_signature or ()) else None


def uses(graphs: Iterable[Graph], operator_name: str) -> Iterator[tuple[str, Tensor | None]]:
    """For each operator of that name on a handle of its own graph: the variable, and its value."""
    for graph in graphs:
        names = {}
        for op in graph.operators:
            if op.name == "VAR_HANDLE" and not op.is_custom:
                names[op.outputs] = variable_name(op.options)
            handle = op.outputs if op.name == "VAR_HANDLE" else op.inputs[:1]
            if op.name == operator_name and handle in names:
                values = [
                    graph.tensors[at] for at in (*op.inputs[1:], *op.outputs) if at != OMITTED
                ]
                yield names[handle], values[0] if values else None


def fixed_layouts(graphs: Sequence[Graph]) -> dict[str, tuple[Shape, np.dtype]]:
    """The variables whose shape a read fixes, and whose reads and assignments all agree on it."""
    layouts: dict[str, set[tuple[Shape, np.dtype]]] = {}
    for name, read in uses(graphs, "READ_VARIABLE"):
        if read and not read.dtype.hasobject and fixed_shape(read) is not None:
            layouts.setdefault(name, set()).add((read.shape, read.dtype))
    for name, value in uses(graphs, "ASSIGN_VARIABLE"):
        if value and name in layouts and (value.shape or fixed_shape(value) is not None):
            layouts[name].add((value.shape, value.dtype))
    return {name: found.pop() for name, found in layouts.items() if len(found) == 1}

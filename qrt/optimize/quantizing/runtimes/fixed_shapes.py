"""Graphs in which every tensor has one shape, which the file states, as TFLite Micro needs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from qrt.diagnose.shapes import configured, configured_with_callees, with_true_shapes
from qrt.errors import InputError
from qrt.graph import Graph, Model, Operator
from qrt.graph.builder import activation, constant, needed_operators
from qrt.graph.calls import called_graphs
from qrt.graph.passes.inlining import inline_composites
from qrt.optimize.quantizing.substitution import Substitution, substituted
from qrt.planning.configure import ConfiguredGraph


def main_graph(model: Model, samples: Iterable[Sequence[np.ndarray]]) -> ConfiguredGraph:
    """At the input shapes of the samples or, without any, of the file."""
    shapes = list(dict.fromkeys(tuple(x.shape for x in arrays) for arrays in samples))
    if len(shapes) > 1:
        first, second = (", ".join(str(list(shape)) for shape in one) for one in shapes[:2])
        raise InputError(
            f"TFLite Micro runs a model at one size, but the inputs have {first} and {second}: "
            "cut them all to the size that the device will use"
        )
    return configured(_with_lists_updated_in_place(model), 0, *shapes)


def callees(model: Model) -> list[ConfiguredGraph]:
    """The graphs that the first one calls, to any depth."""
    return list(configured_with_callees(_with_lists_updated_in_place(model), 0))[1:]


def fixed(found: ConfiguredGraph) -> Graph:
    """What depends only on shapes and constants becomes a constant, and none is sparse."""
    graph = with_true_shapes(found)
    tensors = [
        tensor if at in found.dynamic else replace(tensor, shape_signature=None, sparsity=None)
        for at, tensor in enumerate(graph.tensors)
    ]
    left_to_run, operators = {call.operator for call in found.calls}, []
    for operator in graph.operators:
        is_needed = not operator.outputs or any(
            at in graph.outputs or tensors[at].type == "resource" for at in operator.outputs
        )
        if is_needed or operator in left_to_run:
            operators.append(operator)
        else:
            for at in operator.outputs:
                tensors[at] = constant(tensors[at].name, np.array(found.tensors[at].data))
    return _pruned(replace(graph, tensors=tuple(tensors), operators=tuple(operators)))


def _pruned(graph: Graph) -> Graph:
    """A loop or a branch stays, since it may assign a variable."""
    called = (at for op in graph.operators if list(called_graphs(op)) for at in op.outputs)
    return replace(graph, operators=needed_operators(graph.operators, (*graph.outputs, *called)))


def _with_lists_updated_in_place(model: Model) -> Model:
    def updated(graph: Graph) -> Graph:
        graph = inline_composites(model, graph)
        writers = {at: operator for operator in graph.operators for at in operator.outputs}
        return _pruned(substituted(graph, partial(_list_update, writers)))

    return replace(model, graphs=tuple(map(updated, model.graphs)))


def _list_update(writers: dict[int, Operator], change: Substitution) -> None:
    """A converted loop sets item i of a list by joining list[:i], the item and list[i + 1:].

    Those two slices change their sizes in every step, and a DYNAMIC_UPDATE_SLICE needs neither.
    """
    operator = change.operator
    if operator.name != "CONCATENATION" or len(operator.inputs) != 3 or operator.options["axis"]:
        return
    before, item, after = operator.inputs

    def written_by(name: str, at: int | None) -> tuple[int, ...]:
        """The inputs of the operator that writes the tensor, if that is its name."""
        return writers[at].inputs if at in writers and writers[at].name == name else ()

    def is_all(value: int, *tensors: int) -> bool:
        values = (change.tensor(at).data for at in tensors)
        return all(data is not None and (data == value).all() for data in values)

    def first_entry(vector: int, others: int) -> int | None:
        """The scalar that a vector starts with, if all its other entries are `others`."""
        first, *rest = written_by("CONCATENATION", vector) or [vector]
        reshaped = written_by("RESHAPE", first) or written_by("EXPAND_DIMS", first)
        return reshaped[0] if reshaped and is_all(others, *rest) else None

    head, tail = written_by("SLICE", before), written_by("SLICE", after)
    if not head or not tail or head[0] != tail[0] or change.tensor(item).shape[:1] != (1,):
        return
    (items, head_begin, head_size), (_, tail_begin, tail_size) = head, tail
    position = first_entry(head_size, others=-1)
    summands = written_by("ADD", first_entry(tail_begin, others=0))
    is_next = summands[:1] == (position,) and is_all(1, summands[1])
    if is_next and is_all(0, head_begin) and is_all(-1, tail_size):
        rank = len(change.tensor(item).shape)
        first_axis = change.integers("first_axis", np.arange(rank) == 0)
        start = activation(f"{change.output.name}/start", (rank,), np.int32)
        at = change.step("MUL", [head_size, first_axis], start)
        change.last_step("DYNAMIC_UPDATE_SLICE", [items, item, at])

"""How graphs call one another, and what a run of one can do with all that it calls."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator

from qrt.graph import OMITTED, Graph, Model, Operator
from qrt.graph.signal_state import SIGNAL_OPERATORS_WITH_STATE

RANDOM_OPERATORS = ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL")


def called_graphs(operator: Operator) -> Iterator[int]:
    if not operator.is_custom:
        for name, value in operator.options.items():
            if name.endswith(("subgraph", "subgraph_index")):
                yield value
            elif name in ("branch_subgraph_indices", "called_computations"):
                yield from value


def reachable_graphs(
    model: Model, operators: Iterable[Operator], *, initializers: bool = True
) -> list[int]:
    """Those that the operators call, to any depth, each once."""
    found: dict[int, None] = {}
    pending = deque(operators)
    while pending:
        operator = pending.popleft()
        if initializers or operator.name != "CALL_ONCE":
            for index in called_graphs(operator):
                if index not in found:
                    found[index] = None
                    pending += model.graphs[index].operators
    return list(found)


def reachable_operators(
    model: Model, entry: int, *, initializers: bool = True
) -> Iterator[tuple[Graph, Operator]]:
    called = reachable_graphs(model, model.graphs[entry].operators, initializers=initializers)
    for graph in (model.graphs[index] for index in (entry, *called)):
        for operator in graph.operators:
            yield graph, operator


def has_state(model: Model, entry: int = 0) -> bool:
    """Whether one run can change the next. What CALL_ONCE sets up counts as constant."""
    return any(
        operator.name in ("ASSIGN_VARIABLE", *SIGNAL_OPERATORS_WITH_STATE)
        or any(at != OMITTED and graph.tensors[at].is_variable for at in operator.inputs)
        for graph, operator in reachable_operators(model, entry, initializers=False)
    )


def draws_random_numbers(model: Model, entry: int) -> bool:
    return any(op.name in RANDOM_OPERATORS for _, op in reachable_operators(model, entry))


def initializing_graphs(graph: Graph) -> list[int]:
    """Those that its CALL_ONCE operators name."""
    return [at for op in graph.operators if op.name == "CALL_ONCE" for at in called_graphs(op)]


def reachable_initializers(model: Model, entry: int) -> list[int]:
    """The graphs that make the initial state for a run of that one."""
    operators = (x for _, x in reachable_operators(model, entry) if x.name == "CALL_ONCE")
    return [at for operator in operators for at in called_graphs(operator)]


def readable_tensors(graph: Graph) -> set[int]:
    """The tensors that hold values. Files also list unused ones, and mere carriers of scales."""
    stored = (at for at, t in enumerate(graph.tensors) if t.has_data or t.is_variable)
    return {*stored, *graph.inputs, *(at for op in graph.operators for at in op.outputs)}

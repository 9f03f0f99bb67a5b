"""How graphs call one another, and what a run of one can do with all that it calls."""

from __future__ import annotations

from collections.abc import Iterator

from qrt.graph import OMITTED, Graph, Model, Operator

RANDOM_OPERATORS = ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL")


def called_graphs(operator: Operator) -> Iterator[int]:
    if not operator.is_custom:
        for name, value in operator.options.items():
            if name.endswith(("subgraph", "subgraph_index")):
                yield value
            elif name in ("branch_subgraph_indices", "called_computations"):
                yield from value


def reachable_operators(
    model: Model, entry: int, *, initializers: bool = True
) -> Iterator[tuple[Graph, Operator]]:
    pending, seen = [entry], {entry}
    while pending:
        graph = model.graphs[pending.pop()]
        for operator in graph.operators:
            yield graph, operator
            if initializers or operator.name != "CALL_ONCE":
                callees = set(called_graphs(operator)) - seen
                seen |= callees
                pending += sorted(callees)


def has_state(model: Model, entry: int = 0) -> bool:
    """Whether one run can change the next. What CALL_ONCE sets up counts as constant."""
    return any(
        operator.name == "ASSIGN_VARIABLE"
        or any(at != OMITTED and graph.tensors[at].is_variable for at in operator.inputs)
        for graph, operator in reachable_operators(model, entry, initializers=False)
    )


def draws_random_numbers(model: Model, entry: int) -> bool:
    return any(op.name in RANDOM_OPERATORS for _, op in reachable_operators(model, entry))


def initializing_graphs(graph: Graph) -> list[int]:
    """Those that its CALL_ONCE operators name."""
    return [at for op in graph.operators if op.name == "CALL_ONCE" for at in called_graphs(op)]


def readable_tensors(graph: Graph) -> set[int]:
    """The tensors that hold values. Files also list unused ones, and mere carriers of scales."""
    stored = (at for at, t in enumerate(graph.tensors) if t.has_data or t.is_variable)
    return {*stored, *graph.inputs, *(at for op in graph.operators for at in op.outputs)}

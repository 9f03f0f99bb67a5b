"""What a graph needs in order to run, with all the graphs that it calls."""

from __future__ import annotations

from collections.abc import Iterator

from qrt.backend_cpu.custom import user_operators
from qrt.backend_cpu.registry import registration
from qrt.backend_cpu.tensor.random import RANDOM_OPERATORS
from qrt.errors import UnsupportedError
from qrt.format.schema import CIRCLE
from qrt.format.wiring import called_graphs
from qrt.graph import OMITTED, Graph, Model, Operator

# An accelerator's compiler replaces the graph with one custom operator that holds its own code.
COMPILED_FOR = {
    "edgetpu-custom-op": "an Edge TPU",
    "ethos-u": "an Arm Ethos-U by Vela",
    "NeutronGraph": "an NXP Neutron NPU",
    "DISPATCH_OP": "an NPU by LiteRT",
}


def unsupported_operators(model: Model, entry: int = 0) -> list[str]:
    """Each operator that qrt has no kernel for, with its input types: "ABS(bool)"."""
    found: dict[str, None] = {}
    for graph, operator in _operators(model, entry):
        types = [None if at == OMITTED else graph.tensors[at].type for at in operator.inputs]
        known = registration(operator.name)
        if known and not _poses_as_builtin(operator):
            typed = dict(enumerate(types)).get(known.typed_input)
            # An input that is missing is a fault of the model, which configuring reports.
            if typed is None or known.accepts(typed):
                continue
        found[f"{operator.name}({', '.join(filter(None, types))})"] = None
    return list(found)


def require_supported(model: Model, entry: int) -> None:
    found = unsupported_operators(model, entry)
    if not found:
        return
    for _, operator in _operators(model, entry):
        if operator.name in COMPILED_FOR and not registration(operator.name):
            raise UnsupportedError(
                f"this file was compiled for {COMPILED_FOR[operator.name]}: only that hardware "
                f"can run its {operator.name} operator. qrt runs on the CPU, so use the "
                "uncompiled .tflite file that it was made from"
            )
    raise UnsupportedError(
        f"unsupported operators: {', '.join(found)}. "
        "You can write one in Python: qrt.register_operator(name, function)"
    )


def has_state(model: Model, entry: int = 0) -> bool:
    """Whether one run can change the next. What CALL_ONCE sets up counts as constant."""
    return any(
        operator.name == "ASSIGN_VARIABLE"
        or any(at != OMITTED and graph.tensors[at].is_variable for at in operator.inputs)
        for graph, operator in _operators(model, entry, initializers=False)
    )


def initializing_graphs(model: Model) -> list[int]:
    operators = (operator for graph in model.graphs for operator in graph.operators)
    return [index for op in operators if op.name == "CALL_ONCE" for index in called_graphs(op)]


def draws_random_numbers(model: Model, entry: int) -> bool:
    names = {operator.name for _, operator in _operators(model, entry)}
    return not names.isdisjoint(RANDOM_OPERATORS)


def readable_tensors(graph: Graph) -> set[int]:
    """The tensors that hold values. Files also list unused ones, and mere carriers of scales."""
    stored = (at for at, t in enumerate(graph.tensors) if t.data is not None or t.is_variable)
    return {*stored, *graph.inputs, *(at for op in graph.operators for at in op.outputs)}


def _poses_as_builtin(operator: Operator) -> bool:
    """A custom operator may have any name, but lacks the checked options of its namesake."""
    is_foreign = operator.is_custom and operator.name not in user_operators
    return is_foreign and operator.name in CIRCLE.operators.values()


def _operators(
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

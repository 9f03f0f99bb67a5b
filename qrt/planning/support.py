"""Whether qrt has a kernel for every operator of a graph, and of all the graphs that it calls."""

from __future__ import annotations

from qrt.backend_cpu.registry import registration
from qrt.backend_cpu.user_operators import user_operators
from qrt.errors import UnsupportedError
from qrt.format.schema import CIRCLE
from qrt.graph import OMITTED, Model, Operator
from qrt.graph.calls import reachable_operators

# An accelerator's compiler replaces the graph with one custom operator that holds its own code.
COMPILED_FOR = {
    "edgetpu-custom-op": "an Edge TPU",
    "ethos-u": "an Arm Ethos-U by Vela",
    "NeutronGraph": "an NXP Neutron NPU",
    "DISPATCH_OP": "an NPU by LiteRT",
}


def unsupported_operators(model: Model, entry: int = 0, *, widened: bool = False) -> list[str]:
    """Each operator that qrt has no kernel for, with its input types: "ABS(bool)".

    `widened` says that float16 will be computed in float32.
    """
    found: dict[str, None] = {}
    for graph, operator in reachable_operators(model, entry):
        types = [None if at == OMITTED else graph.tensors[at].type for at in operator.inputs]
        known = registration(operator.name)
        if known and not _poses_as_builtin(operator):
            typed = dict(enumerate(types)).get(known.data_input)
            # An input that is missing is a fault of the model, which configuring reports.
            if typed is None or known.accepts(typed):
                continue
            if widened and typed == "float16" and known.accepts("float32"):
                continue
        found[f"{operator.name}({', '.join(filter(None, types))})"] = None
    return list(found)


def require_supported(model: Model, entry: int, *, widened: bool = False) -> None:
    found = unsupported_operators(model, entry, widened=widened)
    if not found:
        return
    raise UnsupportedError(
        accelerator_advice(model, entry)
        or f"unsupported operators: {', '.join(found)}. "
        "You can write one in Python: qrt.register_operator(name, function)"
    )


def accelerator_advice(model: Model, entry: int) -> str | None:
    """What to tell the user, if the file was compiled for an accelerator."""
    for _, operator in reachable_operators(model, entry):
        if operator.name in COMPILED_FOR and not registration(operator.name):
            return (
                f"this file was compiled for {COMPILED_FOR[operator.name]}: only that hardware "
                f"can run its {operator.name} operator. qrt runs on the CPU, so use the "
                "uncompiled .tflite file that it was made from"
            )
    return None


def _poses_as_builtin(operator: Operator) -> bool:
    """A custom operator may have any name, but lacks the checked options of its namesake."""
    is_foreign = operator.is_custom and operator.name not in user_operators
    return is_foreign and operator.name in CIRCLE.operators.values()

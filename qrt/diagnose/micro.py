"""What TFLite Micro refuses in a model, and what it gets wrong without an error."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from qrt.diagnose.micro_kernels import missing_kernel, resolver_method
from qrt.diagnose.peer.faults import known_faults
from qrt.diagnose.shapes import configured_with_callees
from qrt.errors import Error
from qrt.format.model import has_trailing_buffers
from qrt.graph import Graph, Model, Operator, Shape
from qrt.planning.configure import ConfiguredGraph

_MOST_NAMED = 4


def micro_warnings(model: Model, *, targets_micro: bool) -> list[str]:
    """Unless the user `targets_micro`, only the silent faults of a model that it would run."""
    if not targets_micro and missing_kernels(model):
        return []
    found = file_faults(model) + graph_faults(model)
    if targets_micro:
        found += [
            fault
            for use in _uses(model)
            for fault in known_faults(*use, "micro", "reference", crashes=True)
        ]
        if any(signature.graph != 0 for signature in model.signatures.values()):
            found.append("runs only the first signature, and the others can crash it")
    return [f"TFLite Micro {fault}" for fault in dict.fromkeys(found)]


def file_faults(model: Model) -> list[str]:
    """Those of no one operator. Each completes "TFLite Micro ..."."""
    if model.weights or has_trailing_buffers(model):
        return [
            "does not read weights that are stored past the flatbuffer, as these are, "
            "and gives wrong outputs with no error"
        ]
    return []


def graph_faults(model: Model) -> list[str]:
    """What goes wrong on any input. Each completes "TFLite Micro ..."."""
    found = [fault for use in _uses(model) for fault in known_faults(*use, "micro", "reference")]
    if missing := missing_kernels(model):
        found.append(f"has no kernel for {', '.join(missing)}")
    return list(dict.fromkeys(found + shape_faults(model)))


def shape_faults(model: Model) -> list[str]:
    """It takes each tensor's shape from the file. Each completes "TFLite Micro ..."."""
    try:
        graphs = list(configured_with_callees(model, 0))
    except Error:  # there are no true shapes to compare with
        return []
    faults = []
    if stale := [one for found in graphs for one in _stale_outputs(found)]:
        name, stored, true = stale[0]
        faults.append(
            f"keeps the file's shapes, which are stale after {_named(one[0] for one in stale)}: "
            f"{name} gives {list(true)}, not {list(stored)}. "
            "From the float model, `qrt quantize --numerics micro` writes the true ones"
        )
    if changing := [name for found in graphs for name in _causes_of_changing_sizes(found)]:
        faults.append(
            f"keeps the file's shape for a {_named(changing)} whose size changes, "
            "so its results are wrong, or a loop never ends"
        )
    return faults


def missing_kernels(model: Model) -> list[str]:
    """It prepares every graph, also those that it never runs."""
    return list(dict.fromkeys(filter(None, (missing_kernel(*use) for use in _uses(model)))))


def resolver_methods(model: Model) -> list[str]:
    """Of MicroMutableOpResolver, for the operators of every graph that it has one for."""
    return sorted(set(filter(None, (resolver_method(operator) for _, operator in _uses(model)))))


def _uses(model: Model) -> Iterator[tuple[Graph, Operator]]:
    return ((graph, operator) for graph in model.graphs for operator in graph.operators)


def _stale_outputs(found: ConfiguredGraph) -> Iterator[tuple[str, Shape, Shape]]:
    """Each as its operator's name, its shape in the file, and its true one."""
    for operator in found.graph.operators:
        for at in operator.outputs:
            stored, true = found.graph.tensors[at], found.tensors[at]
            if stored.shape != true.shape and stored.type != "resource":
                yield operator.name, stored.shape, true.shape


def _causes_of_changing_sizes(found: ConfiguredGraph) -> Iterator[str]:
    """Where only a run settles a shape, one that the file does not declare free is trusted."""
    for operator in found.graph.operators:
        unsettled = (found.graph.tensors[at] for at in operator.outputs if at in found.dynamic)
        is_free = any(-1 in (tensor.shape_signature or ()) for tensor in unsettled)
        if is_free and found.dynamic.isdisjoint(operator.inputs):
            yield operator.name


def _named(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:_MOST_NAMED]) + (" and others" if distinct[_MOST_NAMED:] else "")

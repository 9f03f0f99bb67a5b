"""What TFLite Micro refuses in a model, and what it gets wrong without an error."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from qrt.diagnose.micro_kernels import missing_kernel
from qrt.diagnose.peer.faults import known_faults
from qrt.diagnose.shapes import configured_with_callees
from qrt.errors import Error
from qrt.format.layout import has_trailing_buffers
from qrt.graph import Graph, Model, Operator
from qrt.planner.configure import ConfiguredGraph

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
    with contextlib.suppress(Error):  # a model that qrt cannot run has no true shapes to compare
        found += _shape_faults(list(configured_with_callees(model, 0)))
    return list(dict.fromkeys(found))


def missing_kernels(model: Model) -> list[str]:
    """It prepares every graph, also those that it never runs."""
    return list(dict.fromkeys(filter(None, (missing_kernel(*use) for use in _uses(model)))))


def _uses(model: Model) -> Iterator[tuple[Graph, Operator]]:
    return ((graph, operator) for graph in model.graphs for operator in graph.operators)


def _shape_faults(graphs: Iterable[ConfiguredGraph]) -> Iterator[str]:
    stale, changing = [], []
    for found in graphs:
        for operator in found.graph.operators:
            for at in operator.outputs:
                stored, true = found.graph.tensors[at], found.tensors[at]
                if at not in found.dynamic:
                    if stored.shape != true.shape and stored.type != "resource":
                        stale.append((operator.name, stored.shape, true.shape))
                elif -1 in (stored.shape_signature or ()):
                    # What follows the first such operator only passes the change on.
                    changing += [operator.name] * found.dynamic.isdisjoint(operator.inputs)
    if stale:
        name, stored_shape, true_shape = stale[0]
        yield (
            f"keeps the file's shapes, which are stale after {_named(x[0] for x in stale)}: "
            f"{name} gives {list(true_shape)}, not {list(stored_shape)}. "
            "`qrt quantize --numerics micro` writes the true ones"
        )
    if changing:
        yield (
            f"keeps the file's shape for a {_named(changing)} whose size changes, "
            "so its results are wrong, or a loop never ends"
        )


def _named(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:_MOST_NAMED]) + (" and others" if distinct[_MOST_NAMED:] else "")

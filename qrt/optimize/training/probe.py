"""A model's shapes for one sample, by its operators' rules. A file's may be missing or stale."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from qrt.diagnose.samples import LONG_INPUT, starts_with_a_length
from qrt.diagnose.shapes import configured, with_true_shapes
from qrt.errors import Error
from qrt.graph import Graph, Model, Shape
from qrt.graph.builder import with_graph

Shapes = tuple[Shape, ...]  # of the model's inputs, for one sample

FREE = -1
_TRIED_SIZES = LONG_INPUT, 256, 32  # for a free size: as in a sound, a picture and a few tokens


@dataclass(frozen=True, eq=False)
class Probe:
    signatures: Shapes  # with FREE where samples may differ in size, and a free batch as 1
    shapes: Shapes | None  # of a sample that the model takes, if one was found
    graph: Graph  # the first, with the shapes that its tensors then have

    @property
    def has_free_sizes(self) -> bool:
        return any(FREE in signature for signature in self.signatures)


def probe(model: Model) -> Probe:
    graph = model.graphs[0]
    inputs = [graph.tensors[at] for at in graph.inputs]
    declared = [tensor.shape_signature or tensor.shape for tensor in inputs]
    has_batch = not starts_with_a_length(model, 0)
    signatures = tuple((1, *x[1:]) if has_batch and x[:1] == (FREE,) else x for x in declared)
    if not any(FREE in signature for signature in signatures):
        return Probe(signatures, signatures, with_true_shapes(configured(model, 0, signatures)))
    stored = tuple(
        tuple(own if size == FREE else size for size, own in zip(signature, tensor.shape))
        for signature, tensor in zip(signatures, inputs)
    )
    for shapes in *(_filled(signatures, size) for size in _TRIED_SIZES), stored:
        with contextlib.suppress(Error):
            return Probe(signatures, shapes, with_true_shapes(configured(model, 0, shapes)))
    return Probe(signatures, None, graph)


def with_probed_shapes(model: Model, found: Probe) -> Model:
    """Where sizes are free no shape is the true one, so the file's stay."""
    return model if found.has_free_sizes else with_graph(model, 0, found.graph)


def _filled(signatures: Sequence[Shape], size: int) -> Shapes:
    return tuple(tuple(size if own == FREE else own for own in x) for x in signatures)

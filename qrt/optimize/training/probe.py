"""A model's shapes for one sample, by its operators' rules. A file's may be missing or stale."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from qrt.diagnose.shapes import configured, with_true_shapes
from qrt.errors import Error
from qrt.graph import Graph, Model, Shape
from qrt.graph.builder import with_graph

Shapes = tuple[Shape, ...]  # of the model's inputs, for one sample

FREE = -1
# For a free size, in turn: enough for many frames of a sound, for a picture, and for a few tokens.
_LONG, *_SHORTER = 48_000, 256, 32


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
    has_batch = not _starts_with_a_length(model, declared)
    signatures = tuple((1, *x[1:]) if has_batch and x[:1] == (FREE,) else x for x in declared)
    if not any(FREE in signature for signature in signatures):
        return Probe(signatures, signatures, with_true_shapes(configured(model, 0, signatures)))
    stored = tuple(
        tuple(own if size == FREE else size for size, own in zip(signature, tensor.shape))
        for signature, tensor in zip(signatures, inputs)
    )
    for shapes in *(_filled(signatures, size) for size in (_LONG, *_SHORTER)), stored:
        with contextlib.suppress(Error):
            return Probe(signatures, shapes, with_true_shapes(configured(model, 0, shapes)))
    return Probe(signatures, None, graph)


def with_probed_shapes(model: Model, found: Probe) -> Model:
    """Where sizes are free no shape is the true one, so the file's stay."""
    return model if found.has_free_sizes else with_graph(model, 0, found.graph)


def _starts_with_a_length(model: Model, declared: Sequence[Shape]) -> bool:
    """Whether a free first axis is no batch, as a waveform's: the output has no row for each."""
    if len(declared) != 1 or declared[0][:1] != (FREE,) or len(declared[0]) > 2:
        return False
    try:
        outputs = configured(model, 0, _filled(declared, _LONG)).outputs
    except Error:
        return False
    return outputs is not None and outputs[0].size % _LONG != 0


def _filled(signatures: Sequence[Shape], size: int) -> Shapes:
    return tuple(tuple(size if own == FREE else own for own in x) for x in signatures)

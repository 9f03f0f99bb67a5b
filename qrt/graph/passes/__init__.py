"""Passes that rewrite a graph before it is configured.

A pass is a function `(model, graph) -> graph`. Tensors keep their numbers, and new ones go at the
end. An operator that it leaves alone stays the same object. One that it makes comes from
`origins.standing_for`, so that errors and profiles speak of the file.
"""

from __future__ import annotations

from qrt.graph import Graph, Model
from qrt.graph.passes.inlining import inline_composites

PASSES = (inline_composites,)


def run_passes(model: Model, graph: Graph) -> Graph:
    for rewrite in PASSES:
        graph = rewrite(model, graph)
    return graph

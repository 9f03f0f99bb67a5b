"""Operators that turn text and other items into features."""

from __future__ import annotations

from qrt.backend_cpu.checks import moved_input, require_outputs, shaped_input
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import NUMBERS, operator
from qrt.cker.tensor import text


@operator("LSH_PROJECTION", (*NUMBERS, "bool", "string"), data_input=1)
def configure_lsh_projection(node: Node) -> Layer:
    seeds, items, kind = node.input(0, rank=2), node.input(1).shape, node.options.get("type")
    require_outputs(node, "int32")
    node.require(kind in ("SPARSE", "DENSE"), "the projection must be SPARSE or DENSE")
    fits = seeds.type == "float32" and seeds.shape[1] <= 32
    node.require(fits, "the seeds must be float32, with at most 32 in a row")
    node.require(items and items[0], "it needs at least one item")
    if node.optional(2) is not None:
        node.require(shaped_input(node, 2, items[:1]).type == "float32", "weights must be float32")
    shape = seeds.shape[:1] if kind == "SPARSE" else (seeds.size,)
    return Layer(text.lsh_projection, [shape], text.ProjectionParams(kind == "SPARSE"), (0, 1, 2))


@operator("SKIP_GRAM", ["string"])
def configure_skip_gram(node: Node) -> Layer:
    node.require(moved_input(node).size, "it needs a string")
    size, max_skip = (node.options.get(name, 0) for name in ("ngram_size", "max_skip_size"))
    node.require(size > 0 and max_skip >= 0, f"{size} words with skips of {max_skip} make no gram")
    params = text.SkipGramParams(size, max_skip, node.options.get("include_all_ngrams", False))
    return Layer(text.skip_grams, None, params)

"""What the Layers of the elementwise operators have in common."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from qrt.backend_cpu.checks import common_shape
from qrt.backend_cpu.layer import Layer, Node, Role
from qrt.cker.arithmetic.functions import in_bfloat16


def elementwise(node: Node, kernel: Callable[..., Any], params: Any = None) -> Layer:
    """A Layer that reads all the inputs, and broadcasts them."""
    if node.output.type == "bfloat16":
        kernel = functools.partial(in_bfloat16, kernel)
    shapes = [node.input(at).shape for at in range(len(node.inputs))]
    shape = common_shape(node, shapes, "the inputs' shapes do not broadcast")
    return Layer(kernel, [shape], params, range(len(shapes)), Role.ELEMENTWISE)


def require_types(node: Node, *inputs: str, output: str) -> None:
    given = [node.input(at).type for at in range(len(node.inputs))]
    node.require(given == list(inputs), f"its inputs must be {', '.join(inputs)}")
    node.require(node.output.type == output, f"its output must be {output}, not {node.output.type}")

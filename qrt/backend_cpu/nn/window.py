"""From an operator's options to its sliding window."""

from __future__ import annotations

from qrt.backend_cpu.layer import Node
from qrt.cker.arithmetic.fixed_point import INT32_MAX
from qrt.cker.nn.window import Window
from qrt.graph import Shape
from qrt.graph.extents import is_live


def sliding_window(node: Node, space: Shape, size: Shape) -> Window:
    axes = "dhw"[-len(space) :]
    stride = [node.options.get(f"stride_{axis}", 0) for axis in axes]
    dilation = [node.options.get(f"dilation_{axis}_factor", 1) for axis in axes]
    for name, values in ("window size", size), ("strides", stride), ("dilations", dilation):
        node.require(min(values) > 0, f"the {name} must be positive, not {list(values)}")
    padding = node.options.get("padding")
    node.require(padding in ("SAME", "VALID"), f"the padding must be SAME or VALID, not {padding}")
    lengths = []
    for length, cells, step, gap in zip(space, size, stride, dilation):
        reach = (cells - 1) * gap + 1
        if padding == "VALID" and is_live([length]):  # It is guessed to give some output.
            length = node.bounded(
                length, reach, length, f"a window that spans {reach} is too large"
            )
        lengths.append(length)
        # As in the peers, an input that is only just too small gives an empty output.
        fits = reach <= INT32_MAX if padding == "SAME" else reach < length + 2 * step
        node.require(fits, f"a window that spans {reach} is too large for a length of {length}")
    return Window.over(lengths, size, stride, dilation, same=padding == "SAME")

"""Resizing images."""

from __future__ import annotations

from qrt.backend_cpu.checks import integers_of, moved_input
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import FLOAT, QUANTIZED, operator
from qrt.cker.nn import resize
from qrt.graph import Shape

LARGEST_SIDE = 2**24
"""Positions are float32, which counts no further."""


def _samplings(node: Node) -> tuple[resize.Sampling, resize.Sampling, Shape]:
    """Those of the rows and of the columns, and the output's shape."""
    x, size = moved_input(node, rank=4), integers_of(node, 1, 2)
    batch, height, width, channels = x.shape
    node.require(height and width, "an empty image cannot be resized")
    node.require(
        all(0 < side <= LARGEST_SIDE for side in size),
        f"the size must be a height and a width from 1 to {LARGEST_SIDE}, not {list(size)}",
    )
    options = bool(node.options["align_corners"]), bool(node.options["half_pixel_centers"])
    rows = resize.Sampling(height, size[0], *options)
    return rows, resize.Sampling(width, size[1], *options), (batch, *size, channels)


@operator("RESIZE_BILINEAR", FLOAT + QUANTIZED)
def configure_resize_bilinear(node: Node) -> Layer:
    rows, columns, shape = _samplings(node)
    node.require(
        not (rows.align_corners and rows.half_pixel_centers),
        "align_corners and half_pixel_centers exclude each other",
    )
    if node.input().dtype.kind == "i":
        params = resize.BilinearParams(rows.fixed_point_taps(), columns.fixed_point_taps())
        return Layer(resize.fixed_point_resize_bilinear, [shape], params)
    params = resize.BilinearParams(rows.float_taps(), columns.float_taps())
    return Layer(resize.resize_bilinear, [shape], params)


@operator("RESIZE_NEAREST_NEIGHBOR", (*FLOAT, "float16", *QUANTIZED, "int32"))
def configure_resize_nearest_neighbor(node: Node) -> Layer:
    rows, columns, shape = _samplings(node)
    params = resize.NearestParams(rows.nearest(), columns.nearest())
    return Layer(resize.resize_nearest, [shape], params)

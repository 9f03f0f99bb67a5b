"""Resizing images."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from qrt.backend_cpu.checks import moved_input, sizes_of, valid_shape
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import FLOAT, QUANTIZED, Trait, operator
from qrt.cker.nn import resize

LARGEST_SIDE = 2**24
"""Positions are float32, which counts no further."""


def _resized(node: Node, kernel: Callable[..., np.ndarray]) -> Layer:
    (batch, *sides, channels), size = moved_input(node, rank=4).shape, sizes_of(node, 1, 2)
    problem = f"the size must be a height and a width from 1 to {LARGEST_SIDE}, not {list(size)}"
    for side, wanted in zip(sides, size):
        node.require(side >= 1, "an empty image cannot be resized")
        node.require(wanted >= 1, problem)
        node.require(wanted <= LARGEST_SIDE, problem)
    shape = valid_shape(node, (batch, *size, channels))
    options = bool(node.options["align_corners"]), bool(node.options["half_pixel_centers"])
    rows, columns = (resize.Sampling(*pair, *options) for pair in zip(sides, shape[1:3]))
    return Layer(kernel, [shape], resize.ResizeParams(rows, columns))


@operator("RESIZE_BILINEAR", FLOAT + QUANTIZED, Trait.RESAMPLES)
def configure_resize_bilinear(node: Node) -> Layer:
    node.require(
        not (node.options["align_corners"] and node.options["half_pixel_centers"]),
        "align_corners and half_pixel_centers exclude each other",
    )
    is_signed = node.input().dtype.kind == "i"
    return _resized(
        node, resize.fixed_point_resize_bilinear if is_signed else resize.resize_bilinear
    )


@operator("RESIZE_NEAREST_NEIGHBOR", (*FLOAT, "float16", *QUANTIZED, "int32"), Trait.RESAMPLES)
def configure_resize_nearest_neighbor(node: Node) -> Layer:
    return _resized(node, resize.resize_nearest)

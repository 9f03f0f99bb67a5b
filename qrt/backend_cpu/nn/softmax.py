"""Softmax and log-softmax, along the last axis."""

from __future__ import annotations

import math

import numpy as np

from qrt.backend_cpu.arithmetic.output_stage import require_output_quantization
from qrt.backend_cpu.checks import moved_input
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import BYTES, FLOAT, QUANTIZED, Trait, operator
from qrt.backend_cpu.scales import affine, ratio_precision
from qrt.cker.softmax import (
    Int16SoftmaxParams,
    Method,
    SoftmaxParams,
    fixed_point_log_softmax,
    fixed_point_softmax,
    int16_softmax,
    log_softmax,
    softmax,
    table_log_softmax,
    table_softmax,
)

_TYPES = (*FLOAT, "float16", *QUANTIZED)


def _params(node: Node, beta: float) -> SoftmaxParams:
    x = node.input()
    node.require(x.shape, "its input needs an axis")
    node.require(math.isfinite(beta), f"beta must be finite, not {beta}")
    params = SoftmaxParams(beta=beta)
    if x.type not in BYTES:
        return params
    source, target = affine(node, x), affine(node, node.output)
    method: Method = "table" if node.numerics.table_softmax else "fixed_point"
    return params.quantized(
        float(source.scale), float(target.scale), int(target.zero_point), target.dtype, method
    )


@operator("SOFTMAX", _TYPES, Trait.QUANTIZES | Trait.ACTIVATION | Trait.RANKS, output_range=(0, 1))
def configure_softmax(node: Node) -> Layer:
    widens = node.input().type in BYTES and node.output.type == "int16"
    x = node.input() if widens else moved_input(node)
    params = _params(node, node.options["beta"])
    if x.type == "int16":
        require_output_quantization(node, 2**-15, 0)
        tables = np.float32 if node.numerics.float32_softmax_tables else np.float64
        scale = float(affine(node, x).scale)
        wide = Int16SoftmaxParams.of(scale, params.beta, ratio_precision(node), tables)
        return Layer(int16_softmax, [x.shape], wide)
    # The reference takes any other output to span [0, 1), whatever the file says.
    if node.output.type == "int8":
        require_output_quantization(node, 2**-8, -128)
    if x.type in BYTES:
        return Layer(
            fixed_point_softmax if params.table is None else table_softmax, [x.shape], params
        )
    return Layer(softmax, [x.shape], params)


@operator("LOG_SOFTMAX", FLOAT + BYTES, Trait.INT8 | Trait.RANKS, output_range=(-255 / 16, 1 / 16))
def configure_log_softmax(node: Node) -> Layer:
    x, params = moved_input(node), _params(node, 1.0)
    if x.type not in BYTES:
        return Layer(log_softmax, [x.shape], params)
    require_output_quantization(node, 1 / 16, np.iinfo(x.dtype).max)
    kernel = fixed_point_log_softmax if params.table is None else table_log_softmax
    return Layer(kernel, [x.shape], params)

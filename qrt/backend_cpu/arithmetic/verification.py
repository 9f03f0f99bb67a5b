"""NumericVerify, which the converter's debugging mode puts after each quantized operator."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from qrt.backend_cpu.checks import real_option, require_outputs, shaped_input
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import QUANTIZED, operator
from qrt.backend_cpu.scales import affine
from qrt.cker.arithmetic.quantize import QuantizeParams, dequantize
from qrt.errors import InputError

LEAST_TOLERANCE = 0.1  # in steps; a smaller one only asks for the differences


@dataclass(frozen=True, eq=False)
class VerifyParams:
    quantization: QuantizeParams | None  # None for float16
    most: float  # the largest difference that lets the run go on


def verify(params: VerifyParams, x: np.ndarray, reference: np.ndarray) -> np.ndarray:
    differences = (dequantize(params.quantization, x) if params.quantization else x) - reference
    if (worst := np.abs(differences).max(initial=0)) > params.most:
        raise InputError(f"a value is {worst:g} from its reference, past {params.most:g}")
    return differences


@operator("NumericVerify", (*QUANTIZED, "float16"))
def configure_numeric_verify(node: Node) -> Layer:
    x, tolerance = node.input(), real_option(node, "tolerance", 0)
    require_outputs(node, "float32")
    node.require(shaped_input(node, 1, x.shape).type == "float32", "input 1 must be float32")
    quantization, most = None if x.type == "float16" else affine(node, x), math.inf
    if quantization and node.options.get("log_if_failed") and tolerance >= LEAST_TOLERANCE:
        most = float(np.float32(tolerance) * quantization.scale)
    return Layer(verify, [x.shape], VerifyParams(quantization, most), (0, 1))

"""Tensors and numbers as they stand in a C header."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from qrt.graph import Tensor, is_quantized

C_TYPES = {
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "float32": "float",
    "float64": "double",
    "bool": "uint8_t",
}


def comment(text: str) -> str:
    """Nothing in the text can end the comment, continue its line or start a trigraph."""
    harmless = re.sub(r"[^A-Za-z0-9_:;.,/ ()\[\]'=+<>-]", "_", text)
    return f"/* {harmless} */"


def literal(value: float, type: str) -> str:
    if type == "float32" or type == "float64":
        if not math.isfinite(value):
            return {math.inf: "INFINITY", -math.inf: "-INFINITY"}.get(value, "NAN")
        return f"{value:.8e}f" if type == "float32" else repr(value)  # enough digits to be exact
    if value == -(1 << 63):
        return "INT64_MIN"  # C would negate a positive literal that does not fit
    return f"{int(value)}{'u' if type == 'uint64' else ''}"


def quantization_macros(prefix: str, tensor: Tensor) -> Iterator[str]:
    if is_quantized(tensor) and tensor.quantization and tensor.quantization.per_tensor:
        yield f"#define {prefix}_SCALE {literal(tensor.quantization.scale, 'float32')}"
        yield f"#define {prefix}_ZERO_POINT ({tensor.quantization.zero_point})"

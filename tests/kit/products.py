"""Operands for convolutions and matrix products, in each combination of types."""

from typing import NamedTuple

import numpy as np
import pytest

import qrt
from tests.kit.builder import constant, tensor
from tests.kit.oracle import litert_only, random_array, random_inputs

DROPPED_BITS = {"int4": 4, "int2": 6}
ZERO_POINTS = {"uint8": (121, 140, 99), "int8": (-9, 0, 13), "int16": (0, 0, 0)}


class Kind(NamedTuple):
    input: str
    weights: str
    bias: str | None
    per_channel: bool = False
    output: str | None = None  # by default the input's type

    def operands(self, x_shape, weights_shape, axis=0):
        """(x, weights, bias, output), scaled so that results fill the range and some clip."""
        rng, channels = np.random.default_rng(0), weights_shape[axis]
        scales = rng.uniform(0.005, 0.01, channels if self.per_channel else 1).astype(np.float32)
        stored = "int8" if self.weights in DROPPED_BITS else self.weights
        values = random_array(weights_shape, stored, rng)
        if stored == "int8":
            values = np.maximum(values, -127) >> DROPPED_BITS.get(self.weights, 0)
        bias = random_array((channels,), seed=rng)
        if self.input == "float32":
            weights = constant(
                values,
                None if stored == "float32" else scales,
                0,
                axis % values.ndim,
                type=self.weights,
            )
            return tensor(x_shape), weights, constant(bias) if self.bias else None, tensor(())

        x_zero, weight_zero, output_zero = ZERO_POINTS[self.input]
        output = self.output or self.input
        spread = np.sqrt(values.size / channels) * values.std() * np.iinfo(self.input).max
        x_scale = np.float32(0.01 / spread * 3000)
        output_scale = spread * x_scale * 0.0075 / np.iinfo(output).max
        return (
            tensor(x_shape, self.input, x_scale, x_zero),
            constant(values, scales, weight_zero, axis % values.ndim, type=self.weights),
            constant((bias * spread / 4).astype(self.bias), x_scale * scales)
            if self.bias
            else None,
            tensor((), output, output_scale, 0 if output == "int16" else output_zero),
        )

    def options(self):
        return (
            {"quantized_bias_type": self.bias.upper()}
            if self.input == "int16" and self.bias
            else {}
        )


KINDS = {
    "float": Kind("float32", "float32", "float32"),
    "uint8": Kind("uint8", "uint8", "int32"),
    "int8": Kind("int8", "int8", "int32"),
    "int8-per-channel": Kind("int8", "int8", "int32", True),
    "int16": Kind("int16", "int8", "int64", True),
    "int16-bias32": Kind("int16", "int8", "int32"),
    "int16-no-bias": Kind("int16", "int8", None, True),
    "hybrid": Kind("float32", "int8", "float32"),
    "hybrid-per-channel": Kind("float32", "int8", "float32", True),
    "hybrid-int4": Kind("float32", "int4", "float32", True),
    "int8-int4": Kind("int8", "int4", "int32", True),
    "int8-int2": Kind("int8", "int2", "int32", True),
    "int16-int4": Kind("int16", "int4", "int64", True),
    "int16-int16": Kind("int16", "int16", "int64"),
    "uint8-to-int16": Kind("uint8", "uint8", "int32", output="int16"),
}


def kinds(both, litert=""):
    """Run a test for the kinds that both peers compute rightly, and those that only LiteRT does."""
    cases = [pytest.param(KINDS[name], id=name) for name in both.split()]
    cases += [pytest.param(KINDS[name], id=name, marks=litert_only) for name in litert.split()]
    return pytest.mark.parametrize("kind", cases)


def assert_refused(model, message):
    """As a qrt.Error, and before any result."""
    with pytest.raises(qrt.Error, match=message):
        qrt.Executor(model, jit=False).run(*random_inputs(model))

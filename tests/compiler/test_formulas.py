"""Exports for microcontrollers compute what the JIT looks up in 65,536 entries."""

import numpy as np
import pytest

from tests.kit import GraphBuilder, tensor
from tests.kit.firmware import assert_exports

EVERY_VALUE = np.arange(-(2**15), 2**15).astype(np.int16)
UNIT = 2.0**-15

# The operator, its output's scale and its options.
WITH_FORMULAS = [
    ("LOGISTIC", UNIT, {}),
    ("TANH", UNIT, {}),
    ("RELU", 3e-4, {}),
    ("RELU6", 3e-4, {}),
    ("LEAKY_RELU", 2e-4, {"alpha": 0.2}),
    ("LEAKY_RELU", 4e-4, {"alpha": -1.5}),
    ("ABS", 5e-4, {}),
    ("EXP", 1e-2, {}),
]
WITHOUT = [("HARD_SWISH", 3e-4, {}), ("SQRT", 1e-4, {}), ("FLOOR", 3e-4, {})]


def functions_of_int16(rows, scale):
    graph = GraphBuilder()
    x = graph.input(tensor(EVERY_VALUE.shape, "int16", scale))
    results = [
        graph.operator(name, [x], [tensor(EVERY_VALUE.shape, "int16", own)], **options)
        for name, own, options in rows
    ]
    return graph.model(*results)


@pytest.mark.parametrize(("target", "scale"), [("cortex-m4", 3e-4), ("cortex-m55", 2.0**-12)])
@pytest.mark.parametrize(
    ("rows", "most_bytes"),
    [(WITH_FORMULAS[:4], 1500), (WITH_FORMULAS[4:], 2500), (WITHOUT, 50_000)],
)
def test_every_int16_gives_the_tables_entry(target, scale, rows, most_bytes):
    exported = assert_exports(functions_of_int16(rows, scale), target, runs=[[EVERY_VALUE]])
    assert exported.code.constant_bytes < most_bytes


def test_floats_between_int16_tensors_take_no_table_of_floats():
    graph, shape = GraphBuilder(), EVERY_VALUE.shape
    x = graph.input(tensor(shape, "int16", 3e-4))
    for name in "DEQUANTIZE", "GELU":
        x = graph.operator(name, [x], [tensor(shape)])
    model = graph.model(graph.operator("QUANTIZE", [x], [tensor(shape, "int16", 2e-4)]))
    assert assert_exports(model, "cortex-m4", runs=[[EVERY_VALUE]]).code.constant_bytes < 16_000

import pytest

from tests.backend_cpu.recurrent.test_sequences import direction, svdf
from tests.compiler.harness import assert_native
from tests.kit import one_operator, tensor
from tests.kit.recurrent import Weights, lstm

pytestmark = pytest.mark.usefixtures("isa")


@pytest.mark.parametrize("kind", ["float32", "hybrid", "int8"])
@pytest.mark.parametrize(
    ("features", "options"),
    [
        ("", {"shape": (1, 1, 1), "cells": 1}),
        ("cifg peephole", {"shape": (2, 5, 9), "cells": 17, "time_major": False, "cell_clip": 0.5}),
        ("layer_norm projection", {"shape": (3, 6), "cells": 70, "outputs": 5, "proj_clip": 0.9}),
    ],
)
def test_lstm(kind, features, options):
    assert_native(lstm(kind, features, **options), tolerance=1e-4)


@pytest.mark.parametrize(
    ("matrix", "options"), [("float32", {}), ("int8", {}), ("int8", {"integer": True})]
)
def test_svdf(matrix, options):
    assert_native(svdf(matrix, 2, **options), tolerance=1e-4)


def test_bidirectional_rnn():
    make = Weights()
    inputs = [
        tensor((4, 3, 5)),
        *direction(make, "float32", 4, 6),
        *direction(make, "float32", 4, 17),
    ]
    options = {"fused_activation_function": "TANH", "merge_outputs": True}
    inputs += [None] * 3
    assert_native(one_operator("BIDIRECTIONAL_SEQUENCE_RNN", inputs, [tensor(())], **options))

"""The internal operators of training graphs."""

import numpy as np
import pytest

from qrt.backend_cpu.layer import Context
from qrt.cker.eltwise import EltwiseParams
from qrt.cker.lrn import LRNParams
from qrt.cker.nn.backward import BackwardParams
from qrt.cker.nn.window import Window
from qrt.cker.recurrent.training import RecurrenceParams
from qrt.cker.softmax import SoftmaxParams
from qrt.compiler.lowering.backward import ELTWISE_BACKWARD
from qrt.graph import Model
from qrt.optimize.training.gradients import gradients
from qrt.optimize.training.trace import Trace
from tests.compiler.harness import assert_native
from tests.kit import random_array

pytestmark = pytest.mark.usefixtures("isa")


class Operators:
    def __init__(self):
        self.trace = Trace("", Context.of(Model(())))
        self.inputs, self.outputs = [], []

    def given(self, *operands):
        """An operand is an array, the shape of a random one, or else omitted."""
        symbols = []
        for x in operands:
            array = random_array(x, seed=len(self.inputs)) if isinstance(x, tuple) else x
            is_given = isinstance(array, np.ndarray)
            symbols.append(self.trace.input("", array.shape) if is_given else None)
            self.inputs += [array] * is_given
        return symbols

    def add(self, name, params, *operands):
        self.outputs.append(self.trace.internal(name, params, *self.given(*operands)))

    def check(self):
        assert_native(Model((self.trace.build(*self.outputs),)), *self.inputs)


def sliding(source, size, stride=(1, 1), dilation=(1, 1), same=True):
    window = Window.over(source[1:3], size, stride, dilation, same=same)
    return BackwardParams(window, source[1:3]), (source[0], *window.output)


def test_functions():
    operators = Operators()
    x = np.float32([0, 1e-30, -1e-9, *np.linspace(-12, 12, 97), 1e4, -1e4])
    for name in ELTWISE_BACKWARD:
        alpha, beta = (-1, 6) if name.startswith("clip") else (0.25, 0)
        operators.add("eltwise_backward", EltwiseParams(name, alpha, beta), x, x.shape)
    results = np.abs(random_array((3, 21)))
    operators.add("softmax_backward", SoftmaxParams(0.5), results, (3, 21))
    operators.add("log_softmax_backward", SoftmaxParams(), -results, (3, 21))
    operators.add("lrn_backward", LRNParams(alpha=0.5, axis=-1), (2, 3, 19), (2, 3, 19))
    operators.check()


def test_conv_weights():
    operators = Operators()
    for source, filters, *geometry in [
        ((2, 7, 9, 3), 17, (3, 3), (2, 1)),
        ((1, 6, 8, 21), 5, (2, 3), (1, 2), (2, 2), False),
        ((5, 30, 31, 2), 1, (1, 3)),  # several parts, each of several chunks
        ((1, 1, 131, 40), 9, (1, 1)),
    ]:
        params, pixels = sliding(source, *geometry)
        operators.add("conv_backward_weights", params, source, (*pixels, filters))
    operators.check()


def test_depthwise_and_max_pool():
    operators = Operators()
    for source, *geometry in [
        ((2, 7, 8, 19), (3, 3), (2, 2)),
        ((1, 9, 11, 3), (2, 5), (3, 2), (1, 1), False),
        ((8, 24, 48, 2), (1, 2)),  # several parts, with pixels joined
    ]:
        params, pixels = sliding(source, *geometry)
        result, weights = (*pixels, source[3]), (1, *params.window.size, source[3])
        operators.add("depthwise_backward_weights", params, source, result)
        operators.add("depthwise_backward_data", params, weights, result)
        operators.add("max_pool_backward", params, random_array(source).round(), result)  # ties
    operators.check()


@pytest.mark.parametrize(
    ("params", "outputs", "has_peephole"),
    [
        (RecurrenceParams(EltwiseParams("clip", 0, 6)), None, False),
        (RecurrenceParams(None), None, False),
        (RecurrenceParams(None, cell_clip=0.5), 3, True),
    ],
)
def test_recurrences(params, outputs, has_peephole):
    operators, cells = Operators(), 5
    gates = cells if params.activation else 4 * cells
    weights = (gates, outputs or cells), has_peephole and (3, cells), outputs and (outputs, cells)
    operands = operators.given((4, 2, gates), *weights)
    hidden = operators.trace.internal("recurrence", params, *operands)
    (diff,) = operators.given(hidden.shape)
    operators.outputs += [hidden, *gradients(hidden, diff, [*filter(None, operands)])]
    operators.check()

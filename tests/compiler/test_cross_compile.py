"""Every kind of kernel compiles and links for every instruction set, whatever this host has.

A wrong intrinsic, or an operation that LLVM turns into a call to the C library, fails here.
"""

import functools

import numpy as np
import pytest

import qrt
from qrt.backend_cpu.layer import Context
from qrt.cker.nn.backward import BackwardParams
from qrt.cker.nn.window import Window
from qrt.compiler.targets import INSTRUCTION_SETS
from qrt.graph import Model
from qrt.optimize.training.trace import Trace
from tests.compiler.layouts import assert_compiles, random_sample
from tests.compiler.networks import Network
from tests.compiler.sized_operators import FAMILIES
from tests.kit import GraphBuilder, constant, tensor
from tests.kit.examples import examples
from tests.kit.planning import AVAILABLE, UNDER_PYTHON, compiled, distinct

pytest.importorskip("llvmlite")

# Between them, these use each kernel, each of a target's primitives and each vector function.
OPERATORS = {
    "float32": """CONV_2D DEPTHWISE_CONV_2D BATCH_MATMUL UNIDIRECTIONAL_SEQUENCE_LSTM SOFTMAX GELU
        LOG ROUND SIN FLOOR_DIV QUANTIZE RESIZE_BILINEAR RFFT2D TOPK_V2
        NON_MAX_SUPPRESSION_V5 WHILE""",
    "int8": """CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED BATCH_MATMUL LSTM ADD TANH SOFTMAX MEAN
        AVERAGE_POOL_2D DIV GATHER""",
    "int16": "CONV_2D SOFTMAX MUL",
    "int32": "RANDOM_STANDARD_NORMAL FLOOR_MOD",
}


def backward_pass():
    trace = Trace("", Context.of(Model(())))
    x, window = (
        trace.input("x", (2, 6, 6, 5)),
        Window.over((6, 6), (3, 3), (2, 2), (1, 1), same=True),
    )
    operands = BackwardParams(window, (6, 6)), x, trace.input("diff", (2, 3, 3, 5))
    names = "conv_backward_weights", "depthwise_backward_weights", "max_pool_backward"
    return Model((trace.build(*(trace.internal(name, *operands) for name in names)),))


@functools.cache
def models():
    net = Network("float32")
    winograd = net.conv(net.input(1, 16, 16, 16), 32, size=3)
    large = net.model(net.transpose(winograd, 0, 3, 1, 2))
    net = Network("int8")
    return [
        large,
        net.model(net.conv(net.input(1, 16, 16, 64), 64, size=3)),
        backward_pass(),
        *(examples(t)[name]() for t, names in OPERATORS.items() for name in names.split()),
    ]


# The other tests compile, and also run, those that this processor has.
for_other_processors = pytest.mark.parametrize(
    "isa",
    [isa for isa in distinct(UNDER_PYTHON) if isa not in AVAILABLE],
    ids=lambda isa: isa.name,
)


@for_other_processors
def test_kernels_compile(isa):
    for model in models():
        assert not compiled(model, isa).manifest.numpy_steps


@for_other_processors
@pytest.mark.parametrize("seed", range(2, 6))
@pytest.mark.parametrize("kind", [make.__name__ for make in FAMILIES])
def test_random_layouts_compile(isa, kind, seed):
    assert_compiles(random_sample(kind, seed), isa)


@for_other_processors
@pytest.mark.parametrize("type", ["int8", "hybrid"])
def test_computed_weights_compile_in_both_layouts(isa, type):
    net = Network(type)
    weights = net.graph.input(tensor((2, 9, 9), "int8", 0.1))
    products = (net.matmul(net.input(2, 5, 9), weights, adj_y=adj_y) for adj_y in (False, True))
    assert not compiled(net.model(*products), isa).manifest.numpy_steps


def test_a_plan_past_32_bit_addresses_is_refused():
    net = Network("float32")
    wide = net.elementwise("ADD", net.input(2**14, 1), net.input(1, 2**14))
    model = net.model(wide, net.elementwise("NEG", wide), net.elementwise("ABS", wide))
    compiled(model, INSTRUCTION_SETS["neon"])
    with pytest.raises(qrt.LimitError, match="32-bit addresses"):
        compiled(model, INSTRUCTION_SETS["armv7"])


def test_llvm_finishes_a_lookup_that_is_stored_in_pairs_of_bytes():
    graph, shape = GraphBuilder(), (70, 5, 16, 2)
    x = graph.input(tensor((70, 5, 1, 1), "uint8", 0.1, 128))
    x = graph.operator(
        "BROADCAST_TO", [x, constant(np.int32(shape))], tensor(shape, "uint8", 0.1, 128)
    )
    x = graph.operator("HARD_SWISH", [x], tensor(shape, "uint8", 0.1, 128))
    joined = tensor((70, 5, 16, 4), "uint8", 0.1, 128)
    model = graph.model(graph.operator("CONCATENATION", [x, x], joined, axis=3))
    assert not compiled(model, INSTRUCTION_SETS["avx512vnni"]).manifest.numpy_steps

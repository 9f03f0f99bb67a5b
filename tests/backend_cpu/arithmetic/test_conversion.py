import itertools

import numpy as np
import pytest

import qrt
import qrt.interpreter
from tests.kit import (
    GraphBuilder,
    assert_matches_peer,
    assert_same,
    blockwise,
    constant,
    litert_only,
    one_operator,
    random_array,
    tensor,
)
from tests.kit.elementwise import run, typed

CASTABLE = ["float32", "complex64", "bool", "uint8", "int8", "int16", "uint32", "int32", "int64"]
STORED = ["uint8", "int8", "int16"]


@pytest.mark.parametrize("source, target", list(itertools.product(CASTABLE, CASTABLE)))
def test_cast(source, target):
    assert_matches_peer(one_operator("CAST", [tensor((50,), source)], [tensor((), target)]))


@pytest.mark.parametrize("target", ["uint8", "int16", "int32", "int64"])
def test_cast_of_floats_that_do_not_fit(target):
    x = np.float32([300.7, -300.7, 7e4, 3e9, -3e9, 1e30, np.inf, -np.inf, np.nan])
    assert_matches_peer(one_operator("CAST", [tensor(x.shape)], [tensor((), target)]), x)


@litert_only
@pytest.mark.parametrize("narrow", ["float16", "bfloat16", "int4"])
def test_cast_there_and_back(narrow):
    graph = GraphBuilder()
    there = graph.operator("CAST", [tensor((500,))], [tensor((500,), narrow)])
    model = graph.model(graph.operator("CAST", [there], [tensor((500,))]))
    x = random_array((500,)) * 5
    x[:2] = 1 + 2**-8, 1 + 3 * 2**-8  # ties of bfloat16
    assert_matches_peer(model, x, tolerance=0)


@pytest.mark.parametrize("type", STORED)
def test_quantize_rounds_ties_away_and_saturates(type):
    x = np.concatenate([np.arange(-300, 300, dtype=np.float32) / 8, np.float32([-1e5, 1e5])])
    output = tensor((), type, 0.25, 0 if type == "int16" else 9)
    assert_matches_peer(one_operator("QUANTIZE", [tensor(x.shape)], [output]), x)


def test_quantize_of_values_that_are_not_finite():
    model = one_operator("QUANTIZE", [tensor((3,))], [tensor((3,), "int8", 0.1, -5)])
    assert run(model, np.float32([np.inf, -np.inf, np.nan])).tolist() == [127, -128, -128]


@pytest.mark.parametrize(
    "source, target",
    [
        *itertools.product(["uint8", "int8"], ["uint8", "int8"]),
        pytest.param("uint8", "int16", marks=litert_only),
        pytest.param("int8", "int16", marks=litert_only),
        *itertools.product(["int16"], ["int8", "int16", "int32"]),
        *itertools.product(["int32"], ["int8", "int16"]),
    ],
)
def test_requantize(source, target):
    x = tensor((999,), source, 0.03) if source == "int32" else typed((999,), source, 3.3, 7)
    output = tensor((), target, 1e-6) if target == "int32" else typed((), target, 2.9, -30)
    assert_matches_peer(one_operator("QUANTIZE", [x], [output]))


@pytest.mark.parametrize("type", [*STORED, "float16"])
def test_dequantize(type):
    model = one_operator("DEQUANTIZE", [typed((999,), type, 3.3, 7)], [tensor(())])
    assert_matches_peer(model, tolerance=0)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_scale_per_channel(axis):
    stored = tensor((3, 3, 3), "int8", [0.01, 0.02, 0.05], [1, -2, 3], axis=axis)
    assert_matches_peer(one_operator("QUANTIZE", [tensor(stored.shape)], [stored]))
    assert_matches_peer(one_operator("DEQUANTIZE", [stored], [tensor(())]), tolerance=0)


@litert_only
@pytest.mark.parametrize("scale", [0.3, [0.1, 0.2, 0.3]])
def test_dequantize_int4(scale):
    weights = constant(np.arange(-8, 7).reshape(3, 5), scale, type="int4")
    assert_matches_peer(one_operator("DEQUANTIZE", [weights], [tensor((3, 5))]), tolerance=0)


@litert_only
def test_quantize_to_int4_and_back():
    graph = GraphBuilder()
    stored = graph.operator("QUANTIZE", [tensor((99,))], [tensor((99,), "int4", 0.1, 1)])
    assert_matches_peer(graph.model(graph.operator("DEQUANTIZE", [stored], [tensor((99,))])))


def test_dequantize_blocks():
    values, scales = np.arange(-8, 8).reshape(2, 8), np.float32([[0.5, 1], [2, 4]])
    model = one_operator("DEQUANTIZE", [blockwise(values, scales, 4)], [tensor((2, 8))])
    assert_same(run(model), np.float32(values * scales.repeat(4, axis=1)), tolerance=0)


@pytest.mark.parametrize("bits", [2, 8, 16])
@pytest.mark.parametrize("low, high", [(-0.73, 1.9), (0.0, 1.0), (-1.0, 0.0)])
def test_fake_quant(low, high, bits):
    x = tensor((999,))
    model = one_operator("FAKE_QUANT", [x], [x], min=low, max=high, num_bits=bits)
    assert_matches_peer(model, tolerance=1e-7)


def test_fake_quant_with_a_narrow_range_has_one_step_fewer():
    x = tensor((4,))
    model = one_operator("FAKE_QUANT", [x], [x], min=-1, max=1, num_bits=2, narrow_range=True)
    assert run(model, np.float32([-3, -0.4, 0.6, 3])).tolist() == [-1, 0, 1, 1]


@pytest.mark.parametrize(
    "name, output, options, message",
    [
        ("QUANTIZE", tensor((2,), "int8"), {}, "needs one scale"),
        ("QUANTIZE", tensor((3,), "int8", [1, 2, 3]), {}, "has 3 scales"),
        ("QUANTIZE", tensor((2,)), {}, "float32 as output"),
        ("CAST", tensor((2,), "string"), {}, "string as output"),
        ("FAKE_QUANT", tensor((2,)), {"min": 1, "max": 1, "num_bits": 8}, "not a range"),
        ("FAKE_QUANT", tensor((2,)), {"min": 0, "max": 1, "num_bits": 99}, "num_bits"),
    ],
)
def test_bad_models_are_refused(name, output, options, message):
    with pytest.raises(qrt.Error, match=message):
        qrt.Executor(one_operator(name, [tensor((2,))], [output], **options)).run(np.zeros(2, "f"))


def test_bfloat16_inputs():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    x = random_array((50,)) * 5
    narrow = x.astype(bfloat16)
    model = one_operator("CAST", [tensor((50,), "bfloat16")], [tensor((50,))])
    for given in narrow, x, x.tolist():
        assert_same(run(model, given), narrow.astype(np.float32), 0)
    assert_same(
        run(one_operator("NEG", [tensor((50,))], [tensor((50,))]), narrow), -np.float32(narrow)
    )
    interpreter = qrt.interpreter.Interpreter(model_content=model)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, narrow)
    interpreter.invoke()
    assert_same(interpreter.get_tensor(1), narrow.astype(np.float32), 0)

import numpy as np
import pytest

import qrt
from qrt.backend_cpu.arithmetic.unary import ROWS
from qrt.cker.arithmetic.lookup import every_value
from tests.kit import assert_matches_peer, assert_same, one_operator, random_array, tensor
from tests.kit.elementwise import assert_within_a_step, cases, real, run, typed

PLAIN = {
    "RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 LEAKY_RELU ELU GELU HARD_SWISH LOGISTIC TANH": "float32",
    "EXP LOG SQRT RSQRT SQUARE ROUND CEIL FLOOR SIN COS ABS NEG SIGN": "float32",
    "TANH LOGISTIC SIN FLOOR ROUND NEG": "float16*",
    "ABS": "int16 int32",
    "NEG": "int8* int32 int64",
    "SIGN": "float64 int32",
    "LOGICAL_NOT": "bool",
    "REAL IMAG COMPLEX_ABS": "complex64 complex128",
}
TABLES = {
    "RELU RELU6 LEAKY_RELU LOGISTIC TANH": "uint8 int8 int16",
    "RELU_N1_TO_1 RELU_0_TO_1 HARD_SWISH GELU": "uint8 int8",
    "ELU": "int8",
    "ABS EXP": "int8 int16",
    "RSQRT": "int8 int16*",
    "LOG SQRT": "int8* int16*",
}
OPTIONS = {"LEAKY_RELU": {"alpha": 0.3}}
ONE_KERNEL = ("ELU", "ROUND", "CEIL")  # which 2.14 leaves out of its reference resolver


def output_of(name, type):
    """The peers prescribe the quantization of a LOGISTIC or TANH."""
    if name not in ("LOGISTIC", "TANH"):
        return typed((), type, 3.7, -17)
    if type == "int16":
        return tensor((), type, 2**-15)
    lowest = np.iinfo(type).min
    return tensor((), type, *((2**-8, lowest) if name == "LOGISTIC" else (2**-7, lowest + 128)))


def assert_table_matches_peer(name, type, reach, **options):
    values = every_value(np.dtype(type))
    x = typed(values.shape, type, reach, 13)
    if "SQRT" in name:
        values = np.maximum(values, x.quantization.zero_point).astype(type)
    model = one_operator(name, [x], [output_of(name, type)], **options)
    assert_matches_peer(model, values, reference=name not in ONE_KERNEL)


def test_every_row_has_a_case():
    assert {case.values[0] for case in cases(PLAIN)} == set(ROWS)


@pytest.mark.parametrize("name, type", cases(PLAIN))
def test_plain_numbers(name, type):
    x = random_array((5, 41), type)
    if x.dtype.kind == "f":
        x *= 3
        x[0, :6] = [0, 0.5, 1.5, 2.5, -0.5, -3]
    output = tensor((), x.real.dtype)
    model = one_operator(name, [tensor(x.shape, type)], [output], **OPTIONS.get(name, {}))
    tolerance = 1e-3 if type == "float16" else 1e-6
    assert_matches_peer(model, x, tolerance=tolerance, reference=name not in ONE_KERNEL)


@pytest.mark.parametrize("reach", [0.37, 2.9, 11.3])
@pytest.mark.parametrize("name, type", cases(TABLES))
def test_every_quantized_value(name, type, reach):
    assert_table_matches_peer(name, type, reach, **OPTIONS.get(name, {}))


@pytest.mark.parametrize("exponent", [-13, -12, -11, -10])
@pytest.mark.parametrize("name", ["LOGISTIC", "TANH"])
def test_int16_sigmoids_at_powers_of_two(name, exponent):
    assert_table_matches_peer(name, "int16", 32767 * 2.0**exponent)


@pytest.mark.parametrize("_, type", cases({"LEAKY_RELU": "int8* int16*"}))
@pytest.mark.parametrize("alpha", [-0.5, 0.0, 1.7])
def test_leaky_relu_slopes(_, type, alpha):
    assert_table_matches_peer("LEAKY_RELU", type, 2.9, alpha=alpha)


@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.parametrize("_, type", cases({"GELU": "int8 int16*"}))
def test_both_gelus(_, type, approximate):
    assert_table_matches_peer("GELU", type, 4.0, approximate=approximate)
    x = tensor((99,))
    assert_matches_peer(one_operator("GELU", [x], [x], approximate=approximate))


@pytest.mark.parametrize(
    "name, type, function",
    [
        ("HARD_SWISH", "int16", lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
        ("ELU", "int16", lambda x: np.where(x > 0, x, np.expm1(x))),
        ("RELU_N1_TO_1", "int16", lambda x: np.clip(x, -1, 1)),
        ("TANH", "int16", np.tanh),
        ("EXP", "uint8", np.exp),
        ("SQUARE", "int8", np.square),
        ("COS", "int16", np.cos),
        ("NEG", "int8", np.negative),
        ("SQRT", "int8", lambda x: np.sqrt(np.maximum(x, 0))),
        ("RSQRT", "int8", lambda x: np.maximum(x, 1e-9) ** -0.5),
    ],
)
def test_what_no_peer_computes_is_within_a_step(name, type, function):
    values = every_value(np.dtype(type))
    x, output = typed(values.shape, type, 4.1, 13), typed((), type, 3.7, -17)
    got = run(one_operator(name, [x], [output]), values)
    assert_within_a_step(output, got, function(real(x, values)))


@pytest.mark.parametrize("name, type", cases({"GELU RSQRT ABS": "float32 int8"}))
def test_scalars_and_empty_tensors(name, type):
    def of(x):
        return run(one_operator(name, [typed(x.shape, type)], [typed(x.shape, type)]), x)

    x = np.array([3], type)
    assert_same(of(x.reshape(())), of(x).reshape(()))
    assert_same(of(x[:0]), x[:0])


@pytest.mark.parametrize("type", ["int8", "int16"])
def test_exp_saturates_where_float32_overflows(type):
    model = one_operator("EXP", [typed((2,), type, 200)], [typed((2,), type)])
    limits = np.iinfo(type)
    assert run(model, np.array([limits.min, limits.max], type)).tolist() == [0, limits.max]


@pytest.mark.parametrize(
    "x, output, message",
    [
        (tensor((2,)), tensor((2,), "int32"), "output must be float32"),
        (tensor((2,), "int8"), tensor((2,), "int8"), "needs one scale"),
        (tensor((2,), "int8", 1e30), tensor((2,), "int8", 1e-30), "factor of inf"),
    ],
)
def test_bad_models_are_refused(x, output, message):
    with pytest.raises(qrt.ModelError, match=message):
        qrt.Executor(one_operator("RELU", [x], [output])).run(np.zeros(2, x.dtype))

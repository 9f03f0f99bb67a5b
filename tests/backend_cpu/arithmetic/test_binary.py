import numpy as np
import pytest

import qrt
from qrt.backend_cpu.arithmetic.binary import ROWS
from tests.kit import (
    assert_matches_peer,
    assert_same,
    constant,
    litert_only,
    one_operator,
    random_array,
    random_inputs,
    run_peer,
    tensor,
)
from tests.kit.elementwise import assert_within_a_step, cases, real, run, typed

COMPARISONS = "EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL"
BROADCASTING = {
    "ADD SUB MUL MAXIMUM MINIMUM": "float32 uint8 int8 int16 int32 int64",
    "ADD MUL MAXIMUM": "float16*",
    "MUL": "uint32 complex64",
    "DIV": "float32 uint8 int8* int16* int32",
    "SQUARED_DIFFERENCE": "float32 int8 int32",
    "FLOOR_DIV FLOOR_MOD": "float32 int8 int16 int32",
    "POW": "float32 int32",
    COMPARISONS: "float32 uint8 int8 int32 int64",
    "EQUAL NOT_EQUAL": "bool string int16*",
    "LOGICAL_AND LOGICAL_OR": "bool",
    "BITWISE_XOR RIGHT_SHIFT": "uint8 int8 uint16* int16 uint32 int32",
}
SAME_SHAPE = {
    "ATAN2": "float32 float64",
    "PRELU": "float32 uint8 int8",
    "STABLEHLO_ADD STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_MINIMUM": "float32* int8* bool*",
    "STABLEHLO_AND STABLEHLO_SHIFT_LEFT": "int8* int32*",
}


def binary_case(name, type, a_shape=(40, 1, 3), b_shape=(50, 3), **options):
    """A model, and inputs for which the operator is defined."""
    a, b = typed(a_shape, type, 3.1, 9), typed(b_shape, type, 4.7, -21)
    output = tensor((), "bool") if name in COMPARISONS.split() else typed((), type, 5.3, -3)
    model = one_operator(name, [a, b], [output], **options)
    x, y = random_inputs(model)
    if name in ("DIV", "FLOOR_DIV", "FLOOR_MOD"):
        y[y == (b.quantization.zero_point if b.quantization and name == "DIV" else 0)] = 7
        y[y == -1] = 7  # the peers disagree on the lowest integer over -1
    if name in ("POW", "STABLEHLO_SHIFT_LEFT"):
        x, y = np.abs(x), y % 4
    return model, x, y


def test_every_row_has_a_case():
    assert {case.values[0] for case in cases(BROADCASTING) + cases(SAME_SHAPE)} == set(ROWS)


@pytest.mark.parametrize("name, type", cases(BROADCASTING))
def test_broadcasting(name, type):
    assert_matches_peer(*binary_case(name, type))


@pytest.mark.parametrize("name, type", cases(SAME_SHAPE))
def test_same_shape(name, type):
    reference = name not in ("STABLEHLO_AND", "STABLEHLO_SHIFT_LEFT")  # in the other resolver only
    assert_matches_peer(*binary_case(name, type, (9, 50), (9, 50)), reference=reference)


@pytest.mark.parametrize("shapes", [((), ()), ((), (5,)), ((0, 3), (1, 3))])
@pytest.mark.parametrize("name, type", cases({"ADD MUL DIV LESS": "float32 uint8 int32"}))
def test_scalars_and_empty_tensors(name, type, shapes):
    model, x, y = binary_case(name, type, *shapes)
    x_wide, y_wide = (np.resize(values, 5) for values in (x, y))
    shape = np.broadcast_shapes(*shapes)
    if 0 in shape:
        assert run(model, x, y).shape == shape
    else:
        (want,) = run_peer(binary_case(name, type, (5,), (5,))[0], x_wide, y_wide)
        assert_same(run(model, x, y), np.resize(want, shape))


@pytest.mark.parametrize("activation", ["RELU", "RELU6", "RELU_N1_TO_1"])
@pytest.mark.parametrize("name, type", cases({"ADD SUB MUL DIV": "float32 uint8 int32"}))
def test_fused_activations(name, type, activation):
    assert_matches_peer(*binary_case(name, type, fused_activation_function=activation))


@pytest.mark.parametrize("name", ["ADD", "SUB", "MUL", "DIV"])
def test_infinities_become_the_largest_float(name):
    model = one_operator(name, [tensor((3,)), constant([2.0])], [tensor((3,))])
    assert_matches_peer(model, np.float32([np.inf, -np.inf, np.nan]))


@pytest.mark.parametrize("name", ["ADD", "MUL", "MAXIMUM", "EQUAL"])
def test_int16_without_quantization(name):
    x = tensor((99,), "int16")
    model = one_operator(name, [x, x], [tensor((), "bool") if name == "EQUAL" else x])
    assert_matches_peer(model, *(values // 256 for values in random_inputs(model)))


@pytest.mark.parametrize("by_shifts", [False, True])
@pytest.mark.parametrize("exponents", [(-12, -12), (-15, -12), (-12, -13)])
@pytest.mark.parametrize("name", ["ADD", "SUB"])
def test_int16_scales_that_are_powers_of_two(name, exponents, by_shifts):
    a, b, output = (tensor((999,), "int16", 2.0**exponent) for exponent in (*exponents, -12))
    assert_matches_peer(one_operator(name, [a, b], [output], pot_scale_int16=by_shifts))


@pytest.mark.parametrize("type, zero_point", [("uint8", 128), ("int8", 0)])
def test_mul_from_int16_to_8_bits(type, zero_point):
    x = tensor((20_000,), "int16", 2**-15)
    assert_matches_peer(one_operator("MUL", [x, x], [tensor((), type, 2**-7, zero_point)]))


def test_int16_mul_shows_the_precision_of_the_scale_ratio():
    assert_matches_peer(*binary_case("MUL", "int16", (400, 1), (400,)))


def test_div_of_every_pair_of_bytes():
    model, _, _ = binary_case("DIV", "uint8", (256, 1), (255,))
    every = np.arange(256, dtype=np.uint8)
    assert_matches_peer(model, every[:, None], every[every != 128 - 21])


@pytest.mark.parametrize("_, type", cases({"PRELU": "float32 uint8 int8 int16*"}))
def test_prelu_with_a_slope_per_channel(_, type):
    alpha = typed((1, 7), "int8" if type == "int16" else type, 0.9, 5)
    x = typed((2, 9, 9, 7), type, 3.3, -11)
    assert_matches_peer(one_operator("PRELU", [x, alpha], [typed((), type, 2.9, 4)]))


@pytest.mark.parametrize(
    "name, type, function",
    [
        ("SQUARED_DIFFERENCE", "int16", lambda a, b: (a - b) ** 2),
        ("SQUARED_DIFFERENCE", "uint8", lambda a, b: (a - b) ** 2),
        ("POW", "int16", np.power),
    ],
)
def test_types_without_a_peer_kernel(name, type, function):
    a, b, output = (typed((999,), type, reach) for reach in (2.1, 1.3, 9))
    model = one_operator(name, [a, b], [output])
    x, y = random_inputs(model)
    x = np.maximum(x, 1)
    assert_within_a_step(output, run(model, x, y), function(real(a, x), real(b, y)))


def test_int16_comparisons_heed_the_scales():
    a, b = tensor((3,), "int16", 0.001), tensor((3,), "int16", 0.002)
    model = one_operator("LESS", [a, b], [tensor((3,), "bool")])
    assert run(model, np.int16([3, 4, 5]), np.int16([2, 2, 2])).tolist() == [True, False, False]


@pytest.mark.parametrize("type", ["float32", "int32"])
def test_add_n(type):
    assert_matches_peer(one_operator("ADD_N", [tensor((3, 5), type)] * 4, [tensor((), type)]))


@pytest.mark.parametrize("type", ["float32", "int8", "int64", "bool"])
@pytest.mark.parametrize(
    "name, condition, a, b",
    [
        ("SELECT", (4, 4), (4, 4), (4, 4)),
        ("SELECT", (4,), (4, 3, 4), (4, 3, 4)),
        ("SELECT", (), (4, 2), (4, 2)),
        ("SELECT_V2", (4,), (4, 4), (4, 4)),
        ("SELECT_V2", (5, 1, 1), (3, 1), (4,)),
    ],
)
def test_select(name, condition, a, b, type):
    inputs = [tensor(condition, "bool"), typed(a, type), typed(b, type)]
    assert_matches_peer(one_operator(name, inputs, [typed((), type)]))


@litert_only
def test_int64_floor_mod():
    assert_matches_peer(*binary_case("FLOOR_MOD", "int64"))


@pytest.mark.parametrize(
    "name, type, value, message",
    [
        ("DIV", "int32", 0, "divisor is zero"),
        ("DIV", "uint8", 128, "divisor is zero"),
        ("FLOOR_DIV", "int32", 0, "divisor is zero"),
        ("FLOOR_MOD", "int64", 0, "divisor is zero"),
        ("POW", "int32", -1, "exponent is negative"),
    ],
)
def test_undefined_values_are_refused(name, type, value, message):
    model = one_operator(name, [typed((2,), type)] * 2, [typed((2,), type)])
    with pytest.raises(qrt.InputError, match=message):
        qrt.Executor(model).run(random_array((2,), type), np.array([1, value], type))


BYTE = tensor((2,), "int8", 0.1)


@pytest.mark.parametrize(
    "name, inputs, output, message",
    [
        ("ADD", [tensor((2,)), tensor((3,))], tensor(()), "do not broadcast"),
        ("ADD", [tensor((2,)), BYTE], tensor(()), "inputs must be float32, float32"),
        ("ADD", [tensor((2,))] * 3, tensor(()), "inputs must be float32, float32"),
        ("ADD", [tensor((2,))], tensor(()), "input 1 is missing"),
        ("ADD", [BYTE, BYTE], tensor((), "int8"), "needs one scale"),
        ("DIV", [BYTE, BYTE], tensor((), "int8", 1e-30), "scale is too small"),
        ("MUL", [BYTE, constant(np.int8([1]), 0.0)], BYTE, "needs a positive scale"),
        ("LESS", [BYTE, BYTE], BYTE, "output must be bool"),
        ("SELECT", [tensor((3,), "bool"), *[tensor((2, 3))] * 2], tensor(()), "for each row"),
    ],
)
def test_bad_models_are_refused(name, inputs, output, message):
    model = one_operator(name, inputs, [output])
    with pytest.raises(qrt.ModelError, match=message):
        qrt.Executor(model).run(*random_inputs(model))


@litert_only
def test_sub_to_a_dead_output():
    scale = 7.84e-9  # what the converter gives an int8 tensor that was zero in calibration
    inputs = [tensor((40, 40), "int8", 0.02, 3), tensor((40, 40), "int8", 0.05, -9)]
    assert_matches_peer(one_operator("SUB", inputs, [tensor((40, 40), "int8", scale, -128)]))

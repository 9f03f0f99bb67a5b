import numpy as np
import pytest

import qrt
from tests.kit import (
    PEER,
    assert_matches_peer,
    assert_same,
    constant,
    litert_only,
    one_operator,
    random_array,
    tensor,
)

QUANTIZATIONS = {"uint8": (0.02, 120), "int8": (0.02, -7), "int16": (1e-4, 0)}
NUMBERS = ["float32", "int32", "int64", *QUANTIZATIONS]
TYPES = {
    "MEAN": NUMBERS,
    "SUM": [*NUMBERS, "bool"],
    "REDUCE_PROD": ["float32", "int32", "int64", "int8", "int16", "bool"],
    "REDUCE_MAX": [*NUMBERS, "bool"],
    "REDUCE_MIN": [*NUMBERS, "bool"],
    "REDUCE_ANY": ["bool"],
    "REDUCE_ALL": ["bool"],
}
LAYOUTS = [
    ((2, 3, 3, 17), [1, 2]),
    ((3, 2, 4, 2, 3), [-1, 0, 4]),
    ((5,), [0]),
    ((4, 3), []),
    ((), []),
]


def reduction(name, type, shape, axes, factor=1.0, **options):
    """`factor` is the output's scale over the input's."""
    scale, zero_point = QUANTIZATIONS.get(type, (None, 0))
    x, y = (
        tensor(shape, type, scale, zero_point),
        tensor((), type, scale and scale * factor, zero_point),
    )
    return one_operator(name, [x, constant(np.array(axes, np.int32))], [y], **options)


def run(model, x):
    return qrt.Executor(model).run(x)[0]


@pytest.mark.parametrize(("name", "type"), [(name, t) for name in TYPES for t in TYPES[name]])
def test_reductions(name, type):
    if PEER == "tflite" and name == "SUM" and type in ("int8", "int16"):
        pytest.skip("tflite-runtime 2.14 sums signed values as if they were uint8")
    factor = {"MEAN": 0.7, "SUM": 2.3, "REDUCE_PROD": 3.1}.get(name, 1.0)
    for case, (shape, axes) in enumerate(LAYOUTS):
        assert_matches_peer(reduction(name, type, shape, axes, factor, keep_dims=case % 2 == 0))


@pytest.mark.parametrize("type", QUANTIZATIONS)
@pytest.mark.parametrize("factor", [1.0, 0.05])
def test_global_average_pool(type, factor):
    assert_matches_peer(reduction("MEAN", type, (1, 7, 7, 320), [1, 2], factor, keep_dims=True))


def test_signed_sum_is_right_under_every_profile():
    model, x = reduction("SUM", "int8", (2, 3), [1]), np.int8([[-9, -7, 5], [-100, -100, 0]])
    for numerics in ("tflite", "litert", "onert"):
        assert qrt.Executor(model, numerics=numerics).run(x)[0].tolist() == [3, -128]


def test_axes_can_arrive_at_run_time():
    model = one_operator("SUM", [tensor((2, 3)), tensor((1,), "int32")], [tensor(())])
    assert_matches_peer(model, random_array((2, 3)), np.int32([-1]))


@pytest.mark.parametrize(
    ("name", "type", "expected"),
    [
        ("SUM", "float32", 0),
        ("SUM", "uint8", 120),
        ("MEAN", "float32", np.nan),
        ("MEAN", "int32", 0),
        ("REDUCE_PROD", "int8", 43),
        ("REDUCE_MAX", "int8", -128),
        ("REDUCE_ALL", "bool", True),
    ],
)
def test_nothing_to_reduce(name, type, expected):
    assert_same(
        run(reduction(name, type, (2, 0), [1]), np.ones((2, 0), type)), np.full(2, expected, type)
    )


@pytest.mark.parametrize("name", ["REDUCE_MAX", "REDUCE_MIN"])
def test_extremes_pass_over_nan(name):
    x = np.float32([[np.nan, 1, 2], [3, np.nan, -np.inf], [-np.inf] * 3])
    assert_matches_peer(reduction(name, "float32", x.shape, [1]), x)


@pytest.mark.parametrize("name", ["ARG_MAX", "ARG_MIN"])
@pytest.mark.parametrize("type", ["float32", "uint8", "int8", "int32", "bool"])
@pytest.mark.parametrize(("axis", "index"), [(0, "int32"), (-1, "int64")])
def test_arg_extremes(name, type, axis, index):
    inputs = [tensor((40, 2, 70), type), constant([axis])]
    assert_matches_peer(one_operator(name, inputs, [tensor((), index)], output_type=index.upper()))


def test_arg_max_passes_over_nan():
    model = one_operator("ARG_MAX", [tensor((2, 3)), constant(1)], [tensor((), "int32")])
    assert run(model, np.float32([[np.nan, 1, 2], [np.nan] * 3])).tolist() == [2, 0]


@litert_only
@pytest.mark.parametrize("type", ["float32", "int32", "int64"])
@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_cumsum(type, exclusive, reverse):
    x = tensor((3, 5, 2), type)
    assert_matches_peer(
        one_operator("CUMSUM", [x, constant(-2)], [x], exclusive=exclusive, reverse=reverse)
    )


@pytest.mark.parametrize(
    ("name", "axes", "factor", "message"),
    [
        ("MEAN", [2], 1.0, "axis 2 is outside"),
        ("SUM", [0], 1e-12, "scale is too small"),
        ("REDUCE_MAX", [0], 2.0, "same scale"),
        ("ARG_MAX", [0, 1], 1.0, "needs 1 value"),
    ],
)
def test_refusals(name, axes, factor, message):
    with pytest.raises(qrt.Error, match=message):
        run(reduction(name, "int8", (2, 3), axes, factor), np.ones((2, 3), np.int8))

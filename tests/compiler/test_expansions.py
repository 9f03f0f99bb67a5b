"""Code for a 32-bit architecture that lacks most instructions, but compiled for this processor."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest

import qrt
from qrt.bundle.target import ARCHITECTURES
from qrt.compiler.ir import kernel
from tests.compiler.harness import assert_native
from tests.compiler.layouts import assert_matches_numpy, random_sample
from tests.compiler.sized_operators import FAMILIES
from tests.kit import GraphBuilder, constant, random_array, tensor
from tests.kit.platforms import needs_jit

pytestmark = needs_jit


class Case(NamedTuple):
    model: object
    inputs: list[np.ndarray]
    tolerance: float = 0


def with_neighbours(numbers, dtype):
    x = np.array([*numbers, *(-n for n in numbers)], dtype)
    if x.dtype.kind == "i":
        return np.concatenate([x, x + 1, x - 1])
    return np.concatenate([x, *(np.nextafter(x, dtype(end)) for end in (np.inf, -np.inf))])


FLOATS = with_neighbours(
    [0, 1e-40, 2.0**-126, 0.5, 1, 2.5, 2.0**23, 2.0**31, 2.0**32, 3e15, 2.0**63, np.inf, np.nan],
    np.float32,
)


def integers(dtype):
    """The last is halfway between two float32, so its neighbours show a double rounding."""
    bits = 8 * np.dtype(dtype).itemsize
    powers = [2**n for n in (3, 24, 31, 32, 53) if n < bits - 1]
    large = [2 ** (bits - 1) - 1, 2 ** (bits - 3) + 2 ** (bits - 27)]
    return with_neighbours([0, 7, 1000003, *powers, *large], dtype)


def case(operators, *inputs, tolerance=0):
    """Each operator is a name, its result's type, and any constant operands after the inputs."""
    graph = GraphBuilder()
    given = [graph.input(tensor(x.shape, x.dtype.name)) for x in inputs]
    results = [
        graph.operator(name, [*given, *constants], tensor((), type))
        for name, type, *constants in operators
    ]
    return Case(graph.model(*results), [*inputs], tolerance)


def divisions(type):
    x, operators = integers(type), [(name, type) for name in ("FLOOR_DIV", "FLOOR_MOD")]
    by_constants = [
        (*a, constant([b], type=type)) for a, b in itertools.product(operators, (1, 8, 1000))
    ]
    return {
        f"divide_{type}": case(operators, x[:, None], x[x != 0]),
        f"divide_{type}_by_constants": case(by_constants, x),
    }


COMPARISONS = "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", "EQUAL", "NOT_EQUAL"
DENORMALS = np.random.default_rng(0).integers(-99, 99, (5, 37)) * np.float32(1e-42)
CASES = {
    **divisions("int32"),
    **divisions("int64"),
    "round": case([(name, "float32") for name in ("FLOOR", "CEIL", "ROUND", "SIGN")], FLOATS),
    "floor_divide": case([("FLOOR_DIV", "float32")], FLOATS[:, None], FLOATS[FLOATS != 0]),
    "cast_floats": case([("CAST", type) for type in ("int64", "int32", "bool")], FLOATS),
    "cast_int64": case([("CAST", "float32")], integers("int64")),
    "compare": case([(name, "bool") for name in COMPARISONS], FLOATS[:, None], FLOATS),
    "compare_with_zero": case([(name, "bool", constant([0.0])) for name in COMPARISONS], FLOATS),
    "arg_max": case([("ARG_MAX", "int64", constant([1]))], DENORMALS.astype(np.float32)),
    "square_root": case([("SQRT", "float32"), ("RSQRT", "float32")], FLOATS),
    "log": case([("LOG", "float32")], FLOATS, tolerance=1e-6),
}


@pytest.fixture(autouse=True)
def as_on_armv7(monkeypatch):
    bare = {
        name: ARCHITECTURES["armv7"]._replace(triple=x.triple) for name, x in ARCHITECTURES.items()
    }
    monkeypatch.setattr(kernel, "ARCHITECTURES", bare)
    monkeypatch.setattr(qrt.limits, "cache_bytes", 0)


@pytest.mark.parametrize("name", CASES)
def test_special_values(name):
    model, inputs, tolerance = CASES[name]
    assert_native(model, *inputs, tolerance=tolerance)


def test_square_roots_without_an_instruction_are_rounded_as_with_one(monkeypatch):
    """COMPLEX_ABS takes its root in float64."""
    soft = {name: x._replace(float_bits=0) for name, x in kernel.ARCHITECTURES.items()}
    monkeypatch.setattr(kernel, "ARCHITECTURES", soft)
    any_bits = np.random.default_rng(0).integers(0, 2**32, 20000, np.uint32).view(np.float32)
    x = np.concatenate([any_bits, FLOATS, DENORMALS.ravel()], dtype=np.float32)
    z = random_array((5000,), "complex64") * np.logspace(-37, 37, 5000, dtype=np.float32)
    assert_native(case([("SQRT", "float32")], x).model, x, tolerance=0)
    (got,) = qrt.Executor(case([("COMPLEX_ABS", "float32")], z).model).run(z)
    np.testing.assert_array_equal(got, np.abs(z.astype(np.complex128)).astype(np.float32))


@pytest.mark.parametrize("kind", [make.__name__ for make in FAMILIES])
def test_random_layouts_with_32_bit_indices(kind):
    assert_matches_numpy(random_sample(kind, 2))

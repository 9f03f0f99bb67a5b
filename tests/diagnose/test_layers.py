import pytest

from qrt.diagnose.layers import quantizes_its_own_results
from qrt.format import load
from tests.kit import constant, one_operator, random_array, tensor
from tests.kit.recurrent import lstm
from tests.runtime import models

WEIGHTS = constant(random_array((2, 2), "int8"), 0.01)


def product(body, x):
    return body.operator("FULLY_CONNECTED", [x, WEIGHTS, None], tensor((1, 2)))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (lambda: lstm("hybrid"), True),
        (lambda: models.counted_loop(product), True),
        (lambda: lstm("float32"), False),
        (lambda: lstm("int8"), False),
        (lambda: models.counted_loop(models.doubled), False),
        (
            lambda: one_operator("FULLY_CONNECTED", [tensor((1, 2)), WEIGHTS], [tensor((1, 2))]),
            False,
        ),
    ],
)
def test_only_dynamic_range_recurrences_quantize_their_own_results(content, expected):
    model = load(content())
    graph = model.graphs[0]
    assert quantizes_its_own_results(model, graph, graph.operators[0]) == expected

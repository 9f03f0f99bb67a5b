import pytest

from tests.compiler.harness import assert_native
from tests.kit import GraphBuilder, tensor

pytestmark = pytest.mark.usefixtures("vector_width")


@pytest.mark.parametrize(("scale", "beta"), [(2e-4, 1.0), (1e-7, 1.0), (0.3, -1.5)])
def test_rows_of_any_length(scale, beta):
    graph = GraphBuilder()
    outputs = [
        graph.operator(
            "SOFTMAX", [tensor(shape, "int16", scale)], tensor((), "int16", 2**-15), beta=beta
        )
        for shape in [(3, 1), (17, 33), (1, 70_000)]
    ]
    assert_native(graph.model(*outputs))

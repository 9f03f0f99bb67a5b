import numpy as np
import pytest

from qrt.diagnose.compare import Difference
from qrt.diagnose.peer.faults import known_faults
from tests.kit import GraphBuilder, constant, tensor

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("ours", "theirs", "dtype", "differing", "largest"),
    [
        ([-128, 5], [127, 5], "int8", 1, 255),
        ([2**62 + 1], [2**62], "int64", 1, 1),
        ([-(2**63)], [2**63 - 1], "int64", 1, 2**64),
        ([100, 0.5], [100, 0], "float32", 0, 0.5),
        ([100, 2], [100, 0], "float32", 1, 2),
        ([NAN, INF], [NAN, INF], "float32", 0, 0),
        ([NAN, 1, 5], [1, INF, 1], "float32", 3, INF),
        ([1j], [0], "complex64", 1, 1),
        ([True, False], [True, True], "bool", 1, 1),
        ([b"a", b"b"], [b"a", b"c"], object, 1, 1),
        ([], [1], "int32", 1, INF),
        (3, 4, "uint8", 1, 1),
    ],
)
def test_difference(ours, theirs, dtype, differing, largest):
    found = Difference()
    assert found.add(np.array(ours, dtype), np.array(theirs, dtype), 0.01) == bool(differing)
    assert (found.differing, found.largest) == (differing, largest)


@pytest.mark.parametrize(
    ("shape", "scales", "peer", "is_known"),
    [
        ((1, 3, 4), [1, 2], "tflite", True),
        ((1, 3, 4), [1, 2], "litert", False),
        ((1, 3, 4), [1], "tflite", False),
        ((3, 4), [1, 2], "tflite", False),
    ],
)
def test_a_fault_is_known_only_where_it_applies(shape, scales, peer, is_known):
    builder = GraphBuilder()
    inputs = [tensor(shape, "int8", 1), constant(np.ones((2, 4), np.int8), scales), None]
    output = tensor((*shape[:-1], 2), "int8", 1)
    graph = builder.build(builder.operator("FULLY_CONNECTED", inputs, output))
    assert bool(known_faults(graph, graph.operators[0], peer, "reference")) == is_known

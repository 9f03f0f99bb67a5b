"""Build small models, and hold qrt's results against a real peer's.

assert_matches_peer(one_operator("ABS", [tensor((2, 3))], [tensor((2, 3))]))
"""

from qrt.format.writer import write_flatbuffer, write_model
from tests.kit.builder import (
    GraphBuilder,
    blockwise,
    constant,
    model_of,
    one_operator,
    sparse,
    tensor,
    variable,
)
from tests.kit.oracle import (
    PEER,
    assert_matches_peer,
    assert_same,
    litert_only,
    needs_peer,
    peer_interpreter,
    random_array,
    random_inputs,
    run_peer,
)

__all__ = [
    "PEER",
    "GraphBuilder",
    "assert_matches_peer",
    "assert_same",
    "blockwise",
    "constant",
    "litert_only",
    "model_of",
    "needs_peer",
    "one_operator",
    "peer_interpreter",
    "random_array",
    "random_inputs",
    "run_peer",
    "sparse",
    "tensor",
    "variable",
    "write_flatbuffer",
    "write_model",
]

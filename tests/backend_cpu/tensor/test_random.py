import pickle

import numpy as np
import pytest

import qrt
from tests.backend_cpu.movement import build, check, refuses
from tests.kit import GraphBuilder, assert_same, constant, litert_only, peer_interpreter, tensor

LOGITS = np.float32([[0, 1, -np.inf, 2], [np.nan, 5, 5, 4]])


@pytest.mark.parametrize("seeds", [{"seed": 7, "seed2": 0}, {"seed": -3, "seed2": 2**40 + 5}])
@pytest.mark.parametrize(
    ("name", "inputs", "out"),
    [
        ("RANDOM_UNIFORM", [[3, 5]], "float32"),
        ("RANDOM_STANDARD_NORMAL", [[3, 6]], "float32"),
        ("MULTINOMIAL", [LOGITS, 21], "int32"),
        ("MULTINOMIAL", [LOGITS, 8], "int64"),
    ],
)
def test_seeded_runs_follow_the_peers(name, inputs, out, seeds):
    model, fed = build(name, *inputs, out=out, **seeds)
    executor, peer = qrt.Executor(model), peer_interpreter(model)
    peer.allocate_tensors()
    for _ in range(3):
        for detail, array in zip(peer.get_input_details(), fed):
            peer.set_tensor(detail["index"], array)
        peer.invoke()
        assert_same(executor.run(*fed)[0], peer.get_tensor(peer.get_output_details()[0]["index"]))


def test_unseeded_streams_differ_and_can_be_pickled():
    model, _ = build("RANDOM_STANDARD_NORMAL", [7], out="float32")
    executor = qrt.Executor(model)
    assert executor.run()[0].tolist() != qrt.Executor(model).run()[0].tolist()
    assert pickle.loads(pickle.dumps(executor)).run()[0].tolist() == executor.run()[0].tolist()


def test_operators_that_look_alike_have_their_own_streams():
    graph = GraphBuilder()
    draws = [
        graph.operator("RANDOM_UNIFORM", [constant([5])], tensor((5,), name="same"), seed=7)
        for _ in range(2)
    ]
    assert_same(*qrt.Executor(graph.model(*draws)).run())


def test_streams_are_saved_and_reset_with_the_state():
    model, _ = build("RANDOM_UNIFORM", [7], out="float32", seed=7)
    executor, other = qrt.Executor(model), qrt.Executor(model)
    first = executor.run()[0]
    other.load_state(executor.save_state())
    assert first.tolist() != other.run()[0].tolist() == executor.run()[0].tolist()
    executor.reset_state()
    assert_same(executor.run()[0], first)


@litert_only
@pytest.mark.parametrize("type", ["uint32", "int64"])
@pytest.mark.parametrize(("algorithm", "size"), [("DEFAULT", 2), ("PHILOX", 3), ("THREEFRY", 2)])
def test_bit_generator(algorithm, size, type):
    state = np.array([2**63 + 12345, 2**32 - 2, 99][:size], np.uint64)
    out = [tensor((size,), "uint64"), tensor((3, 5), type)]
    check("STABLEHLO_RNG_BIT_GENERATOR", state, out=out, algorithm=algorithm)


def test_refusals():
    refuses("negative", "MULTINOMIAL", LOGITS, -1, out="int32")
    refuses("one class", "MULTINOMIAL", tensor((2, 0)), 1, out="int32")
    refuses("not supported", "RANDOM_UNIFORM", [2], out="int32")

import math
import os

import pytest

from qrt.diagnose import bench
from qrt.diagnose.peer import Peer
from tests.kit import PEER, needs_peer, one_operator, tensor

MODELS = "models/digits_int8.tflite", "models/digits_float32.tflite"


@needs_peer
def test_ratios_come_from_turns_and_have_a_geometric_mean(qrt, monkeypatch):
    # Each round is qrt, XNNPACK and the reference. The machine is slow in the second.
    rounds = [[1, 2, 10], [3, 6, 30], [1, 2, 10]] + [[4, 2, 10]] * 3
    turns = (float(seconds) for one in rounds for seconds in one)
    monkeypatch.setattr(bench, "burst", lambda call: next(turns))
    monkeypatch.setattr(Peer, "time", lambda peer: next(turns))
    found = qrt("bench", *MODELS, "--reference", "--rounds", 3, "--json").json
    assert found["models"][0]["seconds"] == 1
    assert found["models"][0]["peers"] == {
        "xnnpack": {
            "kernels": "xnnpack" if PEER == "litert" else "optimized",
            "seconds": 2,
            "ratio": 0.5,
        },
        "reference": {"kernels": "reference", "seconds": 10, "ratio": 0.1},
    }
    assert found["mean_ratios"] == pytest.approx({"xnnpack": 1, "reference": 0.2})


@needs_peer
@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="this system cannot pin a process")
@pytest.mark.parametrize("threads", [1, 2])
def test_one_thread_shares_its_core_with_the_peer(qrt, monkeypatch, threads):
    allowed, seen = os.sched_getaffinity(0), []

    def turn(pid):
        seen.append(os.sched_getaffinity(pid))
        return 1.0

    monkeypatch.setattr(bench, "burst", lambda call: turn(0))
    monkeypatch.setattr(Peer, "time", lambda peer: turn(peer._process.child.pid))
    qrt("bench", MODELS[0], "--threads", threads, "--rounds", 1)
    assert seen == [{min(allowed)} if threads == 1 else allowed] * 2
    assert os.sched_getaffinity(0) == allowed


@needs_peer
def test_a_real_peer_is_timed_on_a_users_input(qrt):
    arguments = "--input", "models/digits_sample.png", "--threads", 2, "--rounds", 1, "--no-jit"
    found = qrt("bench", MODELS[0], *arguments, "--json").json
    (timing,) = found["models"]
    peer = timing["peers"]["xnnpack"]
    assert (found["threads"], found["isa"]) == (2, None)
    assert math.isclose(peer["ratio"], timing["seconds"] / peer["seconds"])


@needs_peer
def test_a_model_that_the_peer_refuses_is_left_out_of_the_mean(qrt, saved):
    only_qrt = one_operator(
        "SQUARED_DIFFERENCE", [tensor((4,), "int16", 0.1)] * 2, [tensor((4,), "int16", 9)]
    )
    finished = qrt("bench", saved(only_qrt), MODELS[0], "--rounds", 1, "--json")
    refused, timed = finished.json["models"]
    assert "warning: model.tflite, xnnpack: the peer" in finished.err
    assert (refused["peers"], list(refused["failures"])) == ({}, ["xnnpack"])
    assert finished.json["mean_ratios"]["xnnpack"] == pytest.approx(
        timed["peers"]["xnnpack"]["ratio"]
    )


def test_without_a_peer_qrt_is_timed_alone(qrt, no_peer):
    finished = qrt("bench", MODELS[0], "--rounds", 1)
    assert (finished.status, finished.out.splitlines()[1].split()) == (0, ["model", "qrt", "ms"])
    assert qrt("bench", MODELS[0], "--reference").status == 1


def test_a_missing_model_is_found_before_any_is_timed(qrt, monkeypatch):
    monkeypatch.setattr(bench, "burst", lambda call: pytest.fail("it timed a model"))
    assert "error: missing.tflite" in qrt("bench", MODELS[0], "missing.tflite").err


@pytest.mark.parametrize(("signature", "warns"), [((-1, 1), False), ((1, -1), True)])
def test_a_free_size_that_random_inputs_leave_at_one_is_mentioned(
    qrt, saved, no_peer, signature, warns
):
    x = tensor((1, 1), signature=signature)
    finished = qrt("bench", saved(one_operator("ABS", [x], [x])), "--no-jit", "--rounds=1")
    assert (finished.status, "free dimensions" in finished.err) == (0, warns)

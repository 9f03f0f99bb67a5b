"""`--precision half` in the commands. Its arithmetic is tested with the compiler."""

import pytest

from tests.compiler.networks import Network
from tests.kit.planning import AVAILABLE
from tests.kit.platforms import needs_jit

HALF = "--precision", "half"
DOT = AVAILABLE[0].half_dot if AVAILABLE else None


@pytest.fixture
def model(saved):
    net = Network("float32")
    return saved(net.model(net.dense(net.dense(net.input(1, 8), 128), 16)))


@pytest.mark.skipif(not DOT, reason="this processor has no half dot product")
def test_commands_name_the_format_and_what_it_costs(qrt, model):
    name = DOT.half.value
    report = qrt("compare", model, *HALF, "--json").json
    assert (report["half"], report["runs"]) == (name, 10)
    assert 45 < report["outputs"][0]["snr"] < 80
    assert f"{name} against float32, 10 runs" in qrt("compare", model, *HALF).out
    assert qrt("inspect", model, *HALF, "--json").json["half"] == name
    assert qrt("inspect", model, *HALF, "--plan").out.count(f"Matmul in {name}") == 1
    assert f", {name}, 1 thread" in qrt("bench", model, *HALF, "--rounds", 1).out


@pytest.mark.skipif(not DOT, reason="this processor has no half dot product")
def test_the_floor_of_a_half_product_has_its_own_rate_and_half_the_bytes(qrt, model):
    found = qrt("profile", model, *HALF, "--runs", 1, "--json").json
    assert list(found["peak_multiply_adds_per_second"]) == ["float32", DOT.half.value]
    first, second = (layer["traffic_bytes"] for layer in found["layers"])
    assert (first, second) == (4 * (8 + 8 * 128 + 128 + 128), 2 * (128 + 128 * 16 + 16 + 16))


@pytest.mark.parametrize("command", ["compare", "inspect", "bench --rounds 1"])
def test_commands_say_where_it_stays_float32(qrt, model, command):
    done = qrt(*command.split(), model, *HALF, "--no-jit")
    assert done.status == 0 and "every product stays float32" in done.err


def test_a_comparison_with_float32_takes_no_peer(qrt, model):
    done = qrt("compare", model, *HALF, "--kernels", "xnnpack")
    assert done.status == 1 and "--kernels is for a peer" in done.err


@needs_jit
def test_a_precompiled_file_serves_only_its_precisions(qrt, model, tmp_path):
    file = tmp_path / "model.qrtc"
    plans = qrt("compile", model, *HALF, "-o", file, "--json").json["plans"]
    assert {plan["precision"] for plan in plans} == {"half"}
    assert "has no plan" not in qrt("inspect", model, *HALF, "--compiled", file).err
    assert "no plan for the precision 'float32'" in qrt("inspect", model, "--compiled", file).err

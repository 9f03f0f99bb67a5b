import numpy as np
import pytest

from tests.compiler.networks import Network
from tests.kit import GraphBuilder, constant, one_operator, random_array, tensor
from tests.kit.micro import needs_micro
from tests.kit.quantizing import mlp
from tests.runtime import models
from tests.runtime.models import counted_loop, doubled

INT8 = "models/digits_int8.tflite"


def test_the_demo(qrt):
    found = qrt("inspect", INT8, "--json").json
    weights, biases = 16 * 9 + 32 * 9 * 16 + 10 * 512, 16 + 32 + 10
    assert found["weight_bytes"] == weights + 4 * biases + 8  # and RESHAPE's shape
    assert found["multiply_adds"] == 64 * 16 * 9 + 16 * 32 * 9 * 16 + 10 * 512
    assert found["arena_bytes"] >= 8 * 8 * 16
    assert found["operators"] == {"CONV_2D": 2, "RESHAPE": 1, "FULLY_CONNECTED": 1, "SOFTMAX": 1}
    assert found["outputs"][0]["quantization"]["scales"] == [1 / 256]
    assert found["signatures"] == {"serving_default": {"inputs": ["image"], "outputs": ["scores"]}}
    assert (found["labels"]["3"], found["metadata"]["inputs.0.mean"]) == ("three", [127.5])
    assert (found["has_state"], found["unsupported"]) == (False, [])
    assert "73,728  conv2" in qrt("inspect", INT8, "--layers").out


def test_state_and_signatures(qrt, saved):
    model = saved(models.accumulator())
    assert "kept between runs" in qrt("inspect", model).out
    assert qrt("inspect", model, "--signature", "peek", "--json").json["inputs"] == []
    assert "no signature 'x'" in qrt("inspect", model, "--signature", "x").err


def test_a_model_that_cannot_run_is_still_shown(qrt, saved):
    graph = GraphBuilder()
    x = graph.operator("Mystery", [tensor((4,), "int8", 0.5)], tensor((4,), "int8", 0.5))
    model = saved(graph.model(graph.operator("QUANTIZE", [x], tensor((4,), "uint8", 2, 128))))
    found = qrt("inspect", model, "--json").json
    assert (found["unsupported"], found["arena_bytes"]) == (["Mystery(int8)"], None)
    assert "unsupported operators: Mystery" in qrt("inspect", model, "--layer", 0).out
    assert qrt("inspect", model, "--layer", 1, "--json").json["params"]


def test_a_placeholder_shape_is_a_warning(qrt, saved):
    ends = [tensor((1, 1), signature=(1, -1)), constant([2, -1])], [tensor((2, 1))]
    finished = qrt("inspect", saved(one_operator("RESHAPE", *ends)))
    assert (finished.status, "float32[1, -1]" in finished.out) == (0, True)
    assert "warning: it cannot run at the file's own input shapes" in finished.err


def test_narrow_weights_count_at_their_width(qrt, saved):
    weights = constant(random_array((4, 8), "int8") // 32, 0.1, type="int4")
    ends = [tensor((1, 8), "int8", 1), weights, None], [tensor((1, 4), "int8", 1)]
    found = qrt("inspect", saved(one_operator("FULLY_CONNECTED", *ends)), "--json").json
    assert found["weight_bytes"] == 16


def test_multipliers_and_shifts_give_the_scales_back(qrt):
    layer = qrt("inspect", INT8, "--layer", 1, "--json").json
    x, weights, _, y = (
        np.array(t["quantization"]["scales"]) for t in layer["inputs"] + layer["outputs"]
    )
    params = {name.rpartition(".")[2]: value for name, value in layer["params"].items()}
    factors = np.ldexp(params["multiplier"], np.array(params["shift"]) - 31)
    assert factors == pytest.approx(x * weights / y, rel=1e-8)
    assert (params["low"], params["high"]) == (-128, 127)


def test_the_profile_decides_the_rounding(qrt):
    assert "FLOAT64" in qrt("inspect", INT8, "--layer", 3, "--numerics", "litert").out


def test_a_table_is_shown_whole(qrt, saved):
    ends = [tensor((4,), "int8", 1 / 32)], [tensor((4,), "int8", 1 / 128)]
    model = saved(one_operator("TANH", *ends))
    params = qrt("inspect", model, "--layer", 0, "--json").json["params"]
    (table,) = (value for value in params.values() if np.size(value) == 256)
    exact = np.rint(np.tanh(np.arange(-128, 128) / 32) * 128).clip(max=127)
    assert sorted(table) == exact.tolist()
    assert "..." not in qrt("inspect", model, "--layer", 0).out


def test_a_layer_that_is_not_there(qrt):
    assert "there is no layer 5" in qrt("inspect", INT8, "--layer", 5).err


def test_the_plan_shows_fusions_jumps_and_buffers(qrt, saved):
    pytest.importorskip("llvmlite")
    net = Network("float32")
    fused = saved(net.model(net.elementwise("TANH", net.dense(net.input(3, 9), 5))))
    plan = qrt("inspect", fused, "--plan", "--json").json
    (step,) = plan["steps"]
    assert (step["kind"], step["operators"]) == ("Matmul", ["FULLY_CONNECTED", "TANH"])
    assert [
        (plan["buffers"][at]["space"], plan["buffers"][at]["bytes"]) for at in step["writes"]
    ] == [("arena", 60)]
    assert "Jump to" in qrt("inspect", saved(counted_loop(doubled), "loop.tflite"), "--plan").out
    assert "NumPy" in qrt("inspect", fused, "--plan", "--no-jit").out


@needs_micro
def test_micro_gets_the_least_arena_that_it_accepts(qrt, saved):
    runtime = pytest.importorskip("tflite_micro").runtime
    model = mlp(*[8] * 30)  # Planning so many tensors takes more than they do.
    found = qrt("inspect", saved(model), "--numerics", "micro", "--no-jit", "--json").json
    assert found["micro"]["resolver"] == ["AddFullyConnected"]
    assert found["micro"]["arena_bytes"] == found["arena_bytes"]
    runtime.Interpreter.from_bytes(model, arena_size=found["arena_bytes"]).invoke()
    with pytest.raises(RuntimeError):
        runtime.Interpreter.from_bytes(model, arena_size=found["arena_bytes"] - 16)


def test_without_its_wheel_no_other_arena_stands_in_for_micro_s(qrt, monkeypatch):
    monkeypatch.setattr("qrt.diagnose.peer.PACKAGES", {"micro": "a_peer_that_is_not_installed"})
    finished = qrt("inspect", "models/digits_int8.tflite", "--numerics", "micro", "--no-jit")
    assert [line.split() for line in finished.out.splitlines() if "arena" in line] == [
        ["arena", "unknown"]
    ]
    assert "Resolver<4> resolver;" in finished.out and "resolver.AddConv2D();" in finished.out
    assert finished.status == 0 and "pip install tflite-micro" in finished.err

"""By default, a dynamic-range product is at least as close to the float one as in XNNPACK."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import qrt
from qrt.cli import main
from qrt.format import load
from qrt.graph.dynamic_range import has_dynamic_range
from qrt.interpreter import Interpreter, OpResolverType
from qrt.interpreter.compiled_model import CompiledModel, CpuKernelMode, CpuOptions, Options
from tests.backend_cpu.nn.test_convolution import conv, depthwise, transposed
from tests.backend_cpu.nn.test_matmul import dense, matmul
from tests.compiler.harness import assert_native, assert_native_on
from tests.compiler.test_hybrid_matmul import weights_of
from tests.kit import (
    GraphBuilder,
    assert_same,
    constant,
    litert_only,
    one_operator,
    random_array,
    random_inputs,
    tensor,
    write_model,
)
from tests.kit.platforms import needs_jit
from tests.kit.products import KINDS, assert_refused

PER_TENSOR, PER_CHANNEL, INT4 = (KINDS[f"hybrid{x}"] for x in ("", "-per-channel", "-int4"))
IMAGES, ONE_CHANNEL = (2, 6, 6, 16), (2, 6, 6, 1)

AS_XNNPACK = {
    "dense": dense(PER_TENSOR, (9, 37), (20, 37)),
    "dense by channel": dense(PER_CHANNEL, (2, 5, 64), (20, 64), keep_num_dims=True),
    "dense int4": dense(INT4, (9, 70), (20, 70)),
    "matmul": matmul(PER_TENSOR, (2, 9, 48), (48, 20)),
    "matmul adjoint": matmul(PER_CHANNEL, (2, 48, 9), (2, 20, 48), adj_x=True, adj_y=True),
    "conv": conv(PER_TENSOR, IMAGES, (8, 3, 3, 16)),
    "pointwise": conv(PER_CHANNEL, IMAGES, (8, 1, 1, 16)),
    "pointwise by tensor": conv(PER_TENSOR, IMAGES, (8, 1, 1, 16)),
    "strided": conv(PER_TENSOR, IMAGES, (8, 1, 1, 16), stride=(2, 2)),
    "grouped": conv(PER_CHANNEL, IMAGES, (8, 1, 1, 8)),
    "transposed": transposed(PER_CHANNEL, IMAGES, (8, 2, 2, 16), (2, 12, 12, 8), stride=(2, 2)),
}
IN_FLOATS = {
    "depthwise": depthwise(PER_CHANNEL, IMAGES, (1, 3, 3, 32)),
    "depthwise as groups": conv(PER_CHANNEL, IMAGES, (16, 3, 3, 1)),
    "pointwise on one channel": conv(PER_TENSOR, ONE_CHANNEL, (8, 1, 1, 1)),
    "depthwise on one pixel": depthwise(PER_CHANNEL, ONE_CHANNEL, (1, 1, 1, 4)),
}
MODELS = AS_XNNPACK | IN_FLOATS


def uneven_input(model, shape=None):
    """Lopsided rows of very unlike size, on which a coarse quantization shows."""
    x = random_inputs(model)[0] if shape is None else random_array(shape)
    return (x + 1) * np.exp(random_array((*x.shape[:-1], 1), seed=1))


def with_tensors(model, change):
    loaded = load(model)
    (graph,) = loaded.graphs
    tensors = tuple(change(at, x, graph) for at, x in enumerate(graph.tensors))
    return write_model(replace(loaded, graphs=(replace(graph, tensors=tensors),)))


def dequantized(at, x, graph):
    if x.quantization is None:
        return x
    scales = x.quantization.scales.reshape(-1, *[1] * (len(x.shape) - 1 - x.quantization.axis))
    data = x.data * scales
    return replace(x, type="float32", dtype=data.dtype, data=data, quantization=None)


def invoked(interpreter, x):
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


@litert_only
@pytest.mark.parametrize("name", AS_XNNPACK)
def test_inputs_are_quantized_as_by_xnnpack(name):
    from ai_edge_litert import interpreter as litert

    x = uneven_input(MODELS[name])
    got = qrt.Executor(MODELS[name], jit=False).run(x)[0]
    # XNNPACK takes only the operators whose output has its shape in the file.
    shaped = with_tensors(
        MODELS[name], lambda at, y, graph: replace(y, shape=got.shape) if at in graph.outputs else y
    )
    peer = litert.Interpreter(model_content=shaped)
    assert_same(got, invoked(peer, x))
    assert peer._get_ops_details()[-1]["op_name"] == "DELEGATE"


@pytest.mark.parametrize("name", IN_FLOATS)
def test_short_sums_keep_their_float_input(name):
    x = uneven_input(MODELS[name])
    twin = with_tensors(MODELS[name], dequantized)
    assert has_dynamic_range(load(MODELS[name])) and not has_dynamic_range(load(twin))
    assert_same(*(qrt.Executor(model, jit=False).run(x)[0] for model in (MODELS[name], twin)))


@needs_jit
@pytest.mark.parametrize("name", MODELS)
def test_it_is_native(name):
    assert_native(MODELS[name], uneven_input(MODELS[name]), numerics="default")


@needs_jit
@pytest.mark.parametrize("name", ["pointwise", "depthwise", "pointwise on one channel"])
def test_it_is_native_on_pictures_of_changing_size(name):
    channels = random_inputs(MODELS[name])[0].shape[-1]
    sizes = (2, 6, 6), (2, 5, 9), (2, 17, 3), (2, 1, 1), (2, 20, 13), (2, 4, 16)
    runs = [[uneven_input(MODELS[name], (*size, channels))] for size in sizes]
    assert_native_on(MODELS[name], runs)


def test_every_way_to_run_a_model_has_the_default_and_can_name_a_reference():
    model = MODELS["dense"]
    x = uneven_input(model)
    fine, coarse = (
        qrt.Executor(model, numerics=name, jit=False).run(x)[0] for name in ("default", "tflite")
    )
    assert not np.allclose(fine, coarse)

    def drop_in(resolver, **options):
        options |= {"experimental_op_resolver_type": OpResolverType[resolver], "jit": False}
        return invoked(Interpreter(model_content=model, **options), x)

    assert_same(drop_in("AUTO"), fine)
    assert_same(drop_in("BUILTIN"), fine)
    assert_same(drop_in("BUILTIN_REF", numerics="default"), fine)
    assert_same(drop_in("BUILTIN_REF"), coarse)
    assert_same(drop_in("BUILTIN_WITHOUT_DEFAULT_DELEGATES"), coarse)
    assert_same(drop_in("AUTO", numerics="tflite"), coarse)

    for mode, want in (None, fine), (CpuKernelMode.REFERENCE, coarse):
        options = Options(cpu_options=CpuOptions(kernel_mode=mode))
        compiled = CompiledModel.from_buffer(model, options=options, jit=False)
        inputs, outputs = compiled.create_input_buffers(0), compiled.create_output_buffers(0)
        inputs[0].write(x)
        compiled.run_by_index(0, inputs, outputs)
        assert_same(outputs[0].read(want.size, np.float32), want.ravel())

    for options, want in ({}, fine), ({"numerics": "tflite"}, coarse):
        pickled = pickle.dumps(qrt.Executor(model, jit=False, **options))
        assert_same(pickle.loads(pickled).run(x)[0], want)


@pytest.mark.parametrize("numerics", [None, "tflite"])
def test_a_command_has_the_default_and_can_name_a_reference(numerics, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = MODELS["dense"]
    x = uneven_input(model)
    (tmp_path / "model.tflite").write_bytes(model)
    np.save("x.npy", x)
    flags = ["--numerics", numerics] if numerics else []
    assert main(["run", "model.tflite", "x.npy", "-o", "y.npy", "--no-jit", *flags]) == 0
    want = qrt.Executor(model, numerics=numerics or "default", jit=False).run(x)[0]
    assert_same(np.load("y.npy"), want)


def test_weights_with_zero_points_are_not_taken_as_symmetric():
    weights = constant(weights_of("int8", 4, 8).data, 0.01, 5)
    model = one_operator("FULLY_CONNECTED", [tensor((2, 8)), weights, None], [tensor(())])
    assert_refused(model, "have zero points.*symmetrically")


def through_a_view(model, kind):
    """The same operator, whose input is a view of a larger one."""
    (loaded,) = load(model).graphs
    (operator,), (fed,) = loaded.operators, loaded.inputs
    shape, graph = loaded.tensors[fed].shape, GraphBuilder()
    rank = len(shape)
    if kind == "transposed":
        name, operands = "TRANSPOSE", [tensor(shape[::-1]), constant([*range(rank)][::-1])]
    elif kind in ("same rows", "same columns"):
        source = (*shape[:-2], 1, shape[-1]) if kind == "same rows" else (*shape[:-1], 1)
        name, operands = "BROADCAST_TO", [tensor(source), constant(list(shape))]
    else:
        doubled = [2 * size for size in shape]
        bounds = {
            "cut": ([1] * rank, [size + 1 for size in shape], [1] * rank),
            "stepped": ([0] * rank, doubled, [2] * rank),
            "reversed": ([-1] * rank, [size - 1 for size in shape], [-1] * rank),
        }
        name, operands = "STRIDED_SLICE", [tensor(doubled), *map(constant, bounds[kind])]
    x = graph.operator(name, operands, tensor(shape))
    inputs = [x if at == fed else loaded.tensors[at] for at in operator.inputs]
    return graph.model(graph.operator(operator.name, inputs, tensor(()), **operator.options))


@needs_jit
@pytest.mark.parametrize("name", ["dense by channel", "pointwise"])
@pytest.mark.parametrize(
    "kind", ["transposed", "same rows", "same columns", "cut", "stepped", "reversed"]
)
def test_an_input_may_have_any_strides(name, kind):
    assert_native(through_a_view(MODELS[name], kind), numerics="default", threads=2)

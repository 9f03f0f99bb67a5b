"""The same calls on qrt's CompiledModel and on LiteRT's give the same values or type of error."""

import importlib
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrt
from qrt.graph import Signature
from qrt.interpreter import compiled_model as ours
from tests.kit import GraphBuilder, litert_only, model_of, one_operator, random_array, tensor
from tests.runtime import models

FREE = models.classifier(free=True, built_in_batch=False)


def unsorted_names():
    """The graph's order, the signature's and the alphabet's all differ."""
    graph = GraphBuilder()
    a, b, c = (graph.input(tensor((2,))) for _ in range(3))
    first = graph.operator("SUB", [a, b], tensor((2,)))
    second = graph.operator("MUL", [first, c], tensor((2,)))
    signature = Signature(0, {"z": b, "x": c, "y": a}, {"q": first, "p": second})
    return model_of(graph.build(first, second), signatures={"mix": signature})


def compiled(module, model, **own):
    cpu = module.CpuOptions(num_threads=1, kernel_mode=module.CpuKernelMode.REFERENCE)
    return module.CompiledModel.from_buffer(model, options=module.Options(cpu_options=cpu), **own)


def outcomes(model, calls):
    """qrt's, and then LiteRT's: a value, or a built-in type of error."""
    litert = importlib.import_module("ai_edge_litert.compiled_model")
    for module, own in (ours, {"numerics": "litert"}), (litert, {}):
        try:
            yield calls(compiled(module, model, **own))
        except (RuntimeError, ValueError) as error:
            assert module is litert or isinstance(error, qrt.Error)
            yield RuntimeError if isinstance(error, RuntimeError) else ValueError


def filled(buffers):
    for seed, buffer in enumerate(buffers):
        details = buffer.get_tensor_details()
        buffer.write(random_array(details["shape"], details["dtype"], seed))
    return buffers


def contents(buffer):
    details = buffer.get_tensor_details()
    return details, buffer.read(int(np.prod(details["shape"])), details["dtype"]).tolist()


def run(model, signature=0):
    outputs = model.create_output_buffers(signature)
    model.run_by_index(signature, filled(model.create_input_buffers(signature)), outputs)
    return [contents(buffer) for buffer in outputs]


def run_by_name(model):
    key, inputs, outputs = model.get_signature_by_index(0).values()
    sources = filled([model.create_input_buffer_by_name(key, name) for name in inputs])
    targets = {name: model.create_output_buffer_by_name(key, name) for name in outputs}
    model.run_by_name(key, dict(zip(inputs, sources)), targets)
    return {name: contents(buffer) for name, buffer in targets.items()}


def description(model):
    signatures = model.get_signature_list()
    return [
        model.get_num_signatures(),
        list(signatures.items()),
        [model.get_signature_index(key) for key in (*signatures, "", "missing")],
        [model.get_signature_by_index(index) for index in range(len(signatures))],
        [model.get_input_tensor_details(key) for key in signatures],
        [model.get_output_tensor_details(key) for key in signatures],
        model.get_input_buffer_requirements(0),
        model.get_output_buffer_requirements(0),
    ]


@litert_only
@pytest.mark.parametrize("calls", [description, run, run_by_name])
@pytest.mark.parametrize(
    "model",
    [FREE, models.difference_and_product(), unsorted_names(), models.accumulator()],
    ids=["int8", "no signature", "unsorted", "two signatures"],
)
def test_it_describes_and_runs_as_litert_does(model, calls):
    got, want = outcomes(model, calls)
    assert got == want and not isinstance(want, type)


@litert_only
def test_signatures_share_their_state():
    got, want = outcomes(models.accumulator(), lambda m: [run(m), run(m), run(m, 1)])
    assert got == want and want[0] != want[1]


@litert_only
def test_a_resize_reaches_the_outputs():
    def calls(model):
        model.resize_input_tensor_by_name("serve", "features", [4, 6])
        return description(model), run(model)

    got, want = outcomes(FREE, calls)
    assert got == want and want[1][0][0]["shape"] == [4, 4]


@litert_only
def test_a_buffer_is_plain_bytes():
    def calls(model):
        (buffer,) = model.create_input_buffers(0)
        buffer.write(np.arange(12, dtype=np.int8)[::2])
        buffer.write(np.array([255], np.uint8))
        return buffer.read(6, np.int8).tolist(), buffer.read(1, np.int32).tolist()

    got, want = outcomes(FREE, calls)
    assert got == want and want[0] == [-1, 2, 4, 6, 8, 10]


def destroyed(model):
    (buffer,) = model.create_input_buffers(0)
    buffer.destroy()
    return buffer


@litert_only
@pytest.mark.parametrize(
    "mistake",
    [
        lambda m: m.create_input_buffers(5),
        lambda m: m.create_input_buffer_by_name("serve", "missing"),
        lambda m: m.get_output_tensor_details("missing"),
        lambda m: m.get_output_buffer_requirements(4),
        lambda m: m.create_input_buffers(0)[0].write(np.ones(7, np.int8)),
        lambda m: m.create_input_buffers(0)[0].write([1]),
        lambda m: m.create_input_buffers(0)[0].read(7, np.int8),
        lambda m: m.create_input_buffers(0)[0].read(1, "no type"),
        lambda m: destroyed(m).read(1, np.int8),
        lambda m: m.run_by_index(0, [], m.create_output_buffers(0)),
        lambda m: m.run_by_name("serve", {}, {}),
        lambda m: m.resize_input_tensor(0, [4, 7]),
        lambda m: m.resize_input_tensor(0, [-4, 6]),
        lambda m: m.resize_input_tensor(3, [4, 6]),
        lambda m: m.resize_input_tensor_by_name("serve", "missing", [4, 6]),
        lambda m: m.from_file("missing.tflite"),
        lambda m: m.from_buffer(b"not a model, but text"),
        lambda m: m.from_buffer(FREE, 1, options=ours.Options()),
    ],
)
def test_mistakes_raise_literts_types_of_error(mistake):
    got, want = outcomes(FREE, mistake)
    assert got is want and want in (RuntimeError, ValueError)


@litert_only
def test_literts_own_options_are_taken():
    litert = importlib.import_module("ai_edge_litert.compiled_model")
    both = litert.HardwareAccelerator.GPU | litert.HardwareAccelerator.CPU
    options = litert.Options(both, litert.CpuOptions(num_threads=2))
    assert run(ours.CompiledModel.from_buffer(FREE, options=options)) == run(compiled(ours, FREE))


def test_another_accelerator_alone_is_refused():
    with pytest.raises(RuntimeError, match="CPU only"):
        ours.CompiledModel.from_buffer(FREE, ours.HardwareAccelerator.GPU)


def test_host_memory_is_shared():
    x, y = np.zeros((2, 3), np.float32), np.zeros((2, 3), np.float32)
    source, target = map(ours.TensorBuffer.create_from_host_memory, (x, y))
    x[:] = random_array((2, 3))
    with compiled(ours, one_operator("NEG", [tensor((2, 3))], [tensor((2, 3))])) as model:
        model.run_by_index(0, [source], [target])
    assert_array_equal(y, -x)
    with pytest.raises(RuntimeError, match="closed"):
        model.run_by_index(0, [source], [target])


def test_a_buffer_of_another_type_is_refused():
    model, floats = compiled(ours, FREE), np.zeros(6, np.float32)
    inputs = [ours.TensorBuffer.create_from_host_memory(floats)]
    with pytest.raises(RuntimeError, match="is int8, but its buffer is float32"):
        model.run_by_index(0, inputs, model.create_output_buffers(0))


def test_an_output_takes_the_shape_that_its_data_gives_it():
    model = compiled(ours, one_operator("WHERE", [tensor((3,), "bool")], [tensor((1, 1), "int64")]))
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    inputs[0].write(np.array([True, False, True]))
    model.run_by_index(0, inputs, outputs)
    assert contents(outputs[0]) == ({"dtype": "int64", "shape": [2, 1]}, [0, 2])


def test_finding_the_shapes_after_a_resize_leaves_the_state_alone():
    resized, plain = (compiled(ours, models.recurrent()) for _ in range(2))
    assert run(resized) == run(plain)
    for shape in [2, 2], [1, 2]:
        resized.resize_input_tensor(0, shape, strict=False)
    assert run(resized) == run(plain)


@pytest.mark.parametrize("hidden", [False, True], ids=["as installed", "with no peer"])
def test_install_answers_to_literts_names(hidden):
    script = f"""if True:
        import importlib.util, sys
        import qrt.interpreter
        assert "qrt.interpreter.compiled_model" not in sys.modules
        if {hidden}:
            importlib.util.find_spec = lambda name: None
        qrt.interpreter.install()
        import ai_edge_litert, tflite_runtime
        from ai_edge_litert.compiled_model import CompiledModel
        from ai_edge_litert.hardware_accelerator import HardwareAccelerator
        from ai_edge_litert.options import CpuOptions, Options
        from ai_edge_litert.tensor_buffer import TensorBuffer
        assert CompiledModel is qrt.interpreter.CompiledModel
        assert TensorBuffer is qrt.interpreter.TensorBuffer
        assert tflite_runtime.__version__ == "2.14.0" and ai_edge_litert.__version__ >= "2"
        assert qrt.interpreter.__version__ == qrt.__version__
    """
    subprocess.run([sys.executable, "-c", script], check=True)

"""The installed peer's reference kernels, as the judge of qrt's results."""

import importlib
import importlib.util

import numpy as np
import pytest

import qrt
from qrt.format import load

_PACKAGES = {"litert": "ai_edge_litert", "tflite": "tflite_runtime"}

PEER = next(
    (name for name, package in _PACKAGES.items() if importlib.util.find_spec(package)), None
)
"""The installed peer, by the name of the numerics profile that gives its bytes."""

needs_peer = pytest.mark.skipif(PEER is None, reason="needs ai-edge-litert or tflite-runtime")
litert_only = pytest.mark.skipif(PEER != "litert", reason="needs a kernel of ai-edge-litert")

TOLERANCE = 1e-5


def peer_interpreter(model, *, reference=True, **arguments):
    """On the reference kernels, or else the optimized ones. Never on XNNPACK."""
    if PEER is None:
        pytest.skip("needs ai-edge-litert or tflite-runtime")
    module = importlib.import_module(f"{_PACKAGES[PEER]}.interpreter")
    kernels = "BUILTIN_REF" if reference else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
    resolver = module.OpResolverType[kernels]
    return module.Interpreter(
        model_content=model, experimental_op_resolver_type=resolver, **arguments
    )


def run_peer(model, *inputs, reference=True):
    """One run from a fresh state, resized to the inputs. It is in this process, which may abort."""
    interpreter = peer_interpreter(model, reference=reference)
    details = interpreter.get_input_details()
    for detail, array in zip(details, inputs, strict=True):
        if tuple(detail["shape"]) != np.shape(array):
            interpreter.resize_tensor_input(detail["index"], np.shape(array))
    interpreter.allocate_tensors()
    for detail, array in zip(details, inputs):
        interpreter.set_tensor(detail["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def random_array(shape, dtype="float32", seed=0):
    """Normal floats, 8- and 16-bit integers over their whole range, and wider ones up to 100."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "fc":
        real, imaginary = rng.standard_normal((2, *shape))
        return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind == "O":
        return np.asarray(rng.integers(0, 100, shape)).astype("S").astype(object)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if dtype.itemsize > 2:
        low, high = max(low, -100), 100
    return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))


def random_inputs(model, seed=0):
    graph, rng = load(model).graphs[0], np.random.default_rng(seed)
    tensors = (graph.tensors[at] for at in graph.inputs)
    return [random_array(tensor.shape, tensor.dtype, rng) for tensor in tensors]


def assert_same(got, want, tolerance=TOLERANCE, message=""):
    """Floats agree within `tolerance` times the largest finite magnitude; all else is equal."""
    got, want = np.asarray(got), np.asarray(want)
    if want.dtype.kind == "S":
        want = want.astype(object)
    assert (got.dtype, got.shape) == (want.dtype, want.shape), (
        f"{message} {got.dtype}{list(got.shape)}, expected {want.dtype}{list(want.shape)}"
    )
    if want.dtype.kind in "fc":
        largest = float(np.abs(want[np.isfinite(want)]).max(initial=1e-6))
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * largest, err_msg=message)
    else:
        np.testing.assert_array_equal(got, want, err_msg=message)


def assert_matches_peer(model, *inputs, tolerance=TOLERANCE, reference=True):
    """With and without the JIT, on random inputs if none are given."""
    inputs = inputs or random_inputs(model)
    expected = run_peer(model, *inputs, reference=reference)
    for jit in (False, True):
        outputs = qrt.Executor(model, numerics=PEER, jit=jit).run(*inputs)
        assert len(outputs) == len(expected), f"{len(outputs)} outputs, not {len(expected)}"
        for index, want in enumerate(expected):
            assert_same(outputs[index], want, tolerance, f"output {index}, jit={jit}:")

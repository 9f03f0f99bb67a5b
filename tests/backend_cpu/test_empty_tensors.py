"""Every NumPy kernel takes an axis of size 0, or refuses it with a qrt.Error."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

import qrt
from qrt.backend_cpu.arithmetic import binary, unary
from qrt.backend_cpu.registry import registrations
from qrt.format import load
from tests.kit import constant, one_operator, random_array, tensor
from tests.kit.examples import ALONG_AN_AXIS, examples
from tests.kit.products import KINDS

TYPES = "float32", "uint8", "int8", "int16", "int32", "bool"
SWEPT_TYPES = "float32", "int8"  # The others share their kernels.
TAKE_AN_EMPTY_BATCH = {
    *(*unary.ROWS, *binary.ROWS, *ALONG_AN_AXIS.split()),
    *("ADD_N", "BATCH_MATMUL", "CONCATENATION", "DENSIFY", "MATRIX_DIAG", "SQUEEZE", "ZEROS_LIKE"),
    *("ARG_MAX", "AVERAGE_POOL_2D", "CAST", "CONV_2D", "DEPTHWISE_CONV_2D", "DEQUANTIZE"),
    *("FULLY_CONNECTED", "L2_NORMALIZATION", "LOG_SOFTMAX", "MAX_POOL_2D", "QUANTIZE"),
    *("RESHAPE", "RESIZE_BILINEAR", "SELECT_V2", "SOFTMAX", "TOPK_V2", "TRANSPOSE"),
}


def emptied(x, axis):
    has_channel_scales = x.quantization is not None and not x.quantization.per_tensor
    if axis >= len(x.shape) or has_channel_scales:
        return x
    data = None if x.data is None else x.data.take([], axis)
    return replace(x, shape=(*x.shape[:axis], 0, *x.shape[axis + 1 :]), data=data)


def variants(graph):
    """Changes, by tensor: an empty axis in one operand or in all that are fed, or a size of 0."""
    operands = {at: graph.tensors[at] for op in graph.operators for at in op.inputs if at >= 0}
    for axis in range(max((len(x.shape) for x in operands.values()), default=0)):
        yield {at: emptied(graph.tensors[at], axis) for at in graph.inputs}
        yield from ({at: emptied(x, axis)} for at, x in operands.items() if axis < len(x.shape))
    for at, x in operands.items():
        if x.data is not None and x.type == "int32" and x.size <= 4:
            for position in range(x.size):
                is_kept = np.arange(x.size).reshape(x.shape) != position
                yield {at: replace(x, data=np.asarray(x.data * is_kept))}


def run(model, changes):
    main, *others = model.graphs
    tensors = tuple(changes.get(at, x) for at, x in enumerate(main.tensors))
    model = replace(model, graphs=(replace(main, tensors=tensors), *others))
    inputs = [np.zeros(tensors[at].shape, tensors[at].dtype) for at in main.inputs]
    return qrt.Executor(model, jit=False).run(*inputs)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("type", TYPES)
def test_every_operator(type):
    for name, make in examples(type).items():
        if not registrations()[name].accepts(type):
            continue
        model = load(make())
        graph = model.graphs[0]
        if name in TAKE_AN_EMPTY_BATCH:
            outputs = run(model, {at: emptied(graph.tensors[at], 0) for at in graph.inputs})
            assert [y.size for y in outputs] == [0] * len(graph.outputs), name
        for changes in variants(graph) if type in SWEPT_TYPES else ():
            with contextlib.suppress(qrt.Error):
                run(model, changes)


@pytest.mark.parametrize("kind", ["float", "int8", "int16", "hybrid", "hybrid-int4"])
@pytest.mark.parametrize("numerics", ["default", "litert"])
def test_a_product_of_no_terms_is_that_of_zeros(kind, numerics):
    x, weights, bias, y = KINDS[kind].operands((2, 8), (3, 8))
    zeros = replace(weights, data=weights.data * 0)
    results = []
    for depth in (0, 8):
        cut = replace(zeros, shape=(3, depth), data=zeros.data[:, :depth])
        inputs = [replace(x, shape=(2, depth)), cut, bias]
        executor = qrt.Executor(
            one_operator("FULLY_CONNECTED", inputs, [y]), jit=False, numerics=numerics
        )
        results.append(executor.run(random_array((2, depth), x.dtype))[0])
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    ("name", "stored"), [("SUM", 5), ("REDUCE_PROD", 9), ("REDUCE_MAX", -128), ("REDUCE_MIN", 127)]
)
def test_an_int8_reduction_of_nothing_is_its_identity(name, stored):
    x = tensor((2, 0), "int8", 0.25, 5)
    model = one_operator(name, [x, constant([1])], [replace(x, shape=())])
    outputs = qrt.Executor(model, jit=False).run(np.zeros((2, 0), np.int8))
    assert outputs[0].tolist() == [stored] * 2

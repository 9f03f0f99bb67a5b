import struct

import numpy as np
import pytest

import qrt
from tests.backend_cpu.nn.test_pool import pool
from tests.kit import (
    GraphBuilder,
    assert_same,
    litert_only,
    one_operator,
    random_array,
    run_peer,
    tensor,
)
from tests.kit.products import assert_refused

SAME, VALID = 1, 2
ANY = tensor((1, 1, 1, 1))


def options(padding, size, stride, activation=0):
    """TfLitePoolParams: each pair has x first, and four computed fields follow."""
    fields = (padding, *stride[::-1], *size[::-1], activation, 0, 0, 0, 0)
    return {"custom_options": struct.pack("<10i", *fields)}


def argmax_pool(shape, *how):
    return one_operator("MaxPoolingWithArgmax2D", [tensor(shape)], [ANY, ANY], **options(*how))


def unpool(shape, *how, indices="float32"):
    inputs = [tensor(shape), tensor(shape, indices)]
    return one_operator("MaxUnpooling2D", inputs, [ANY], **options(*how))


def picture(rows):
    return np.array(rows, np.float32)[None, :, :, None]


@pytest.mark.parametrize("jit", [False, True])
def test_the_first_of_equal_cells_is_named_and_padding_counts_as_cells(jit):
    x = picture([[1, 5, 5], [7, np.nan, 2], [7, 3, 9]])
    largest, cells = qrt.Executor(argmax_pool(x.shape, SAME, (3, 3), (2, 2)), jit=jit).run(x)
    assert_same(largest, picture([[7, 5], [7, 9]]), 0)
    assert_same(cells, picture([[7, 3], [1, 4]]) + np.float32(0.1), 0)


@pytest.mark.parametrize(
    ("padding", "size", "stride"), [("SAME", (3, 2), (2, 1)), ("VALID", (2, 3), (1, 2))]
)
def test_the_largest_values_are_those_of_max_pool(padding, size, stride):
    x = random_array((2, 7, 8, 3)) * 5
    model = argmax_pool(x.shape, SAME if padding == "SAME" else VALID, size, stride, 3)
    builtin = pool("MAX_POOL_2D", tensor(x.shape), size, stride, padding, "RELU6")
    assert_same(qrt.Executor(model).run(x)[0], run_peer(builtin, x)[0], 0)


def test_of_two_values_in_one_place_the_later_stays():
    x, cells = picture([[1, 2, 3]]), picture([[1.1, 0.1, 1.1]])
    (result,) = qrt.Executor(unpool(x.shape, VALID, (1, 2), (1, 1))).run(x, cells)
    assert_same(result, picture([[0, 2, 0, 3, 0, 0]]), 0)


def there_and_back(shape, size):
    graph, how = GraphBuilder(), options(VALID, size, size)
    small = tensor((shape[0], shape[1] // size[0], shape[2] // size[1], shape[3]))
    pooled = graph.operator("MaxPoolingWithArgmax2D", [tensor(shape)], [small, small], **how)
    return graph.model(graph.operator("MaxUnpooling2D", pooled, tensor(shape), **how))


@litert_only
@pytest.mark.parametrize("jit", [False, True])
def test_there_and_back_beside_xnnpack(jit):
    """Of the peer's kernels, only XNNPACK has these operators."""
    from ai_edge_litert.interpreter import Interpreter

    x = random_array((2, 6, 8, 5))
    model = there_and_back(x.shape, (2, 2))
    peer = Interpreter(model_content=model)
    peer.allocate_tensors()
    peer.set_tensor(0, x)
    peer.invoke()
    expected = peer.get_tensor(peer.get_output_details()[0]["index"])
    assert_same(qrt.Executor(model, jit=jit).run(x)[0], expected, 0)


def test_refusals():
    shape = (1, 4, 4, 2)
    assert_refused(argmax_pool(shape, 0, (2, 2), (2, 2)), "padding must be 1")
    assert_refused(unpool(shape, SAME, (2, 0), (2, 2)), "must be positive")
    assert_refused(unpool(shape, SAME, (2, 2), (2, 2), indices="int32"), "int32 indices")
    short = one_operator("MaxPoolingWithArgmax2D", [ANY], [ANY, ANY], custom_options=bytes(8))
    assert_refused(short, "options must hold")

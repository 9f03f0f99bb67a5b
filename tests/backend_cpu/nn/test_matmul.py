from dataclasses import replace

import numpy as np
import pytest

import qrt
from tests.kit import (
    PEER,
    assert_matches_peer,
    assert_same,
    blockwise,
    constant,
    litert_only,
    one_operator,
    random_array,
    run_peer,
    sparse,
    tensor,
)
from tests.kit.products import KINDS, assert_refused, kinds

FLOAT = KINDS["float"]


def dense(kind, x_shape, weights_shape, **options):
    *inputs, y = kind.operands(x_shape, weights_shape)
    return one_operator("FULLY_CONNECTED", inputs, [y], **options, **kind.options())


def matmul(kind, x_shape, y_shape, **options):
    x, y, _, output = kind.operands(x_shape, y_shape, -2 if options.get("adj_y") else -1)
    return one_operator("BATCH_MATMUL", [x, y], [output], **options)


@kinds(
    "float uint8 uint8-to-int16 int8 int8-per-channel int16 int16-bias32 int16-no-bias hybrid",
    "hybrid-per-channel hybrid-int4 int8-int4 int8-int2 int16-int4 int16-int16",
)
def test_fully_connected(kind):
    assert_matches_peer(dense(kind, (40, 33), (17, 33)))
    assert_matches_peer(dense(kind, (3, 2, 4), (5, 8), fused_activation_function="RELU6"))


@kinds("float uint8 int8", "int8-per-channel")
def test_fully_connected_keeps_dimensions(kind):
    assert_matches_peer(dense(kind, (2, 3, 9), (4, 9), keep_num_dims=True))


@pytest.mark.parametrize("activation", ["TANH", "SIGN_BIT"])
def test_hybrid_fully_connected_with_a_fused_curve(activation):
    assert_matches_peer(
        dense(KINDS["hybrid"], (3, 8), (5, 8), fused_activation_function=activation)
    )


def test_sparse_weights():
    values = random_array((8, 16)) * (random_array((8, 4), seed=1) > 0).repeat(4, 1)
    inputs = [tensor((3, 16)), sparse(constant(values), (1, 4)), None]
    assert_matches_peer(one_operator("FULLY_CONNECTED", inputs, [tensor(())]))


@kinds("int8", "int8-per-channel")
def test_sparse_integer_weights_round_in_fixed_point(kind):
    x, weights, bias, y = kind.operands((2000, 32), (16, 32))
    kept = (random_array((16, 2)) > -0.5).repeat(16, 1)
    weights = sparse(replace(weights, data=weights.data * kept), (1, 16))
    assert_matches_peer(one_operator("FULLY_CONNECTED", [x, weights, bias], [y]))


@litert_only
def test_blockwise_weights():
    weights = blockwise(random_array((8, 96), "int8") >> 4, random_array((8, 3)) ** 2, 32)
    inputs = [tensor((3, 96)), weights, constant(random_array((8,)))]
    assert_matches_peer(one_operator("FULLY_CONNECTED", inputs, [tensor(())]), reference=False)


@pytest.mark.parametrize("rows", [1, 4])
def test_shuffled_weights(rows):
    x, weights, bias, y = KINDS["uint8-to-int16"].operands((rows, 32), (8, 32))
    x = tensor(x.shape, "uint8", x.quantization.scale, 128)
    inputs = [x, constant(weights.data, weights.quantization.scale, 128), bias]
    model = one_operator("FULLY_CONNECTED", inputs, [y, x], weights_format="SHUFFLED4x16INT8")
    values = random_array(x.shape, "uint8")
    assert_same(
        qrt.Executor(model, numerics=PEER or "tflite").run(values)[0], run_peer(model, values)[0]
    )


@kinds("float int8 int16-int16", "int16-bias32")
@pytest.mark.parametrize("adj_x", [False, pytest.param(True, marks=litert_only)])
@pytest.mark.parametrize("adj_y", [False, True])
def test_batch_matmul(kind, adj_x, adj_y):
    x, y = (9, 4) if adj_x else (4, 9), (5, 9) if adj_y else (9, 5)
    assert_matches_peer(matmul(kind, (2, 1, *x), (3, *y), adj_x=adj_x, adj_y=adj_y))


def test_batch_matmul_of_two_activations():
    x, y = tensor((2, 6, 20), "int8", 0.02, -7), tensor((2, 20, 5), "int8", 0.03, 31)
    assert_matches_peer(one_operator("BATCH_MATMUL", [x, y], [tensor((), "int8", 0.3, 4)]))
    assert_matches_peer(one_operator("BATCH_MATMUL", [x, y], [tensor((), "int32")]))


@kinds("hybrid", "hybrid-per-channel")
@pytest.mark.parametrize("asymmetric", [False, True])
def test_hybrid_batch_matmul(kind, asymmetric):
    assert_matches_peer(matmul(kind, (2, 4, 9), (2, 9, 5), asymmetric_quantize_inputs=asymmetric))


def test_hybrid_batch_matmul_over_two_batch_axes():
    """The peers take the wrong rows' scales here, so each batch is judged alone."""
    x, kind = random_array((3, 2, 4, 9)), KINDS["hybrid"]
    want = [run_peer(matmul(kind, part.shape, (2, 9, 5)), part)[0] for part in x]
    executor = qrt.Executor(matmul(kind, x.shape, (2, 9, 5)), numerics=PEER)
    assert_same(executor.run(x)[0], np.stack(want))


def test_a_product_of_no_terms_is_its_bias():
    inputs = [tensor((2, 0)), tensor((3, 0)), constant([1.0, 2.0, 3.0])]
    executor = qrt.Executor(one_operator("FULLY_CONNECTED", inputs, [tensor(())]))
    outputs = executor.run(np.zeros((2, 0), np.float32), np.zeros((3, 0), np.float32))
    assert outputs[0].tolist() == [[1, 2, 3]] * 2


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: dense(FLOAT, (3, 5), (2, 4)), "rows of 4"),
        (lambda: dense(FLOAT, (2, 2), (2, 4), keep_num_dims=True), "rows of 4"),
        (lambda: dense(FLOAT, (1, 16), (4, 16), weights_format="SHUFFLED4x16INT8"), "uint8"),
        (lambda: dense(KINDS["int8"], (1, 4), (2, 4), fused_activation_function="TANH"), "TANH"),
        (lambda: matmul(FLOAT, (4,), (4, 2)), "rank 2"),
        (lambda: matmul(FLOAT, (2, 3), (4, 2)), "rows of 3"),
        (lambda: matmul(FLOAT, (2, 2, 4), (3, 4, 2)), "broadcast"),
    ],
)
def test_refusals(build, message):
    assert_refused(build(), message)

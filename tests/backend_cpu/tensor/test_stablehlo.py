import pytest

from tests.backend_cpu.movement import check, i32, refuses, run
from tests.kit import GraphBuilder, constant, litert_only, tensor

X = tensor((3, 4, 5))
STARTS = i32([[0, 2], [1, 0], [9, 1]], [[-1, 1], [1, 0], [2, 3]])
GATHER = {
    "offset_dims": [1, 3],
    "collapsed_slice_dims": [0],
    "start_index_map": [1, 0],
    "index_vector_dim": 2,
    "slice_sizes": [1, 2, 3],
}
SCATTER = {
    "update_window_dims": [1, 3],
    "inserted_window_dims": [0],
    "scatter_dims_to_operand_dims": [1, 0],
    "index_vector_dim": 2,
    "update_computation_subgraph_index": 1,
}


def body(name):
    graph = GraphBuilder("body")
    a, b = graph.input(tensor(())), graph.input(tensor(()))
    return graph.build(graph.operator(name, [a, b], [tensor(())]) if name else b)


@litert_only
def test_gather():
    check("STABLEHLO_GATHER", X, STARTS, out=tensor((2, 2, 3, 3)), **GATHER)
    options = GATHER | {"offset_dims": [0, 1], "start_index_map": [0], "index_vector_dim": 1}
    check("STABLEHLO_GATHER", X, i32([2], [0]), out=tensor((2, 3, 2)), **options)
    lone, vectors = (run("STABLEHLO_GATHER", X, i32(*at), **options) for at in ([2, 0], [[2], [0]]))
    assert lone == vectors


@litert_only
@pytest.mark.parametrize("name", [None, "STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MAXIMUM"])
def test_scatter(name):
    check("STABLEHLO_SCATTER", X, STARTS, tensor((2, 2, 3, 3)), body=body(name), **SCATTER)


@litert_only
def test_pad_spreads_and_crops():
    edges = {"edge_padding_low": [1, -2, 0], "edge_padding_high": [0, 2, -3]}
    check("STABLEHLO_PAD", X, 7.0, interior_padding=[1, 2, 0], **edges)


def test_pad_may_crop_all_of_its_input():
    edges = {"edge_padding_low": [-5], "edge_padding_high": [4]}
    assert run("STABLEHLO_PAD", i32(1, 2), 7, interior_padding=[1], **edges) == [[7, 7]]


@litert_only
@pytest.mark.parametrize("name", ["STABLEHLO_ADD", "MUL", "STABLEHLO_MINIMUM"])
def test_stablehlo_reduce_window(name):
    options = {"window_dimensions": [2, 1, 3], "body": body(name), "body_subgraph_index": 1}
    check("STABLEHLO_REDUCE_WINDOW", X, 0.5, **options)
    options |= {"window_strides": [1, 2, 2], "window_dilations": [2, 1, 2]}
    options |= {"base_dilations": [2, 1, 2], "padding": [1, 0, -1, 2, 0, 1]}
    check("STABLEHLO_REDUCE_WINDOW", X, 0.5, **options)


@litert_only
@pytest.mark.parametrize(
    ("function", "type"),
    [("ADD", "int8"), ("MAXIMUM", "float32"), ("ALL", "bool"), ("ANY", "bool")],
)
def test_reduce_window(function, type):
    window = [constant(values, type="int64") for values in ([2, 2], [1, 2], [2, 1])]
    check(
        "REDUCE_WINDOW", tensor((5, 6), type), tensor((), type), *window, reduce_function=function
    )


def test_refusals():
    refuses("do not fit", "STABLEHLO_GATHER", X, STARTS, **GATHER | {"slice_sizes": [1, 5, 3]})
    refuses("distinct axes", "STABLEHLO_GATHER", X, STARTS, **GATHER | {"offset_dims": [1, 4]})
    updates = tensor((2, 2, 3, 3))
    refuses("SUB", "STABLEHLO_SCATTER", X, STARTS, updates, body=body("SUB"), **SCATTER)
    refuses("shape", "STABLEHLO_SCATTER", X, STARTS[:1], updates, body=body(None), **SCATTER)
    refuses("less than 1", "REDUCE_WINDOW", i32(1), 0, [1], [0], [1], reduce_function="ADD")

"""Float models as converters write them, which the older runtimes have trouble with."""

from dataclasses import replace

import numpy as np

from qrt.format import load
from qrt.format.writer import write_model
from qrt.graph import Model, Signature
from tests.kit.builder import GraphBuilder, constant, tensor
from tests.kit.oracle import random_array
from tests.kit.quantizing import mlp, weights

FREE = -1


def free(*signature):
    """A converter writes 1 for every free size, whatever it then is."""
    shape = tuple(1 if size == FREE else size for size in signature)
    return replace(tensor(shape), shape_signature=signature)


def convolution_and_dense():
    graph, window = GraphBuilder(), {"padding": "SAME", "stride_h": 1, "stride_w": 1}
    x = graph.input(tensor((1, 3, 3, 16), name="x"))
    inputs = [x, weights(32, 3, 3, 16), constant(random_array((32,)))]
    y = graph.operator("CONV_2D", inputs, [tensor((1, 3, 3, 32))], **window)
    output = tensor((1, 3, 3, 64), name="y")
    return graph.model(
        graph.operator("FULLY_CONNECTED", [y, weights(64, 32), None], [output], keep_num_dims=True)
    )


def dilated_convolution():
    """Keras' Conv1D with a free batch, which is stale where it holds the phases of the dilation."""
    graph, block = GraphBuilder(), constant([2])

    def add(name, inputs, *signature, **options):
        return graph.operator(name, inputs, [free(FREE, *signature)], **options)

    x = add("LOGISTIC", [graph.input(free(FREE, 8, 3))], 8, 3)  # for a zero point that is not 0
    x = add("SPACE_TO_BATCH_ND", [x, block, constant([[2, 2]])], 6, 3)
    x = add("EXPAND_DIMS", [x, constant(-3)], 1, 6, 3)
    inputs = [x, weights(4, 1, 3, 3), constant(random_array((4,)))]
    x = add("CONV_2D", inputs, 1, 4, 4, padding="VALID", stride_h=1, stride_w=1)
    x = add("RESHAPE", [x, constant([-1, 4, 4])], 4, 4)
    x = add("BATCH_TO_SPACE_ND", [x, block, constant([[0, 0]])], 8, 4)
    return graph.model(add("MEAN", [x, constant(1)], 4))


def collecting_loop():
    """Each step replaces one row of a list by a dense layer's result, large enough to quantize."""
    step, rows, row = tensor((), "int32"), tensor((3, 32)), tensor((1, 32))
    condition, body, main = GraphBuilder(), GraphBuilder(), GraphBuilder()
    i, _ = condition.input(step), condition.input(rows)
    goes_on = condition.operator("LESS", [i, constant(3)], [tensor((), "bool")])

    def vector(first, second):
        one = body.operator("RESHAPE", [first, constant([1])], [tensor((1,), "int32")])
        return body.operator("CONCATENATION", [one, constant([second])], [tensor((2,), "int32")])

    i, items = body.input(step), body.input(rows)
    following = body.operator("ADD", [i, constant(1)], [step])
    item = body.operator("GATHER", [items, i], [tensor((32,))])
    item = body.operator("FULLY_CONNECTED", [item, weights(32, 32), None], [row])
    head = body.operator("SLICE", [items, constant([0, 0]), vector(i, -1)], [free(FREE, FREE)])
    inputs = [items, vector(following, 0), constant([-1, -1])]
    tail = body.operator("SLICE", inputs, [free(FREE, 32)])
    updated = body.operator("CONCATENATION", [head, item, tail], [rows])

    x = main.operator("TANH", [main.input(rows)], [rows])
    callees = {"cond_subgraph_index": 1, "body_subgraph_index": 2}
    main.operator("WHILE", [constant(np.int32(0)), x], [step, rows], **callees)
    result = main.operators[-1].outputs[1]
    graphs = main.build(result), condition.build(goes_on), body.build(following, updated)
    return write_model(Model(graphs))


def two_signatures():
    graphs = tuple(load(mlp(width, 32)).graphs[0] for width in (8, 64))
    signatures = {
        key: Signature(index, {"x": graph.inputs[0]}, {"y": graph.outputs[0]})
        for index, (key, graph) in enumerate(zip(("narrow", "wide"), graphs))
    }
    return write_model(Model(graphs, signatures))

"""Small models that the runtime's, the Interpreter's and the control flow's tests share."""

import numpy as np

from qrt.graph import Signature
from tests.kit import GraphBuilder, constant, model_of, random_array, tensor, variable


def one_step(name, inputs, outputs, /, **options):
    """A graph of one operator."""
    graph = GraphBuilder(name)
    graph.operator(name, inputs, outputs, **options)
    return graph.build(*graph.operators[0].outputs)


def classifier(*, free=False, built_in_batch=True):
    """int8: x -> hidden -> flat -> scores. Its signature has "features" and "classes"."""

    def activation(name, shape, scale, zero_point):
        signature = (-1, *shape[1:]) if free else None
        return tensor(shape, "int8", scale, zero_point, name=name, signature=signature)

    graph = GraphBuilder()
    x = graph.input(activation("x", (1, 6), 0.5, -3))
    weights = constant(random_array((4, 6), "int8").clip(-127), 0.01, name="weights")
    hidden = graph.operator(
        "FULLY_CONNECTED", [x, weights, None], activation("hidden", (1, 4), 2, 5)
    )
    shape = constant([1 if built_in_batch else -1, 4])
    flat = graph.operator("RESHAPE", [hidden, shape], activation("flat", (1, 4), 2, 5))
    scores = graph.operator("ADD", [flat, flat], activation("scores", (1, 4), 3, 1))
    signature = Signature(0, {"features": x}, {"classes": scores})
    return model_of(graph.build(scores), signatures={"serve": signature})


def difference_and_product(shape=(2, 3), type="float32"):
    graph = GraphBuilder()
    a, b = (graph.input(tensor(shape, type, name=name)) for name in "ab")
    difference = graph.operator("SUB", [a, b], tensor(shape, type, name="difference"))
    return graph.model(
        difference, graph.operator("MUL", [a, b], tensor(shape, type, name="product"))
    )


def recurrent():
    """An RNN, whose state is a variable tensor: x -> hidden -> y."""
    graph = GraphBuilder()
    weights = [constant(random_array(shape, seed=1)) for shape in ((3, 2), (3, 3), (3,))]
    inputs = [tensor((1, 2), name="x"), *weights, variable((1, 3), name="state")]
    hidden = graph.operator(
        "RNN", inputs, tensor((1, 3), name="hidden"), fused_activation_function="TANH"
    )
    return graph.model(graph.operator("NEG", [hidden], tensor((1, 3), name="y")))


def handle(graph, name="total"):
    return graph.operator("VAR_HANDLE", [], tensor((), "resource"), shared_name=name)


def accumulator():
    """A resource variable that starts at [[1, 2]]. "add" adds x to it, and "peek" negates it."""
    setup = GraphBuilder("setup")
    setup.operator("ASSIGN_VARIABLE", [handle(setup), constant([[1.0, 2.0]])], [])

    def reading(name):
        graph = GraphBuilder(name)
        graph.operator("CALL_ONCE", [], [], init_subgraph_index=2)
        total = handle(graph)
        return graph, total, graph.operator("READ_VARIABLE", [total], tensor((1, 2), name="before"))

    add, total, before = reading("add")
    after = add.operator("ADD", [before, tensor((1, 2), name="x")], tensor((1, 2), name="after"))
    add.operator("ASSIGN_VARIABLE", [total, after], [])
    peek, _, value = reading("peek")
    negated = peek.operator("NEG", [value], tensor((1, 2), name="negated"))
    graphs = add.build(after), peek.build(negated), setup.build()
    return model_of(*graphs, signatures={"add": 0, "peek": 1})


def counting_on():
    """Takes n, adds it to a variable that starts at zero, and counts from zero up to that total."""
    setup, graph = GraphBuilder("setup"), GraphBuilder()
    setup.operator("ASSIGN_VARIABLE", [handle(setup), constant(0)], [])
    graph.operator("CALL_ONCE", [], [], init_subgraph_index=1)
    total, scalar = handle(graph), lambda: tensor((), "int32")
    before = graph.operator("READ_VARIABLE", [total], scalar())
    graph.operator(
        "ASSIGN_VARIABLE", [total, graph.operator("ADD", [before, scalar()], scalar())], []
    )
    after = graph.operator("READ_VARIABLE", [total], scalar())
    numbers = graph.operator("RANGE", [constant(0), after, constant(1)], tensor((1,), "int32"))
    return model_of(graph.build(numbers), setup.build())


def counted_loop(step, *, name="WHILE", shape=(1, 2)):
    """Takes n and x, and applies `step(body, x)` to x until a count down from n reaches zero."""

    def start(title):
        graph = GraphBuilder(title)
        return graph, graph.input(tensor((), "int32")), graph.input(tensor(shape))

    condition, n, _ = start("condition")
    going = condition.operator("NOT_EQUAL", [n, constant(0)], tensor((), "bool"))
    body, n, x = start("body")
    fewer = body.operator("SUB", [n, constant(1)], tensor((), "int32"))
    stepped = step(body, x)
    main, n, x = start("main")
    results = [tensor((), "int32"), tensor(shape)]
    _, y = main.operator(name, [n, x], results, cond_subgraph_index=1, body_subgraph_index=2)
    return model_of(main.build(y), condition.build(going), body.build(fewer, stepped))


def doubled(body, x):
    return body.operator("ADD", [x, x], tensor((1, 2)))


def grown(body, x):
    return body.operator("CONCATENATION", [x, constant([[7.0, 8.0]])], tensor((1, 2)), axis=0)


def floats(*values):
    return np.array([values], np.float32)

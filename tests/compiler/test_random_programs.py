"""Random nests of loops and branches, with state and growing lists, against the NumPy kernels."""

from typing import NamedTuple

import numpy as np
import pytest

from tests.compiler.harness import assert_native_on
from tests.kit import GraphBuilder, constant, model_of, random_array, tensor
from tests.runtime.models import handle

pytest.importorskip("llvmlite")

ROWS, WIDTH, DEEPEST = 4, 20, 2
INDEX, FLAG, PAIR = tensor((), "int32"), tensor((), "bool"), tensor((2,), "int32")
ROW, TABLE = tensor((1, WIDTH)), tensor((ROWS, WIDTH))
SHAPE = constant(list(TABLE.shape))


class Scope(NamedTuple):
    """The tensors that every graph takes and gives."""

    i: int  # a row number of the table
    a: int
    b: int
    table: int
    rows: int  # a list, which starts empty


KINDS = Scope(INDEX, ROW, ROW, TABLE, tensor((0, WIDTH)))


class RandomProgram:
    def __init__(self, seed):
        self.rng, self.graphs = np.random.default_rng(seed), [None]
        setup = GraphBuilder()
        setup.operator("ASSIGN_VARIABLE", [handle(setup), constant(random_array(ROW.shape))], [])
        main, scope = self.start()
        main.operator("CALL_ONCE", [], [], init_subgraph_index=self.add(setup.build()))
        scope = self.statements(main, self.loop(main, scope, 0), 0)
        self.graphs[0] = main.build(*scope, main.operator("READ_VARIABLE", [handle(main)], ROW))

    def start(self):
        graph = GraphBuilder()
        return graph, Scope(*map(graph.input, KINDS))

    def add(self, graph):
        self.graphs.append(graph)
        return len(self.graphs) - 1

    def statements(self, graph, scope, depth):
        for _ in range(self.rng.integers(1, 7)):
            if depth < DEEPEST and self.rng.random() < 0.2:
                scope = (self.loop if self.rng.random() < 0.5 else self.branch)(graph, scope, depth)
            else:
                changes = assignments(graph, scope, int(self.rng.integers(100)))
                scope = scope._replace(**changes[self.rng.integers(len(changes))]())
        return scope

    def loop(self, graph, scope, depth):
        condition, own = self.start()
        going = condition.operator("LESS", [own.i, constant(ROWS)], FLAG)
        body, own = self.start()
        following = body.operator("ADD", [own.i, constant(1)], INDEX)
        options = {
            "cond_subgraph_index": self.add(condition.build(going)),
            "body_subgraph_index": self.add(
                body.build(following, *self.statements(body, own, depth + 1)[1:])
            ),
        }
        return Scope(scope.i, *graph.operator("WHILE", list(scope), list(KINDS), **options)[1:])

    def branch(self, graph, scope, depth):
        options = {}
        for side in "then", "else":
            body, own = self.start()
            built = body.build(*self.statements(body, own, depth + 1))
            options[f"{side}_subgraph_index"] = self.add(built)
        flag = graph.operator("LESS", [scope.i, constant(int(self.rng.integers(1, ROWS)))], FLAG)
        return Scope(scope.i, *graph.operator("IF", [flag, *scope], list(KINDS), **options)[1:])


def assignments(graph, scope, seed):
    """The statements to choose from. Each gives the names that it assigns."""
    op, (i, a, b, table, rows) = graph.operator, scope

    def pair(first, second):
        return op("PACK", [first, constant(second)], PAIR, values_count=2)

    def joined(*parts):
        return op("CONCATENATION", list(parts), TABLE, axis=0)

    def summed(x):
        return op("TANH", [op("SUM", [x, constant([0])], ROW, keep_dims=True)], ROW)

    def stored_by_slices():
        after = pair(op("ADD", [i, constant(1)], INDEX), 0)
        head = op("SLICE", [table, constant([0, 0]), pair(i, -1)], TABLE)
        return joined(head, a, op("SLICE", [table, after, constant([-1, -1])], TABLE))

    def exchanged_with_state():
        before = op("READ_VARIABLE", [handle(graph)], ROW)
        op("ASSIGN_VARIABLE", [handle(graph), b], [])
        return before

    def every_other_row(x):
        bounds = constant([0]), constant([0]), constant([2])
        return op("STRIDED_SLICE", [x, *bounds], TABLE, end_mask=1)

    def positive_rows(x):
        first = op("GATHER", [x, constant(0)], TABLE, axis=1)
        found = op("WHERE", [op("GREATER", [first, constant(0.01)], FLAG)], tensor((), "int64"))
        return op("GATHER_ND", [x, found], TABLE)

    def last_rows(x, count):
        return op("STRIDED_SLICE", [x, constant([-count]), *[constant([1])] * 2], TABLE, end_mask=1)

    def attended(query, x):
        scores = op("SOFTMAX", [op("BATCH_MATMUL", [query, x], ROW, adj_y=True)], ROW, beta=1.0)
        return op("BATCH_MATMUL", [scores, x], ROW)

    weights = constant(random_array((WIDTH, WIDTH), seed=seed) / WIDTH)
    return [
        lambda: {"a": b, "b": a},
        lambda: {"b": a},
        lambda: {"a": op("SLICE", [table, pair(i, 0), constant([1, WIDTH])], ROW)},
        lambda: {"b": op("SLICE", [table, constant([1, 0]), constant([1, WIDTH])], ROW)},
        lambda: {"a": op("TANH", [a], ROW)},
        lambda: {"b": op("SIN", [op("ADD", [a, b], ROW)], ROW)},
        lambda: {"a": op("FULLY_CONNECTED", [b, weights, None], ROW)},
        lambda: {"a": op("REVERSE_V2", [a, constant([1])], ROW)},
        lambda: {"a": summed(table)},
        lambda: {"b": summed(joined(rows, a))},
        lambda: {"a": exchanged_with_state()},
        lambda: {"table": op("DYNAMIC_UPDATE_SLICE", [table, b, pair(i, 0)], TABLE)},
        lambda: {"table": stored_by_slices()},
        lambda: {"table": op("REVERSE_V2", [table, constant([0])], TABLE)},
        lambda: {"table": op("SOFTMAX", [op("ADD", [table, a], TABLE)], TABLE, beta=1.0)},
        lambda: {"rows": joined(rows, a)},
        lambda: {"rows": joined(b, rows)},
        lambda: {"rows": every_other_row(joined(rows, table))},
        lambda: {"rows": positive_rows(joined(rows, table))},
        lambda: {"rows": last_rows(joined(rows, a), 3)},
        lambda: {"rows": op("FULLY_CONNECTED", [joined(a, rows), weights, None], TABLE)},
        lambda: {"table": op("RESHAPE", [last_rows(joined(table, rows), ROWS), SHAPE], TABLE)},
        lambda: {"b": attended(a, joined(rows, b))},
        lambda: {"rows": op("COS", [joined(rows, b)], TABLE)},
    ]


def assert_random_program(seed):
    data = [random_array(kind.shape, seed=at) for at, kind in enumerate(KINDS[1:-1])]
    lengths = (0, 0, 0) if seed % 4 else (3, 5, 8, 1)  # The latter reach a bucket.
    runs = [[np.int32(at), *data, random_array((n, WIDTH))] for at, n in enumerate(lengths)]
    assert_native_on(model_of(*RandomProgram(seed).graphs), runs, 1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_random_program(seed):
    assert_random_program(seed)

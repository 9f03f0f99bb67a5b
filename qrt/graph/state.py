"""The layout of what a model keeps from run to run. Plans name its arrays, and hold none."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from qrt.graph import Model, Operator, Shape
from qrt.graph.calls import RANDOM_OPERATORS, initializing_graphs
from qrt.graph.signal_state import SIGNAL_OPERATORS_WITH_STATE, signal_state
from qrt.graph.variables import fixed_layouts, uses

_STREAM_WORDS = 3


class StateArray(NamedTuple):
    name: str  # its key in saved state
    shape: Shape
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class FixedVariable(NamedTuple):
    """A resource variable of one type and shape, which is updated in place."""

    value: StateArray
    starts_assigned: bool  # before any run can read it, so that reads need no check

    @property
    def is_assigned(self) -> StateArray:
        return StateArray(f"assigned/{self.value.name}", (1,), np.dtype(bool))


class Resized(NamedTuple):
    """A variable tensor that the user has given another shape than the file's."""

    graph: int
    tensor: int
    shape: Shape


class StateLayout(NamedTuple):
    tensors: list[dict[int, StateArray]]  # for each graph, its variable tensors, such as an LSTM's
    streams: dict[Operator, StateArray]  # of the random operators
    signals: dict[Operator, list[StateArray]]  # of the Signal operators
    variables: dict[str, FixedVariable]

    def numbered(self) -> list[StateArray]:
        """The state that the file names by number."""
        tensors = (x for own in self.tensors for x in own.values())
        return [*tensors, *self.of_operators()]

    def of_operators(self) -> list[StateArray]:
        """The state that operators keep outside any tensor."""
        return [*self.streams.values(), *(x for own in self.signals.values() for x in own)]

    def arrays(self) -> Iterator[StateArray]:
        yield from self.numbered()
        for variable in self.variables.values():
            yield from (variable.value, variable.is_assigned)


def state_layout(
    model: Model, resized: Iterable[Resized] = (), fed_back: Iterable[StateArray] = ()
) -> StateLayout:
    shapes = {(graph, at): shape for graph, at, shape in resized}
    tensors = [
        {
            at: StateArray(f"tensor/{index}/{at}", shapes.get((index, at), x.shape), x.dtype)
            for at, x in enumerate(graph.tensors)
            if x.is_variable and at not in graph.inputs
        }
        for index, graph in enumerate(model.graphs)
    ]
    streams = {
        operator: StateArray(f"random/{index}/{at}", (_STREAM_WORDS,), np.dtype(np.uint64))
        for index, graph in enumerate(model.graphs)
        for at, operator in enumerate(graph.operators)
        if operator.name in RANDOM_OPERATORS
    }
    signals = {
        operator: [
            StateArray(f"signal/{index}/{at}/{name}", *layout)
            for name, layout in signal_state(graph, operator).items()
        ]
        for index, graph in enumerate(model.graphs)
        for at, operator in enumerate(graph.operators)
        if operator.name in SIGNAL_OPERATORS_WITH_STATE
    }
    initialized = initialized_variables(model)
    variables = {
        name: FixedVariable(StateArray(name, *layout), name in initialized)
        for name, layout in fixed_layouts(model.graphs).items()
    }
    variables |= {array.name: FixedVariable(array, True) for array in fed_back}
    return StateLayout(tensors, streams, signals, variables)


def initialized_variables(model: Model) -> set[str]:
    """The resource variables that a graph of CALL_ONCE assigns."""
    graphs = [model.graphs[at] for graph in model.graphs for at in initializing_graphs(graph)]
    return {name for name, _ in uses(graphs, "ASSIGN_VARIABLE")}

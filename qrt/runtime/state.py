"""What a model remembers from one run to the next."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qrt.backend_cpu.control.resources import declared_variables
from qrt.backend_cpu.tensor.random import RANDOM_OPERATORS
from qrt.errors import InputError
from qrt.graph import Model, Operator, Tensor
from qrt.limits import limits
from qrt.runtime.support import initializing_graphs


@dataclass(frozen=True, eq=False)
class Snapshot:
    variables: list[np.ndarray]
    resources: dict[Any, Any]


class State:
    """Plans hold these arrays and this dict, so they are only ever changed in place."""

    def __init__(self, model: Model) -> None:
        size = sum(t.nbytes for graph in model.graphs for t in graph.tensors if t.is_variable)
        limits.check("arena_bytes", size, "the model's state")
        self._model = model
        self.resources: dict[Any, Any] = {}
        self.variables = [
            {
                at: np.full(tensor.shape, _initial_value(tensor), tensor.dtype)
                for at, tensor in enumerate(graph.tensors)
                if tensor.is_variable and at not in graph.inputs
            }
            for graph in model.graphs
        ]
        self._named_variables = {
            f"tensor/{graph}/{at}": array
            for graph, arrays in enumerate(self.variables)
            for at, array in arrays.items()
        }
        self.streams: dict[Operator, np.ndarray] = {}
        for index, graph in enumerate(model.graphs):
            for at, operator in enumerate(graph.operators):
                if operator.name in RANDOM_OPERATORS:
                    self.streams[operator] = np.zeros(3, np.uint64)
                    self._named_variables[f"random/{index}/{at}"] = self.streams[operator]

    def reset_variables(self, graph: int) -> None:
        for at, array in self.variables[graph].items():
            array.fill(_initial_value(self._model.graphs[graph].tensors[at]))

    def reset(self) -> None:
        self.resources.clear()
        for graph in range(len(self.variables)):
            self.reset_variables(graph)
        for stream in self.streams.values():
            stream.fill(0)

    def save(self) -> dict[str, np.ndarray]:
        return {name: array.copy() for name, array in self._arrays().items()}

    def load(self, saved: Mapping[str, ArrayLike]) -> None:
        """All of it is checked before any of it is loaded."""
        try:
            arrays = {name: np.array(value) for name, value in dict(saved).items()}
        except (TypeError, ValueError) as error:
            raise InputError("a state is a dict of arrays, as save_state returns it") from error
        self._check(arrays)
        for name in self._arrays().keys() - arrays.keys():
            del self.resources[name]
        for name, array in arrays.items():
            if name in self._named_variables:
                self._named_variables[name][...] = array
            else:
                self.resources[name] = array

    def snapshot(self) -> Snapshot:
        variables = [array.copy() for array in self._named_variables.values()]
        return Snapshot(variables, self.resources.copy())

    @contextlib.contextmanager
    def rewound(self, past: Snapshot) -> Iterator[None]:
        """Go back to an earlier state for a while."""
        present = self.snapshot()
        try:
            self.restore(past)
            yield
        finally:
            self.restore(present)

    def restore(self, snapshot: Snapshot) -> None:
        for array, values in zip(self._named_variables.values(), snapshot.variables):
            array[...] = values
        self.resources.clear()
        self.resources.update(snapshot.resources)

    def _arrays(self) -> dict[str, np.ndarray]:
        """The variables and random streams. Hash tables, which the model fills, are left out."""
        assigned = {name: value for name, value in self.resources.items() if isinstance(name, str)}
        return self._named_variables | assigned

    def _check(self, arrays: Mapping[str, np.ndarray]) -> None:
        graphs, current = self._model.graphs, self._arrays()
        shapes = declared_variables(graphs)
        shapes |= {name: array.shape for name, array in self._named_variables.items()}
        initialized = declared_variables(graphs[at] for at in initializing_graphs(self._model))
        always_there = current.keys() & (self._named_variables.keys() | initialized.keys())
        if missing := always_there - arrays.keys():
            raise InputError(f"this state is not of this model: it lacks {sorted(missing)}")
        if unknown := arrays.keys() - current.keys() - shapes.keys():
            raise InputError(f"this state is not of this model, which has no {sorted(unknown)}")
        for name, array in arrays.items():
            dtype, fixed = current.get(name, array).dtype, shapes.get(name)
            shape = array.shape if fixed is None else fixed
            if (array.dtype, array.shape) != (dtype, shape):
                raise InputError(
                    f"state {name!r} must be {dtype}{list(shape)}, "
                    f"not {array.dtype}{list(array.shape)}"
                )


def _initial_value(tensor: Tensor) -> int:
    return tensor.quantization.zero_point if tensor.quantization and tensor.type == "int8" else 0

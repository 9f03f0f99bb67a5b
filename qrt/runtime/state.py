"""What a model remembers from one run to the next."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from qrt.bundle.spaces import reserve, zeros
from qrt.errors import InputError
from qrt.graph import Model, Shape, Tensor
from qrt.graph.state import FixedVariable, Resized, StateArray, initialized_variables, state_layout
from qrt.graph.variables import fixed_shape, uses
from qrt.limits import limits

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_INITIALIZED = "initialized"  # with a graph's number, the key in `resources` that says it has run


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Pickled Executors hold its fields, so these and their keys are a stored format."""

    variables: list[np.ndarray]  # the variable tensors, then the operators' own state
    resources: dict[Any, Any]  # with the fixed variables that are assigned


class State:
    """Plans hold its arrays and its dicts, so they are only ever changed in place."""

    def __init__(self, model: Model) -> None:
        self._model, self._layout = model, state_layout(model)
        limits.check(
            "arena_bytes", sum(x.nbytes for x in self._layout.arrays()), "the model's state"
        )
        self.last_editor: object = None
        """Whoever ran the model last, if nothing else has changed the state since."""
        self.arrays = {x.name: zeros(x.shape, x.dtype) for x in self._layout.arrays()}
        """Those that plans read and write in place, by name."""
        self.variables = [
            {at: self.arrays[x.name] for at, x in own.items()} for own in self._layout.tensors
        ]
        """For each graph, its variable tensors."""
        self.resources: dict[Any, Any] = {}
        """Hash tables, and the resource variables whose shapes may change."""
        self._fed_back: set[str] = set()
        for index in range(len(model.graphs)):
            self.reset_variables(index)

    def add_feedback(self, name: str, tensor: Tensor) -> None:
        """A fixed variable that starts at zero, for an input that an output feeds."""
        if name not in self.arrays:
            limits.check("arena_bytes", tensor.nbytes, "the model's state")
            variable = FixedVariable(StateArray(name, tensor.shape, tensor.dtype), True)
            self._layout.variables[name] = variable
            self.arrays[name] = reserve(tensor.nbytes).view(tensor.dtype).reshape(tensor.shape)
            self.arrays[variable.is_assigned.name] = np.ones(1, bool)
            if name in self.resources:  # from a pickle
                self.arrays[name][...] = self.resources.pop(name)
            self._fed_back.add(name)
        held = self.arrays[name]
        if (held.dtype, held.shape) != (tensor.dtype, tensor.shape):
            raise InputError(f"state {name!r} is {held.dtype}{list(held.shape)}, not {tensor}")

    def resize(self, graph: int, at: int, shape: Shape) -> None:
        """Give a variable tensor another shape. Plans of that graph must be made anew."""
        name, _, dtype = self._layout.tensors[graph][at]
        self.arrays[name] = self.variables[graph][at] = zeros(shape, dtype)

    def resized(self) -> tuple[Resized, ...]:
        """All that a plan depends on here, and that the model's file does not settle."""
        return tuple(
            Resized(graph, at, array.shape)
            for graph, arrays in enumerate(self.variables)
            for at, array in arrays.items()
            if array.shape != self._layout.tensors[graph][at].shape
        )

    def initialized(self) -> list[int]:
        return [
            key[1] for key in self.resources if isinstance(key, tuple) and key[0] == _INITIALIZED
        ]

    def mark_initialized(self, graph: int) -> None:
        self.resources[_INITIALIZED, graph], self.last_editor = True, None
        initializer = self._model.graphs[graph]
        for name, _ in uses([initializer], "ASSIGN_VARIABLE"):
            if variable := self._layout.variables.get(name):
                self.arrays[variable.is_assigned.name][0] = True

    def seed_streams(self) -> None:
        """Start the random streams that are still zero. One without seeds is unpredictable."""
        for operator, own in self._layout.streams.items():
            if not (stream := self.arrays[own.name]).any():
                # The peers cut each seed to a signed 32-bit number.
                given = np.array(
                    [operator.options.get(name, 0) for name in ("seed", "seed2")], np.int64
                )
                seeds = given.astype(np.int32).astype(np.uint64)
                stream[::2] = seeds if seeds.any() else np.frombuffer(os.urandom(16), np.uint64)

    def reset_variables(self, graph: int) -> None:
        for at, array in self.variables[graph].items():
            self.last_editor = None
            array.fill(_initial_value(self._model.graphs[graph].tensors[at]))

    def reset(self) -> None:
        self.last_editor = None
        self._set_resources({})
        for graph in range(len(self.variables)):
            self.reset_variables(graph)
        for array in self._layout.of_operators():
            self.arrays[array.name].fill(0)

    def save(self) -> dict[str, np.ndarray]:
        return {name: array.copy() for name, array in self._saved().items()}

    def load(self, saved: Mapping[str, ArrayLike]) -> None:
        """All of it is checked before any of it is loaded."""
        try:
            arrays = {name: np.array(value) for name, value in dict(saved).items()}
        except (TypeError, ValueError) as error:
            raise InputError("a state is a dict of arrays, as save_state returns it") from error
        self._check(arrays)
        for name, array in self._numbered().items():
            array[...] = arrays.pop(name)
        tables = {key: value for key, value in self.resources.items() if not isinstance(key, str)}
        self._set_resources(tables | arrays)
        self.seed_streams()

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._saved().values())

    def snapshot(self) -> Snapshot:
        """Values in `resources` are replaced and never written to, so they need no copy."""
        assigned = {name: array.copy() for name, array in self._assigned().items()}
        return Snapshot([x.copy() for x in self._numbered().values()], self.resources | assigned)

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
        for array, values in zip(self._numbered().values(), snapshot.variables):
            array[...] = values
        self._set_resources(snapshot.resources)

    def _set_resources(self, resources: Mapping[Any, Any]) -> None:
        self.resources.clear()
        self.resources.update(resources)
        for name, variable in self._layout.variables.items():
            self.arrays[variable.is_assigned.name][0] = name in resources or name in self._fed_back
            self.arrays[name][...] = self.resources.pop(name, 0)

    def _numbered(self) -> dict[str, np.ndarray]:
        return {x.name: self.arrays[x.name] for x in self._layout.numbered()}

    def _assigned(self) -> dict[str, np.ndarray]:
        variables = self._layout.variables.items()
        return {
            name: self.arrays[name] for name, x in variables if self.arrays[x.is_assigned.name][0]
        }

    def _saved(self) -> dict[str, np.ndarray]:
        """The variables and random streams. Hash tables, which the model fills, are left out."""
        changing = {name: value for name, value in self.resources.items() if isinstance(name, str)}
        return self._numbered() | self._assigned() | changing

    def _check(self, arrays: Mapping[str, np.ndarray]) -> None:
        graphs, current = self._model.graphs, self._saved()
        fixed = self._numbered() | {name: self.arrays[name] for name in self._layout.variables}
        shapes: dict[str, Shape | None] = {name: None for name, _ in uses(graphs, "VAR_HANDLE")}
        shapes |= {
            name: fixed_shape(read) or None for name, read in uses(graphs, "READ_VARIABLE") if read
        }
        shapes |= {name: array.shape for name, array in fixed.items()}
        always_there = current.keys() & (
            self._numbered().keys() | initialized_variables(self._model) | self._fed_back
        )
        if missing := always_there - arrays.keys():
            raise InputError(f"this state is not of this model: it lacks {sorted(missing)}")
        if unknown := arrays.keys() - current.keys() - shapes.keys():
            raise InputError(f"this state is not of this model, which has no {sorted(unknown)}")
        for name, array in arrays.items():
            dtype, shape = (current | fixed).get(name, array).dtype, shapes.get(name)
            # A variable that is not updated in place may outgrow the shape that is read of it.
            if shape is None or (name not in fixed and array.size >= math.prod(shape)):
                shape = array.shape
            if (array.dtype, array.shape) != (dtype, shape):
                raise InputError(
                    f"state {name!r} must be {dtype}{list(shape)}, "
                    f"not {array.dtype}{list(array.shape)}"
                )


def _initial_value(tensor: Tensor) -> int:
    return tensor.quantization.zero_point if tensor.quantization and tensor.type == "int8" else 0

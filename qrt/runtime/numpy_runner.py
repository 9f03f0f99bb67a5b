"""The steps that run in NumPy, on views of a plan's memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qrt.backend_cpu.layer import Environment, Layer
from qrt.bundle.image import NumpyRecord, Place
from qrt.errors import Error
from qrt.graph import OMITTED, Tensor, extents
from qrt.limits import limits
from qrt.planning.budget import Budget
from qrt.planning.configure import Call, Configuration, blamed, configure_operator, run_layer
from qrt.runtime.linker import Linked
from qrt.runtime.live import LiveArray, array_at


class NumpyRunner:
    def __init__(
        self, configuration: Configuration, linked: Linked, environment: Environment
    ) -> None:
        self._configuration, self._linked, self._environment = configuration, linked, environment
        self._unplaced: dict[tuple[int, int], np.ndarray] = {}
        self._unplaced_bytes = 0

    def locate(
        self, tensors: Sequence[Tensor], indices: Sequence[int], places: Sequence[Place | None]
    ) -> list[Any]:
        """An array or a LiveArray for each tensor that has a place, else a key in `_unplaced`."""
        locations: list[Any] = []
        for at, place in zip(indices, places):
            if place:
                locations.append(array_at(self._linked, place))
            elif at == OMITTED or tensors[at].data is not None:
                locations.append(None if at == OMITTED else tensors[at].data)
            else:
                locations.append((id(tensors), at))
        return locations

    def read(self, locations: Sequence[Any]) -> list[Any]:
        return [self._value(location) for location in locations]

    def _value(self, location: Any) -> Any:
        if type(location) is tuple:
            return self._unplaced[location]
        return location.live() if type(location) is LiveArray else location

    def write(self, locations: Sequence[Any], values: Sequence[np.ndarray]) -> None:
        for location, value in zip(locations, values):
            if type(location) is tuple:
                self._keep(location, value)
            elif location is not None:
                location[...] = value

    def action(self, step: NumpyRecord) -> Callable[[], None]:
        call = self._configuration.calls[step.call]
        operands = self.locate(call.tensors, call.numpy_operands, step.operands)
        # A result that was known beforehand is a constant, and is not written.
        computed = [
            at if call.tensors[at].data is None or call.tensors[at].is_variable else OMITTED
            for at in call.results
        ]
        results = self.locate(call.tensors, computed, step.results)
        return functools.partial(self._run, call, operands, results)

    def _keep(self, key: tuple[int, int], value: np.ndarray) -> None:
        if key in self._unplaced:
            self._unplaced_bytes -= self._unplaced.pop(key).nbytes
        total = self._unplaced_bytes + value.nbytes
        limits.check("arena_bytes", total, "the memory for its results")
        self._unplaced[key] = value.copy()  # It may be a view of the arena.
        self._unplaced_bytes = total

    def _run(self, call: Call, operands: Sequence[Any], results: Sequence[Any]) -> None:
        values = self.read(operands)
        try:  # cheaper than `blaming`, which matters in a loop of small operators
            layer = call.layer
            if layer is None or call.is_live:
                layer = self._configure_late(call, values)
                values = [values[at] if at < len(values) else None for at in layer.operands]
            self.write(results, run_layer(call, layer, values, self._environment))
        except (Error, MemoryError) as error:
            raise blamed(error, call) from error

    def _configure_late(self, call: Call, values: Sequence[np.ndarray]) -> Layer:
        operator, tensors = call.operator, call.tensors
        known = {at: tensors[at] for at in (*operator.outputs, *operator.intermediates)}
        known = {at: replace(x, shape=extents.capacities(x.shape)) for at, x in known.items()}
        for at, value in zip(operator.inputs, values):
            if at != OMITTED:
                known[at] = replace(tensors[at], shape=value.shape, data=value)
        layer = configure_operator(operator, known, self._configuration.context)
        given = (known[at] for at in operator.inputs if at != OMITTED)
        Budget(given).spend(layer, [known[at] for at in operator.outputs])
        return layer

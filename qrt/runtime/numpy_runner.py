"""The steps that run in NumPy, on views of the arena."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qrt.backend_cpu.layer import Context, Layer
from qrt.errors import Error, InputError
from qrt.graph import OMITTED
from qrt.limits import limits
from qrt.plan.memory import Buffer, View
from qrt.runtime.budget import Budget
from qrt.runtime.configure import (
    Call,
    ConfiguredGraph,
    blamed,
    blaming,
    configure_operator,
    run_layer,
)
from qrt.runtime.schedule import NumpyStep

Slot = Any
"""Where a tensor is: an array that stays in its place, or else the tensor's index."""


class NumpyRunner:
    def __init__(
        self,
        configured: ConfiguredGraph,
        context: Context,
        arena: Mapping[Buffer, np.ndarray],
        status: np.ndarray,
    ) -> None:
        self._configured, self._context, self._arena = configured, context, arena
        self.status = status
        self._loose: dict[int, np.ndarray] = {}  # the tensors that the arena cannot hold
        self._loose_bytes = 0

    def slots(self, indices: Sequence[int], views: Sequence[View | None]) -> list[Slot]:
        return [at if view is None else self._array(view) for at, view in zip(indices, views)]

    def read(self, slots: Sequence[Slot]) -> list[Any]:
        return [self._loose.get(slot) if isinstance(slot, int) else slot for slot in slots]

    def write(self, slots: Sequence[Slot], values: Sequence[np.ndarray]) -> None:
        for slot, value in zip(slots, values):
            if isinstance(slot, int):
                self._keep(slot, value)
            else:
                slot[...] = value

    def action(self, step: NumpyStep) -> Callable[[], None]:
        operands = self.slots(step.call.operands, step.operands)
        return functools.partial(
            self._run, step.call, operands, self.slots(step.call.results, step.results)
        )

    def clear_status(self) -> None:
        self.status[0] = 0

    def check_status(self) -> None:
        """Raise what native code could only note."""
        if self.status[0]:
            fault, wrong, size = self.status.tolist()
            index = fault - 1
            with blaming(index, self._configured.graph.operators[index], self._configured.tensors):
                raise InputError(f"index {wrong} is outside an axis of size {size}")

    def _keep(self, index: int, value: np.ndarray) -> None:
        if index in self._loose:
            self._loose_bytes -= self._loose.pop(index).nbytes
        limits.check("arena_bytes", self._loose_bytes + value.nbytes, "the memory for its results")
        self._loose[index] = value.copy()  # It may be a view of the arena.
        self._loose_bytes += value.nbytes

    def _array(self, view: View) -> np.ndarray:
        whole = self._arena[view.buffer] if view.buffer.data is None else view.buffer.data
        if not view.is_whole:
            whole = whole.ravel()[view.offset :][: view.size]
        return whole.reshape(view.shape)

    def _run(self, call: Call, operands: Sequence[Slot], results: Sequence[Slot]) -> None:
        tensors, values = self._configured.tensors, self.read(operands)
        try:  # cheaper than `blaming`, which matters in a loop of small operators
            layer = call.layer
            if layer is None:
                layer = self._configure_late(call, values)
                values = [values[at] if at < len(values) else None for at in layer.operands]
            self.write(results, run_layer(call, layer, values, tensors))
        except (Error, MemoryError) as error:
            raise blamed(error, call.index, call.operator, tensors) from error

    def _configure_late(self, call: Call, values: Sequence[np.ndarray]) -> Layer:
        operator, tensors = call.operator, self._configured.tensors
        known = {at: tensors[at] for at in (*operator.outputs, *operator.intermediates)}
        for at, value in zip(operator.inputs, values):
            if at != OMITTED:
                known[at] = replace(tensors[at], shape=value.shape, data=value)
        layer = configure_operator(operator, known, self._context)
        given = (known[at] for at in operator.inputs if at != OMITTED)
        Budget(given).spend(layer, [known[at] for at in operator.outputs])
        return layer

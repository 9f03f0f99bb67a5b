"""One graph as the peers show it: numbered tensors to resize, allocate, set and get."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from qrt.errors import Error, InputError
from qrt.graph import Graph, Shape
from qrt.interpreter.allocation import Allocation
from qrt.interpreter.details import Details, tensor_details
from qrt.interpreter.errors import (
    ArgumentTypeError,
    RunError,
    converted,
    raised_as,
    require_resizable,
)
from qrt.interpreter.history import History, StateUse
from qrt.interpreter.inputs import blank
from qrt.interpreter.last_run import LastRun
from qrt.interpreter.loans import Loans
from qrt.runtime import copying
from qrt.runtime.session import Session
from qrt.runtime.values import as_array


class Subgraph:
    """Checks each call, and finds the part that has the tensor. Only its parts change.

    A small model feels each Python call, so `set`, `invoke` and `get` use the parts' fields.
    """

    def __init__(self, session: Session, index: int, history: History) -> None:
        """All the graphs of an interpreter share one `history`."""
        self._session = session
        state_use = StateUse.of(session.model, index)
        self._history = history if state_use.is_recorded else None
        self._variables = session.state.variables[index]
        self._allocation = Allocation(session, index, state_use)
        self._output_positions = {at: position for position, at in enumerate(self.graph.outputs)}
        self._last_run = LastRun(session, self.graph, self._allocation, self._history)
        self._loans = Loans()

    @property
    def graph(self) -> Graph:
        return self._allocation.graph

    def details(self, index: int) -> Details:
        at = self._checked(index)
        return tensor_details(self.graph.tensors[at], at, self._shape(at))

    def resize(self, index: int, shape: Shape, strict: bool) -> None:
        if self._loans:
            raise self._loans.refusal()
        shapes = self._allocation.shapes
        at = index if type(index) is int and index in shapes else self._checked(index)
        present = shapes.get(at) or self._shape(at)
        if strict or (shape and min(shape) < 0):
            allowed = self.graph.tensors[at].shape_signature or present
            require_resizable(f"tensor {at}", allowed, shape, strict)
        if shape == present:
            return
        if at in shapes:
            shapes[at] = shape
        self._allocation.is_ready = False

    def allocate(self) -> None:
        if self._loans:
            raise self._loans.refusal()
        if self._allocation.is_ready:
            return
        try:
            self._allocation.allocate()
        except (Error, MemoryError) as error:
            raise converted(error, RunError) from error
        self._last_run.results, self._last_run.held = None, {}

    def is_ready_for(self, indices: dict[str, int], values: dict[str, Any]) -> bool:
        """Whether resizing to these named values, and allocating, would do nothing."""
        for name, at in indices.items():
            value = values[name]
            if type(value) is not np.ndarray or value.shape != self._allocation.shapes.get(at):
                return False
        return self._allocation.is_ready and not self._loans

    def invoke(self) -> None:
        allocation = self._allocation
        last = self._last_run
        if self._loans:
            raise self._loans.refusal()
        if not allocation.is_ready:
            raise RunError("call allocate_tensors() before invoke(), and again after a resize")
        try:
            with self._session.lock:
                if last.needs_update:
                    allocation.update(last.prepare_next())
                if self._history is None:
                    allocation.runs += 1
                else:
                    last.record = self._history.record(allocation.for_history)
                last.results = allocation.run()
        except BaseException as error:  # After Ctrl-C too, there is no whole run to show or repeat.
            self._session.state.last_editor, last.results = None, None
            if isinstance(error, Error | MemoryError):
                raise converted(error, RunError) from error
            raise

    def set(self, index: int, value: Any) -> None:
        allocation = self._allocation
        input = allocation.inputs.get(index) if type(index) is int else None
        is_settled = allocation.is_ready and not self._loans
        if is_settled and input and input.is_plain and input.set(value, allocation.runs):
            return
        at = self._checked(index)
        tensor, shape = self.graph.tensors[at], self._shape(at)
        array = as_array(value, tensor)
        for found, needed in (
            (array.dtype.name, tensor.dtype.name),
            (list(array.shape), list(shape)),
        ):
            if found != needed:
                raise InputError(f"tensor {at} {tensor.name!r} must be {needed}, not {found}")
        if self._is_constant(at):
            allocation.set_constant(at, array)
            self._last_run.needs_update = True
        else:
            self._writable(at)[...] = array

    def get(self, index: int) -> Any:
        last = self._last_run
        position = self._output_positions.get(index) if type(index) is int else None
        if position is not None and last.results and self._allocation.is_ready and not last.held:
            array = last.results[position]
        else:
            array = self._array(self._checked(index))
        return copying.copy(array) if array.ndim or array.dtype.hasobject else array[()]

    def view(self, index: int) -> np.ndarray:
        return self._loans.lend(self._writable(self._checked(index)))

    def _checked(self, index: int) -> int:
        try:
            at = operator.index(index)
        except TypeError:
            raise ArgumentTypeError(
                f"a tensor is given by the 'index' in its details, not by {index!r}"
            ) from None
        if not 0 <= at < len(self.graph.tensors):
            raise InputError(f"there is no tensor {at}: the graph has {len(self.graph.tensors)}")
        return at

    def _is_constant(self, at: int) -> bool:
        return self.graph.tensors[at].has_data and at not in self._allocation.shapes

    def _shape(self, at: int) -> Shape:
        if at in self._allocation.shapes:
            return self._allocation.shapes[at]
        if (settled := self._last_run.shape(at)) is not None:
            return settled
        program = self._allocation.program
        with raised_as(RunError), self._session.lock:
            planned = program.exact_shape(at) if program else None
        return self.graph.tensors[at].shape if planned is None or -1 in planned else planned

    def _writable(self, at: int) -> np.ndarray:
        array, allocation = self._array(at), self._allocation
        if at in allocation.inputs:
            return allocation.inputs[at].writable(allocation.runs)
        if at in self._variables:
            self._session.state.last_editor = None
        elif not self._is_constant(at) and at not in self._last_run.held:
            array = array.copy()  # since it may be the plan's own memory
            self._last_run.hold(at, array)
        return array

    def _array(self, at: int) -> np.ndarray:
        tensor, last = self.graph.tensors[at], self._last_run
        if self._is_constant(at):
            assert tensor.data is not None
            return tensor.data
        if not self._allocation.is_ready:
            raise InputError(f"tensor {at} has no memory yet: call allocate_tensors() first")
        if at in self._allocation.inputs:
            return self._allocation.inputs[at].array
        if at in self._variables:
            return self._variables[at]
        if at not in last.computed:
            raise InputError(f"tensor {at} {tensor.name!r} has no value: no operator writes it")
        if last.results is None and at not in last.held:
            last.hold(at, blank(tensor, self._shape(at)))
        return last.value(at)

"""One graph as the peers show it: numbered tensors to resize, allocate, set and get.

Plans keep no inner tensors. The first read of one repeats the last run with that tensor as an
output, and later runs return it too, for as long as it is read after each.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from qrt.errors import Error, InputError
from qrt.format.tensors import check_size
from qrt.graph import Graph, Shape
from qrt.graph.calls import draws_random_numbers, has_state
from qrt.interpreter.details import Details, tensor_details
from qrt.interpreter.errors import ArgumentTypeError, RunError, converted, raised_as
from qrt.interpreter.history import History, Record
from qrt.interpreter.inputs import Input, blank, runner
from qrt.runtime.dispatch import Dispatcher
from qrt.runtime.instance import Results
from qrt.runtime.live import LiveArray
from qrt.runtime.program import Program
from qrt.runtime.recent import Recent
from qrt.runtime.session import Session
from qrt.runtime.values import as_array


def _require_resizable(index: int, allowed: Shape, shape: Shape) -> None:
    fits = len(shape) == len(allowed) and all(a in (n, -1) for a, n in zip(allowed, shape))
    is_negative = min(shape, default=0) < 0
    if is_negative or not fits:
        rule = "a size is negative" if is_negative else "strict=True only changes a dimension of -1"
        raise RunError(
            f"cannot resize tensor {index} from {list(allowed)} to {list(shape)}: {rule}"
        )


class _Loan:
    """The base of a view that the user holds. It lives as long as the view or any slice of it."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self.__array_interface__ = array.__array_interface__


class Subgraph:
    def __init__(self, session: Session, index: int, main: Subgraph | None = None) -> None:
        """All the graphs of an interpreter share the history of its `main` one."""
        self._session, self._index, self._model = session, index, session.model
        self._variables = session.state.variables[index]
        self._shapes = {at: self.graph.tensors[at].shape for at in self.graph.inputs}
        self._shapes |= {at: array.shape for at, array in self._variables.items()}
        self._dispatchers: Recent[Dispatcher] = Recent()  # by the tensors that they return
        self._program: Program | None = None  # as last allocated
        self._run: Callable[[], Results] | None = None  # None until allocated
        self._selected_run: Callable[[], Results] | None = None  # the same, but kept by a resize
        self._inputs: dict[int, Input] = {}
        self._input_arrays: list[np.ndarray] = []  # for a history, with which none is swapped
        self._runs = 0  # since it was allocated
        self._returned = self.graph.outputs  # by self._run
        self._output_count = len(self._returned)
        self._returns_inner = False
        self._output_positions = {at: position for position, at in enumerate(self._returned)}
        self._results: Results = ()  # of the last run, which may lie in the plan's memory
        self._values: dict[int, np.ndarray] = {}  # others of the last run, and those on loan
        self._inner_read: set[int] = set()  # since the last run
        self._loans: set[weakref.ref[_Loan]] = set()
        entries = {0, index, *(signature.graph for signature in self._model.signatures.values())}
        keeps_state = any(has_state(self._model, entry) for entry in entries)
        # Another entry point can change it between two runs, and a user can set variable tensors.
        self._state_is_shared = keeps_state and (len(entries) > 1 or bool(self._variables))
        draws = draws_random_numbers(self._model, index)
        self._changes_state = draws or (keeps_state and has_state(self._model, index))
        self._shared_history: History = main._shared_history if main else History(session.state)
        self._history = self._shared_history if keeps_state or draws else None
        self._last_run: Record
        self._siblings: weakref.WeakSet[Subgraph] = main._siblings if main else weakref.WeakSet()
        self._siblings.add(self)

    @property
    def graph(self) -> Graph:
        return self._session.model.graphs[self._index]

    def details(self, index: int) -> Details:
        at = self._checked(index)
        return tensor_details(self.graph.tensors[at], at, self._shape(at))

    def resize(self, index: int, shape: Shape, strict: bool) -> None:
        if self._loans:
            self._require_no_loans()
        at = index if type(index) is int and index in self._shapes else self._checked(index)
        present = self._shapes.get(at) or self._shape(at)
        if strict or (shape and min(shape) < 0):
            _require_resizable(at, self.graph.tensors[at].shape_signature or present, shape)
        if shape == present:
            return
        # The shapes of all other tensors follow from these.
        if at in self._shapes:
            self._shapes[at] = shape
        self._run = None

    def allocate(self) -> None:
        if self._loans:
            self._require_no_loans()
        if self._run is not None:
            return
        program, shapes = self._program, tuple(map(self._shapes.__getitem__, self._inputs))
        try:
            if program and self._selected_run and not self._variables and program.move_to(shapes):
                self._prepare_inputs(program)
                self._run = self._selected_run
            else:
                with self._session.lock:
                    self._plan()
        except (Error, MemoryError) as error:
            raise converted(error, RunError) from error
        self._results, self._values, self._runs = (), {}, 0
        for input in self._inputs.values():
            input.set_after = 0

    def is_ready_for(self, indices: dict[str, int], values: dict[str, Any]) -> bool:
        """Whether resizing to these named values, and allocating, would do nothing."""
        for name, at in indices.items():
            value = values[name]
            if type(value) is not np.ndarray or value.shape != self._shapes.get(at):
                return False
        return self._run is not None and not self._loans

    def invoke(self) -> None:
        if self._loans:
            self._require_no_loans()
        if self._run is None:
            raise RunError("call allocate_tensors() before invoke(), and again after a resize")
        try:
            with self._session.lock:
                is_watched = self._values or self._returns_inner or self._inner_read
                if is_watched or self._model is not self._session.model:
                    self._values = {}
                    self._select_for_next_run()
                if self._history and self._program:
                    self._last_run = self._history.record(
                        self._program, self._input_arrays, self._changes_state
                    )
                self._results = self._run()
                self._runs += 1
        except BaseException as error:  # After Ctrl-C too, there is no whole run to show or repeat.
            self._session.state.last_editor, self._results, self._runs = None, (), 0
            if isinstance(error, Error | MemoryError):
                raise converted(error, RunError) from error
            raise

    def set(self, index: int, value: Any) -> None:
        input = self._inputs.get(index) if type(index) is int else None
        if input and self._run and not self._loans and type(value) is np.ndarray:
            present = input.array
            if value.shape == present.shape and value.dtype == present.dtype and input.is_plain:
                if not self._history and input.set_after != self._runs:
                    input.swap(self._runs)
                input.array[...] = value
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
            self._set_constant(at, array)
        else:
            self._writable(at)[...] = array

    def get(self, index: int) -> Any:
        # Outputs take the short way.
        position = self._output_positions.get(index) if type(index) is int else None
        if position is not None and self._results and self._run and not self._values:
            array = self._results[position]
        else:
            array = self._array(self._checked(index))
        return array.copy() if array.ndim or array.dtype.hasobject else array[()]

    def view(self, index: int) -> np.ndarray:
        loan = _Loan(self._writable(self._checked(index)))
        self._loans.add(weakref.ref(loan, self._loans.discard))
        return np.asarray(loan)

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

    def _require_no_loans(self) -> None:
        if self._loans:
            raise RunError(
                "an array from tensor()() is still held, and would go stale: "
                "keep the function that tensor() returns, or use get_tensor()"
            )

    def _is_constant(self, at: int) -> bool:
        return self.graph.tensors[at].has_data and at not in self._shapes

    def _shape(self, at: int) -> Shape:
        if at in self._shapes:
            return self._shapes[at]
        if at in self._values:
            return self._values[at].shape
        if self._results and at in self._returned:
            return self._results[self._returned.index(at)].shape
        with raised_as(RunError), self._session.lock:
            planned = self._program.exact_shape(at) if self._program else None
        return self.graph.tensors[at].shape if planned is None or -1 in planned else planned

    def _plan(self) -> None:
        if self._program is None:
            self._session.images.require_supported(self._index)
            for at in self.graph.inputs:
                self._inputs[at] = Input(self.graph.tensors[at], self._shapes[at])
        for at in self._variables:
            self._allocate_state(at, self._shapes[at])
        self._select(self._returned)
        self._session.state.reset_variables(self._index)

    def _allocate_state(self, at: int, shape: Shape) -> None:
        if self._variables[at].shape != shape:
            check_size(shape, self._variables[at].dtype)
            self._session.state.resize(self._index, at, shape)
            self._dispatchers = Recent()

    def _set_constant(self, at: int, value: np.ndarray) -> None:
        """Plans have its values packed into them, so the next run plans a changed model."""
        model, tensors = self._session.model, list(self.graph.tensors)
        tensors[at] = replace(tensors[at], data=value.copy())
        graphs = list(model.graphs)
        graphs[self._index] = replace(self.graph, tensors=tuple(tensors))
        with self._session.lock:
            self._session.use_model(replace(model, graphs=tuple(graphs)))

    def _writable(self, at: int) -> np.ndarray:
        array = self._array(at)
        if at in self._inputs:
            return array if self._history else self._inputs[at].writable(self._runs)
        if at in self._variables:
            self._session.state.last_editor = None
        elif not self._is_constant(at) and at not in self._values:
            array = self._values[at] = array.copy()  # since it may be the plan's own memory
        return array

    def _array(self, at: int) -> np.ndarray:
        tensor = self.graph.tensors[at]
        if self._is_constant(at):
            assert tensor.data is not None
            return tensor.data
        if self._run is None:
            raise InputError(f"tensor {at} has no memory yet: call allocate_tensors() first")
        if at in self._inputs:
            return self._inputs[at].array
        if at in self._variables:
            return self._variables[at]
        if at not in self._computed:
            raise InputError(f"tensor {at} {tensor.name!r} has no value: no operator writes it")
        if not self._runs and at not in self._values:
            self._values[at] = blank(tensor, self._shape(at))
        if self._runs and at not in self._output_positions:
            self._inner_read.add(at)
        if at not in self._values and at not in self._returned:
            self._repeat_last_run()
        if at in self._values:
            return self._values[at]
        result = self._results[self._returned.index(at)]
        return result.live() if isinstance(result, LiveArray) else result

    @functools.cached_property
    def _computed(self) -> frozenset[int]:
        return frozenset(at for op in self.graph.operators for at in op.outputs)

    def _with_inner_read(self) -> tuple[int, ...]:
        # Who reads a second tensor may well read them all, and should not wait for a plan each.
        inner = self._inner_read if len(self._inner_read) <= 1 else self._computed
        return (*self.graph.outputs, *sorted(inner.difference(self.graph.outputs)))

    def _program_for(self, returned: tuple[int, ...]) -> Program:
        dispatcher = self._dispatchers.get(returned, lambda: self._new_dispatcher(returned))
        return dispatcher.get(tuple(map(self._shapes.__getitem__, self._inputs)))

    def _new_dispatcher(self, returned: tuple[int, ...]) -> Dispatcher:
        return Dispatcher(self._session, self._index, returned)

    def _select_for_next_run(self) -> None:
        returned = self._with_inner_read()
        self._inner_read.clear()
        if self._model is not self._session.model:
            self._model, self._dispatchers = self._session.model, Recent()
        elif returned == self._returned:
            return
        self._select(returned)

    def _select(self, returned: tuple[int, ...]) -> None:
        self._program = program = self._program_for(returned)
        self._returned, self._returns_inner = returned, len(returned) > self._output_count
        inputs = list(self._inputs.values())
        self._run, self._selected_run = None, None  # in case an input is too large
        self._prepare_inputs(program)
        self._selected_run = runner(program, inputs, state_is_shared=self._state_is_shared)
        self._run = self._selected_run

    def _prepare_inputs(self, program: Program) -> None:
        # Repeating a run overwrites the inputs of the plans that it uses.
        rooms = None if self._history or self._returns_inner else program.input_rooms
        arrays: list[np.ndarray] = []
        for at, input in self._inputs.items():
            input.prepare(self._shapes[at], rooms[len(arrays)] if rooms else None)
            arrays.append(input.array)
        self._input_arrays = arrays

    def _repeat_last_run(self) -> None:
        """With the same kernels, so the values are those that gave the outputs."""
        returned = self._with_inner_read()
        with raised_as(RunError), self._session.lock, contextlib.ExitStack() as stack:
            for subgraph in self._siblings:  # The history replays their plans too.
                subgraph._results = [array.copy() for array in subgraph._results]
                for input in subgraph._inputs.values():
                    stack.enter_context(input.unbound())
            if self._history:
                inputs = stack.enter_context(self._history.before(self._last_run))
            else:
                inputs = [input.of_last_run(self._runs) for input in self._inputs.values()]
            results = self._program_for(returned).run(inputs)
        outputs = dict(zip(self._returned, self._results))
        self._values = dict(zip(returned, results)) | outputs | self._values

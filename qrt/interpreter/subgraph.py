"""One graph as the peers show it: numbered tensors to resize, allocate, set and get.

Plans keep no inner tensors. The first read of one repeats the last run with that tensor as an
output, and later runs return it too, for as long as it is read after each.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qrt.errors import Error, InputError
from qrt.format.tensors import check_size
from qrt.graph import Shape
from qrt.interpreter.details import Details, tensor_details
from qrt.interpreter.errors import ArgumentTypeError, RunError, raised_as
from qrt.runtime.program import Program, Programs
from qrt.runtime.session import Session
from qrt.runtime.state import Snapshot
from qrt.runtime.support import draws_random_numbers, has_state
from qrt.runtime.values import as_array


class _Loan:
    """The base of a view that the user holds. It lives as long as the view or any slice of it."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self.__array_interface__ = array.__array_interface__


class Subgraph:
    def __init__(self, session: Session, index: int) -> None:
        self._session, self._index = session, index
        self.graph = session.model.graphs[index]
        self._variables = session.state.variables[index]
        self._positions = {at: position for position, at in enumerate(self.graph.inputs)}
        self._shapes = [self.graph.tensors[at].shape for at in self.graph.inputs]
        self._programs: Programs | None = None
        self._program: Program | None = None  # as last allocated
        self._run: Callable[[Any], list[np.ndarray]] | None = None  # None until allocated
        self._inputs: list[np.ndarray] = []
        self._always_returned = self.graph.outputs
        if draws_random_numbers(session.model, index):  # such a run cannot be repeated
            self._always_returned += tuple(sorted(self._computed))
        self._returned = self._always_returned  # by self._run
        self._values: dict[int, np.ndarray] = {}  # of the last run
        self._inner_read: set[int] = set()  # since the last run
        self._last_inputs: Sequence[np.ndarray] | None = None
        self._state_before: Snapshot | None = None
        self._has_state = has_state(session.model, index)
        self._loans: set[weakref.ref[_Loan]] = set()

    def details(self, index: int) -> Details:
        at = self._checked(index)
        return tensor_details(self.graph.tensors[at], at, self._shape(at))

    def resize(self, index: int, shape: Shape, strict: bool) -> None:
        self._require_no_loans()
        at = self._checked(index)
        tensor = self.graph.tensors[at]
        allowed = tensor.shape_signature or self._shape(at)
        fits = len(shape) == len(allowed) and all(a in (n, -1) for a, n in zip(allowed, shape))
        if min(shape, default=0) < 0 or (strict and not fits):
            rule = "strict=True only changes a dimension of -1" if strict else "a size is negative"
            raise RunError(
                f"cannot resize tensor {at} from {list(allowed)} to {list(shape)}: {rule}"
            )
        if shape == self._shape(at):
            return
        if at in self._variables:
            raise RunError(f"tensor {at} is state, which keeps the shape that the model gives it")
        # The shapes of all other tensors follow from the inputs'.
        if at in self._positions:
            self._shapes[self._positions[at]] = shape
        self._run = None

    def allocate(self) -> None:
        self._require_no_loans()
        if self._run is not None:
            return
        with raised_as(RunError), self._session.lock:
            kept = dict(enumerate(self._inputs))
            self._inputs = [
                kept[n] if n in kept and kept[n].shape == self._shapes[n] else self._zeros(at)
                for n, at in enumerate(self.graph.inputs)
            ]
            self._select(self._returned)
            self._session.state.reset_variables(self._index)
        self._values, self._last_inputs = {}, None

    def invoke(self) -> None:
        if self._loans:
            self._require_no_loans()
        if self._run is None:
            raise RunError("call allocate_tensors() before invoke(), and again after a resize")
        try:
            with self._session.lock:
                if self._inner_read or self._returned is not self._always_returned:
                    self._select(self._with_inner_read())
                    self._inner_read.clear()
                state = self._session.state
                before = state.snapshot() if self._has_state or state.resources else None
                inputs = tuple(self._inputs)
                self._values = dict(zip(self._returned, self._run(inputs)))
                self._last_inputs, self._state_before = inputs, before
        except (Error, MemoryError):
            with raised_as(RunError):  # only now, since entering it takes as long as a small run
                raise

    def set(self, index: int, value: Any) -> None:
        position = self._positions.get(index) if type(index) is int else None
        if position is not None and self._run is not None and not self._loans:
            present = self._inputs[position]
            if (
                type(value) is np.ndarray
                and value.shape == present.shape
                and value.dtype == present.dtype
                and not value.dtype.hasobject
            ):
                # A new array, since the last run's inputs may be needed again.
                self._inputs[position] = value.copy()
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
        if tensor.data is not None and at not in self._positions:
            raise InputError(f"tensor {at} {tensor.name!r} is a constant of the model")
        self._writable(at)[...] = array

    def get(self, index: int) -> Any:
        # Outputs take the short way.
        array = self._values.get(index) if type(index) is int else None
        if array is None or self._run is None or index not in self.graph.outputs:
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

    def _shape(self, at: int) -> Shape:
        if at in self._positions:
            return self._shapes[self._positions[at]]
        if at in self._values:
            return self._values[at].shape
        return self._program.shape(at) if self._program else self.graph.tensors[at].shape

    def _zeros(self, at: int) -> np.ndarray:
        tensor, shape = self.graph.tensors[at], self._shape(at)
        check_size(shape, tensor.dtype)
        return np.full(shape, b"" if tensor.type == "string" else 0, tensor.dtype)

    def _writable(self, at: int) -> np.ndarray:
        array = self._array(at)
        if at in self._positions and any(array is used for used in self._last_inputs or ()):
            array = self._inputs[self._positions[at]] = array.copy()
        return array

    def _array(self, at: int) -> np.ndarray:
        tensor = self.graph.tensors[at]
        if tensor.data is not None and at not in self._positions and not tensor.is_variable:
            return tensor.data
        if self._run is None:
            raise InputError(f"tensor {at} has no memory yet: call allocate_tensors() first")
        if at in self._positions:
            return self._inputs[self._positions[at]]
        if at in self._variables:
            return self._variables[at]
        if at not in self._computed:
            raise InputError(f"tensor {at} {tensor.name!r} has no value: no operator writes it")
        if self._last_inputs is None:
            return self._values.setdefault(at, self._zeros(at))
        if at not in self._always_returned:
            self._inner_read.add(at)
        if at not in self._values:
            self._repeat_last_run(self._last_inputs)
        return self._values[at]

    @functools.cached_property
    def _computed(self) -> frozenset[int]:
        return frozenset(at for op in self.graph.operators for at in op.outputs)

    def _with_inner_read(self) -> tuple[int, ...]:
        always = self._always_returned
        return (*always, *sorted(self._inner_read)) if self._inner_read else always

    def _program_for(self, returned: tuple[int, ...], jit: bool = True) -> Program:
        self._programs = self._programs or Programs(self._session, self._index)
        return self._programs.get(tuple(self._shapes), returned, jit)

    def _select(self, returned: tuple[int, ...]) -> None:
        self._program = self._program_for(returned)
        self._run, self._returned = self._program.run, returned

    def _repeat_last_run(self, inputs: Sequence[np.ndarray]) -> None:
        # Who reads a second tensor may well read them all, and should not wait for a plan each.
        few = len(self._inner_read) == 1
        returned = self._with_inner_read() if few else tuple(sorted(self._computed))
        past = self._state_before
        rewound = self._session.state.rewound(past) if past else contextlib.nullcontext()
        with raised_as(RunError), self._session.lock, rewound:
            results = self._program_for(returned, jit=few).run(inputs)
        self._values = dict(zip(returned, results)) | self._values

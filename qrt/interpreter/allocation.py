"""What allocate_tensors() makes: a graph's input arrays, and the program that runs on them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qrt.format.tensors import check_size
from qrt.graph import Shape
from qrt.graph.builder import with_changed_tensors, with_graph
from qrt.interpreter.history import Runs, StateUse
from qrt.interpreter.inputs import Input, runner
from qrt.runtime.dispatch import Dispatcher
from qrt.runtime.instance import Results
from qrt.runtime.program import Program
from qrt.runtime.recent import Recent
from qrt.runtime.session import Session


class Allocation:
    """`run` runs `program` on `inputs`, and gives the tensors in `returned`."""

    run: Callable[[], Results]
    for_history: Runs  # if its runs are recorded

    def __init__(self, session: Session, index: int, state_use: StateUse) -> None:
        self._session, self._index, self._state_use = session, index, state_use
        self._variables = session.state.variables[index]
        self.graph = graph = session.model.graphs[index]  # with the constants as last set
        # Of the inputs and the variable tensors. The shapes of all others follow from these.
        self.shapes = {at: graph.tensors[at].shape for at in graph.inputs}
        self.shapes |= {at: array.shape for at, array in self._variables.items()}
        self.inputs: dict[int, Input] = {}
        self.returned = graph.outputs
        self.program: Program | None = None
        self.is_ready = False  # whether `run` is there, and for the present shapes
        self.runs = 0  # that no History has, by which an input knows its first write after one
        self._dispatchers: Recent[Dispatcher] = Recent()  # by the tensors that they return

    def allocate(self) -> None:
        program, shapes = self.program, tuple(map(self.shapes.__getitem__, self.inputs))
        if program and not self._variables and program.move_to(shapes):
            self._prepare_inputs(program)
            self.is_ready = True
            return
        with self._session.lock:
            if not self.inputs:
                self._session.bundles.require_supported(self._index)
                graph = self.graph
                self.inputs = {at: Input(graph.tensors[at], self.shapes[at]) for at in graph.inputs}
            for at in self._variables:
                self._resize_variable(at, self.shapes[at])
            self._take_constants()
            self._select(self.returned)
            self._session.state.reset_variables(self._index)

    def set_constant(self, at: int, value: np.ndarray) -> None:
        """It counts from the next `update`, so that the last run can still be repeated."""
        tensor = replace(self.graph.tensors[at], data=value.copy())
        self.graph = with_changed_tensors(self.graph, {at: tensor})

    def update(self, returned: tuple[int, ...]) -> None:
        """Make `run` give these tensors, with the constants as they were last set."""
        if self._take_constants() or returned != self.returned:
            self._select(returned)

    def program_for(self, returned: tuple[int, ...]) -> Program:
        dispatcher = self._dispatchers.get(
            returned, lambda: Dispatcher(self._session, self._index, returned)
        )
        return dispatcher.get(tuple(map(self.shapes.__getitem__, self.inputs)))

    def _take_constants(self) -> bool:
        """Whether any was set. Plans have the old values packed into them, and are dropped."""
        model = self._session.model
        if self.graph is model.graphs[self._index]:
            return False
        self._session.use_model(with_graph(model, self._index, self.graph))
        self.program, self.is_ready, self._dispatchers = None, False, Recent()
        return True

    def _select(self, returned: tuple[int, ...]) -> None:
        program = self.program_for(returned)
        self.program, self.is_ready = None, False  # in case an input is too large
        self.returned = returned
        self._prepare_inputs(program)
        inputs = list(self.inputs.values())
        self.run = runner(program, inputs, state_is_shared=self._state_use.is_shared)
        self.program, self.is_ready = program, True

    def _resize_variable(self, at: int, shape: Shape) -> None:
        if self._variables[at].shape != shape:
            check_size(shape, self._variables[at].dtype)
            self._session.state.resize(self._index, at, shape)
            self._dispatchers = Recent()

    def _prepare_inputs(self, program: Program) -> None:
        # Repeating a run overwrites the inputs of the plans that it uses, so none may lie there.
        may_repeat = self._state_use.is_recorded or self.returned != self.graph.outputs
        live = None if may_repeat else program.live_inputs
        for position, (at, input) in enumerate(self.inputs.items()):
            input.prepare(self.shapes[at], live[position] if live else None, self.runs)
        if self._state_use.is_recorded:
            arrays = [input.array for input in self.inputs.values()]
            self.for_history = Runs(program, arrays, self._state_use.is_changed)

"""Enough of a stateful model's past to repeat a run, without a snapshot for each."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qrt.graph import Model
from qrt.graph.calls import draws_random_numbers, has_state
from qrt.interpreter.inputs import Input
from qrt.runtime.program import Program
from qrt.runtime.state import Snapshot, State

if TYPE_CHECKING:
    from qrt.interpreter.last_run import LastRun

_MOST_RUNS = 256  # to replay
_LEAST_BYTES = 1 << 20  # of inputs that may pile up, however small the state is

Runs = list[tuple[Program, list[np.ndarray]]]
RecordedRun = tuple[list[np.ndarray], Snapshot, Runs, int]
"""A run's inputs, a snapshot, the runs since that, and how many of them came before this one."""


class StateUse(NamedTuple):
    """How one graph's runs bear on the model's state, random streams included."""

    is_recorded: bool  # Repeating a run takes the state that it started from.
    is_changed: bool  # by this graph's runs
    is_shared: bool  # Another entry point, or a user who sets a variable tensor, can change it.

    @classmethod
    def of(cls, model: Model, index: int) -> StateUse:
        entries = {0, index, *(signature.graph for signature in model.signatures.values())}
        stateful = {entry for entry in entries if has_state(model, entry)}
        has_variables = any(tensor.is_variable for tensor in model.graphs[index].tensors)
        draws = draws_random_numbers(model, index)
        return cls(
            is_recorded=draws or bool(stateful),
            is_changed=draws or index in stateful,
            is_shared=bool(stateful) and (len(entries) > 1 or has_variables),
        )


class History:
    """A snapshot of the state, and the runs that have changed it since, of any signature."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._snapshot: Snapshot
        self._runs: Runs = []
        self._bytes_left = 0
        self.last_runs: weakref.WeakSet[LastRun] = (
            weakref.WeakSet()
        )  # of the graphs that it records

    def record(self, program: Program, inputs: Iterable[Input], changes_state: bool) -> RecordedRun:
        """Call it before each run."""
        count = len(self._runs)
        if self._state.last_editor is not self or count >= _MOST_RUNS or self._bytes_left <= 0:
            state = self._state
            self._snapshot, self._runs, state.last_editor = state.snapshot(), [], self
            self._bytes_left, count = max(state.nbytes, _LEAST_BYTES), 0
        copies = []
        for input in inputs:  # For a small model, this is quicker than `map` and `sum`.
            copies.append(input.array.copy())
            self._bytes_left -= input.array.nbytes * changes_state
        if changes_state:
            self._runs.append((program, copies))
        return copies, self._snapshot, self._runs, count

    @contextlib.contextmanager
    def before(self, record: RecordedRun) -> Iterator[list[np.ndarray]]:
        """Go back to the state that a run started from. It gives that run's inputs."""
        inputs, snapshot, runs, count = record
        with self._state.rewound(snapshot):
            for program, earlier in runs[:count]:
                program.replay(earlier)
            yield inputs

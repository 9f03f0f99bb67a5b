"""Enough of a stateful model's past to repeat a run, at far less than a snapshot a run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from qrt.runtime.program import Program
from qrt.runtime.state import Snapshot, State

_MOST_RUNS = 256  # to replay
_LEAST_BYTES = 1 << 20  # of inputs that may pile up, however small the state is

Runs = list[tuple[Program, list[np.ndarray]]]
Record = tuple[list[np.ndarray], Snapshot, Runs, int]
"""A run's inputs, a checkpoint, the runs since that, and how many of them came before this one."""


class History:
    """A checkpoint of the state, and the runs that have changed it since, of any signature."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._checkpoint: Snapshot
        self._runs: Runs = []
        self._bytes_left = 0

    def record(self, program: Program, inputs: Sequence[np.ndarray], changes_state: bool) -> Record:
        """Call it before each run."""
        state, count = self._state, len(self._runs)
        if state.last_editor is not self or count >= _MOST_RUNS or self._bytes_left <= 0:
            self._checkpoint, self._runs, state.last_editor = state.snapshot(), [], self
            self._bytes_left, count = max(state.nbytes, _LEAST_BYTES), 0
        copies = []
        for x in inputs:  # For a small model, this is quicker than `map` and `sum`.
            copies.append(x.copy())
            self._bytes_left -= x.nbytes * changes_state
        if changes_state:
            self._runs.append((program, copies))
        return copies, self._checkpoint, self._runs, count

    @contextlib.contextmanager
    def before(self, record: Record) -> Iterator[list[np.ndarray]]:
        """Go back to the state that a run started from. It gives that run's inputs."""
        inputs, checkpoint, runs, count = record
        with self._state.rewound(checkpoint):
            for program, earlier in runs[:count]:
                program.replay(earlier)
            yield inputs

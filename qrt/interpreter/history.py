"""Enough of a stateful graph's past to repeat its last run, at far less than a snapshot a run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from qrt.runtime.program import Program
from qrt.runtime.state import Snapshot, State

_MOST_RUNS = 256  # to replay
_LEAST_BYTES = 1 << 20  # of inputs that may pile up, however small the state is


class History:
    """A checkpoint of the state, and the inputs of the runs since."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._checkpoint: Snapshot | None = None
        self._runs: list[tuple[Program, list[np.ndarray]]] = []
        self._most_runs = 0

    def record(self, program: Program, inputs: Sequence[np.ndarray]) -> None:
        """Call it before each run."""
        state = self._state
        if state.last_editor is not self or len(self._runs) >= self._most_runs:
            self._checkpoint, self._runs, state.last_editor = state.snapshot(), [], self
            room = max(state.nbytes, _LEAST_BYTES)
            self._most_runs = min(room // (sum(x.nbytes for x in inputs) + 1), _MOST_RUNS)
        self._runs.append((program, [*map(np.ndarray.copy, inputs)]))

    @property
    def last_inputs(self) -> list[np.ndarray]:
        return self._runs[-1][1]

    @contextlib.contextmanager
    def before_the_last_run(self) -> Iterator[None]:
        assert self._checkpoint
        with self._state.rewound(self._checkpoint):
            for program, inputs in self._runs[:-1]:
                program.compute(inputs)
            yield

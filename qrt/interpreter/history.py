"""Enough of a stateful model's past to repeat a run, without a snapshot for each."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from qrt.graph import Model
from qrt.graph.calls import draws_random_numbers, has_state
from qrt.runtime.program import Program
from qrt.runtime.state import State

if TYPE_CHECKING:
    from qrt.interpreter.last_run import LastRun

_MOST_RUNS = 256  # to replay
_LEAST_BYTES = 1 << 20  # of inputs that may pile up, however small the state is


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


class Runs:
    """What the runs on one allocation have in common, so that each adds only its inputs' bytes."""

    def __init__(self, program: Program, inputs: Sequence[np.ndarray], changes_state: bool) -> None:
        """Each run finds its values in these arrays."""
        self.program, self.changes_state = program, changes_state
        self.nbytes = sum([x.nbytes for x in inputs])
        # Bytes are much quicker to make and to free than arrays.
        self.savers = [x.copy if x.dtype.hasobject else x.tobytes for x in inputs]
        self._layouts = [(x.shape, x.dtype) for x in inputs]

    def restored(self, saved: Iterator[Any]) -> list[np.ndarray]:
        """One run's inputs, from the next values that `savers` gave."""
        return [
            x if dtype.hasobject else np.frombuffer(x, dtype).reshape(shape)
            for (shape, dtype), x in zip(self._layouts, saved)
        ]


class Log:
    """A snapshot of the state, and the runs that have changed it since, of any signature."""

    def __init__(self, state: State) -> None:
        self.snapshot = state.snapshot()
        self.runs: list[Runs] = []  # an entry for each
        self.inputs: list[Any] = []  # of them all
        self.bytes_left, self.is_full = max(state.nbytes, _LEAST_BYTES), False


RecordedRun = tuple[Log, int, Runs, list[Any] | None]
"""How many runs of the log came before a run, and its inputs unless they are the log's next."""


class History:
    """It starts a new Log when the last is full, or something else has changed the state."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._log: Log
        self.last_runs: weakref.WeakSet[LastRun] = weakref.WeakSet()
        """Of the graphs that it records."""

    def record(self, runs: Runs) -> RecordedRun:
        """Call it before each run."""
        state = self._state
        if state.last_editor is not self or self._log.is_full:
            self._log, state.last_editor = Log(state), self
        log = self._log
        count = len(log.runs)
        if not runs.changes_state:
            return log, count, runs, [save() for save in runs.savers]
        log.runs.append(runs)
        for save in runs.savers:
            log.inputs.append(save())
        log.bytes_left -= runs.nbytes
        log.is_full = count + 1 >= _MOST_RUNS or log.bytes_left <= 0
        return log, count, runs, None

    @contextlib.contextmanager
    def before(self, record: RecordedRun) -> Iterator[list[np.ndarray]]:
        """Go back to the state that a run started from. It gives that run's inputs."""
        log, count, runs, own_inputs = record
        saved = iter(log.inputs)
        with self._state.rewound(log.snapshot):
            for earlier in log.runs[:count]:
                earlier.program.replay(earlier.restored(saved))
            yield runs.restored(saved if own_inputs is None else iter(own_inputs))

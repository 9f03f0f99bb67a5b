"""The user's inputs, decoded once and kept on disk, and running a graph on them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from qrt.graph import Model
from qrt.io.spool import Spool
from qrt.predict.loaded import ModelOptions
from qrt.predict.scaling import spread
from qrt.runtime.executor import Executor
from qrt.runtime.values import Outputs

Arrays = list[np.ndarray]
Progress = Callable[[Iterable[Any], int | None, str], contextlib.AbstractContextManager[Any]]
"""Takes items, their number and a description, and gives the items back while it shows a bar."""

FEWEST_INPUTS = 32  # below this, ranges miss what other inputs need
HELD_OUT_EVERY = 5
MOST_HELD_OUT = 500


def no_progress(items: Iterable[Any], total: int | None, description: str) -> Any:
    return contextlib.nullcontext(items)


def held_out_among(positions: Sequence[int], is_stream: bool = False) -> Sequence[int]:
    count = min(math.ceil(len(positions) / HELD_OUT_EVERY), MOST_HELD_OUT)
    return positions[-count:] if is_stream else spread(positions[::-1], count)


@dataclass(frozen=True)
class Samples:
    """Some of the runs in a Spool, with the options to run a model on them."""

    spool: Spool[Arrays] | list[Arrays]
    positions: Sequence[int]
    options: ModelOptions
    is_stream: bool  # the state that one run leaves goes on to the next
    input_ranges: Mapping[int, np.ndarray]  # their ends, by position, where those are known
    progress: Progress

    def __len__(self) -> int:
        return len(self.positions)

    def __iter__(self) -> Iterator[Arrays]:
        return (self.spool[position] for position in self.positions)

    def at_most(self, count: int) -> Samples:
        count = max(count, 1)
        chosen = self.positions[:count] if self.is_stream else spread(self.positions, count)
        return replace(self, positions=chosen)

    def quietly(self) -> Samples:
        return replace(self, progress=no_progress)

    def split(self) -> tuple[Samples, Samples]:
        """Those that calibrate, and those that are held out. A lone sample has to be both."""
        if len(self) < 2:
            return self, self
        held_out = set(held_out_among(self.positions, self.is_stream))
        rest = [position for position in self.positions if position not in held_out]
        return replace(self, positions=rest), replace(self, positions=sorted(held_out))

    def executor(self, model: Model | bytes, outputs: Sequence[int] | None = None) -> Executor:
        return Executor(model, outputs=outputs, **asdict(self.options))

    def run(
        self, executor: Executor, description: str, extra: Sequence[np.ndarray] = ()
    ) -> Iterator[Outputs]:
        """The outputs for each sample. `extra` are further inputs, the same each time."""
        executor.reset_state()
        with self.progress(self, len(self), description) as samples:
            for arrays in samples:
                yield executor.run(*arrays, *extra)
                if not self.is_stream:
                    executor.reset_state()

    def tensors(
        self, model: Model, indices: Sequence[int], description: str
    ) -> Iterator[dict[int, np.ndarray]]:
        """The values of some of the graph's tensors, for each sample."""
        for outputs in self.run(self.executor(model, indices), description):
            yield dict(zip(indices, outputs))

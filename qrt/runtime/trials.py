"""Whether a short run is quicker on threads, which only the clock can tell.

Handing a cache line to another core takes several times as long on one processor as on the next.
In a virtual machine it changes from second to second, and the other core may be busy.
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter

LONG_RUN_SECONDS = 0.002
"""Beside such a run, what threads cost is small, so it keeps them with no trial."""

_LEAST_RUNS, _LEAST_SECONDS = 5, 0.001  # of a trial, so that most of it finds the workers awake
_MOST_WASTE = 0.02  # the share of all the time that trials of the slower way may cost
_SHORTEST_REST, _LONGEST_REST = 8, 200  # between trials, in multiples of a trial's runs


class Trials:
    """It runs the quicker way, and now and then times that and the other one again."""

    def __init__(self, shared: Callable[[], int], alone: Callable[[], int]) -> None:
        self._shared, self._alone = shared, alone
        self._way = self._quicker = shared
        self._quicker_seconds = 0.0
        self._untimed_runs = _SHORTEST_REST * _LEAST_RUNS
        self._times: list[float] = []
        self._total = 0.0

    def run(self) -> int:
        if self._untimed_runs:
            self._untimed_runs -= 1
            return self._way()
        start = perf_counter()
        rows_left = self._way()
        self._times.append(seconds := perf_counter() - start)
        self._total += seconds
        if len(self._times) >= _LEAST_RUNS and self._total >= _LEAST_SECONDS:
            times, self._times, self._total = sorted(self._times), [], 0.0
            self._end_trial(times[len(times) // 2], len(times))
        return rows_left

    def _end_trial(self, median: float, runs: int) -> None:
        if self._way is self._shared is self._quicker and median > LONG_RUN_SECONDS:
            self._untimed_runs = _SHORTEST_REST * runs
        elif self._way is self._quicker or median < self._quicker_seconds:
            # A way that has just won must also beat the other one's next trial.
            self._quicker, self._quicker_seconds = self._way, median
            self._way = self._alone if self._way is self._shared else self._shared
        else:
            rest = (median / self._quicker_seconds - 1) / _MOST_WASTE
            self._untimed_runs = int(runs * min(max(rest, _SHORTEST_REST), _LONGEST_REST))
            self._way = self._quicker

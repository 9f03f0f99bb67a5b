"""The choice between threads and none, on a clock that only the runs move."""

import pytest

from qrt.runtime import trials


class Machine:
    def __init__(self, monkeypatch, **seconds):
        self.seconds, self.now, self.ways = seconds, 0.0, []
        monkeypatch.setattr(trials, "perf_counter", lambda: self.now)
        self.trials = trials.Trials(lambda: self._run("shared"), lambda: self._run("alone"))

    def _run(self, way):
        self.now += self.seconds[way]
        self.ways.append(way)
        return 7

    def mean_seconds(self, runs):
        start = self.now
        assert all(self.trials.run() == 7 for _ in range(runs))
        return (self.now - start) / runs


@pytest.mark.parametrize("shared", [10e-6, 19e-6, 21e-6, 60e-6])
def test_runs_take_little_more_than_the_quicker_way(monkeypatch, shared):
    machine = Machine(monkeypatch, shared=shared, alone=20e-6)
    assert machine.mean_seconds(30_000) < 1.03 * min(shared, 20e-6)


def test_the_choice_follows_the_machine(monkeypatch):
    machine = Machine(monkeypatch, shared=100e-6, alone=200e-6)
    for shared in 100e-6, 400e-6, 100e-6:
        machine.seconds["shared"] = shared
        machine.mean_seconds(1000)
        assert machine.mean_seconds(3000) < 1.03 * min(shared, 200e-6)


def test_a_long_run_never_goes_without_its_threads(monkeypatch):
    machine = Machine(monkeypatch, shared=0.01, alone=0.02)
    machine.mean_seconds(1000)
    assert set(machine.ways) == {"shared"}

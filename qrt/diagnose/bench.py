"""Time qrt beside a peer. They take turns, so that a machine's changes of speed hit both."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qrt.diagnose.peer import Peer
from qrt.diagnose.peer.process import PeerError
from qrt.diagnose.peer.worker import burst
from qrt.diagnose.plans import half_format
from qrt.predict.loaded import LoadedModel
from qrt.runtime.executor import plan_for

ROUNDS = 15

# Worker threads spin for a while after a run, and would slow down the side whose turn is next.
_SETTLING_SECONDS = 0.05


@dataclass(frozen=True)
class PeerTiming:
    kernels: str  # that really ran
    seconds: float
    ratio: float  # qrt's time over the peer's: the median of the rounds' ratios


@dataclass(frozen=True)
class Timing:
    """Of what a user's loop does: take the inputs, run, and hand back the outputs."""

    seconds: float
    peers: dict[str, PeerTiming]  # by the name of the kernels
    failures: dict[str, str]  # the kernels that could not run the model, and why


def bench(
    model: LoadedModel,
    inputs: Sequence[np.ndarray],
    kernels: Sequence[str] = (),
    python: str | None = None,
    rounds: int = ROUNDS,
) -> Timing:
    """`kernels` are those to time in the peer that `python` has, each in a process of its own."""
    run = model.executor.run
    run(*inputs)
    turns: dict[str, Callable[[], float]] = {"qrt": lambda: burst(lambda: run(*inputs))}
    times: dict[str, list[float]] = {name: [] for name in ("qrt", *kernels)}
    used, failures = {}, {}
    with contextlib.ExitStack() as stack:
        if model.options.threads == 1:
            stack.enter_context(_on_one_core())
        for name in kernels:
            peer = stack.enter_context(Peer(python))
            try:
                peer.run(model, inputs, name)
                used[name], turns[name] = peer.kernels_used(model, name), peer.time
            except PeerError as error:
                failures[name] = str(error)
        for _ in range(rounds):
            for name, turn in list(turns.items()):
                if model.options.threads != 1 and len(turns) > 1:
                    time.sleep(_SETTLING_SECONDS)
                try:
                    times[name].append(turn())
                except PeerError as error:
                    failures[name] = str(error)
                    del turns[name]
    ours = np.array(times["qrt"])
    peers = {
        name: PeerTiming(
            used[name], statistics.median(times[name]), float(np.median(ours / times[name]))
        )
        for name in kernels
        if name not in failures
    }
    return Timing(float(np.median(ours)), peers, failures)


@contextlib.contextmanager
def _on_one_core() -> Iterator[None]:
    """This thread and the processes that it starts. Cores differ in speed, and drift apart."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def mean_ratios(timings: Iterable[Timing]) -> Mapping[str, float]:
    """The geometric mean for each kind of kernels, over the models that they could run."""
    ratios: dict[str, list[float]] = {}
    for timing in timings:
        for name, peer in timing.peers.items():
            ratios.setdefault(name, []).append(peer.ratio)
    return {name: statistics.geometric_mean(values) for name, values in ratios.items()}


def processor() -> str:
    with contextlib.suppress(OSError):
        described = Path("/proc/cpuinfo").read_text("utf-8")
        if match := re.search(r"^(?:model name|Model)\s*: (.+)", described, re.MULTILINE):
            return match[1]
    return platform.processor() or platform.machine()


class Code(NamedTuple):
    isa: str | None  # None if it all runs in NumPy
    half: str | None  # the format of its products' factors, if any have 16 bits


def code_for(model: LoadedModel, inputs: Sequence[np.ndarray]) -> Code:
    """What runs these inputs."""
    plan, _ = plan_for(model.executor, inputs, exact=False)
    target = plan.linked.bundle.target
    return Code(target.isa if target else None, half_format(plan))

"""How close a model's outputs come to the float model's."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from qrt.graph import Model
from qrt.optimize.quantizing.samples import Samples
from qrt.runtime.executor import Executor


def decibels(noise: float) -> float:
    """The signal-to-noise ratio, from the noise as a share of the signal's power."""
    return math.inf if noise == 0 else -10 * math.log10(noise)


@dataclass(frozen=True)
class Quality:
    noise: float | None  # of the worst real output, as a share of its power
    agreement: float | None  # the share of the first output's top classes that stay the same

    @property
    def snr(self) -> float | None:
        return None if self.noise is None else decibels(self.noise)

    def __str__(self) -> str:
        snr = [] if self.snr is None else [f"{self.snr:.1f} dB"]
        agreement = [] if self.agreement is None else [f"an agreement of {self.agreement:.3f}"]
        return " and ".join(snr + agreement)


class Judge:
    def __init__(self, model: Model, samples: Samples) -> None:
        self.samples, self._key = samples, object()
        self.executor = samples.executor(model)
        for outputs in samples.run(self.executor, "running the float model"):
            samples.store.append(self._key, list(outputs))

    def __call__(self, executor: Executor, *extra: np.ndarray) -> Quality:
        """`extra` are further inputs, the same for every sample."""
        count = len(executor.outputs)
        signal, noise = np.zeros(count), np.zeros(count)
        same = total = 0
        runs = self.samples.run(executor, "checking", extra)
        for outputs, expected in zip(runs, self.samples.store.each(self._key)):
            found = [outputs.real(position) for position in range(count)]
            for position, pair in enumerate(zip(expected, found)):
                if pair[0].dtype.kind == "f":
                    powers = _powers(*pair)
                    signal[position] += powers[0]
                    noise[position] += powers[1]
            if (classes := _classes(expected[0])) is not None:
                total += classes.size
                if found[0].shape == expected[0].shape:
                    same += int(np.count_nonzero(_classes(found[0]) == classes))
        shares = noise[signal > 0] / signal[signal > 0]
        return Quality(
            float(shares.max()) if shares.size else None, same / total if total else None
        )

    def top_classes(self) -> set[int] | None:
        """Those that the float model gave, if its first output is one vector of scores."""
        classes = set()
        for scores, *_ in self.samples.store.each(self._key):
            if scores.dtype.kind != "f" or scores.size < 2 or scores.size != scores.shape[-1]:
                return None
            classes.add(int(scores.argmax()))
        return classes


def _powers(expected: np.ndarray, found: np.ndarray) -> tuple[float, float]:
    """Of the signal and of the noise. A result of another shape is all noise."""
    finite = np.isfinite(expected)
    wanted = expected[finite].astype(float)
    got = np.nan_to_num(found[finite]) if found.shape == expected.shape else 0
    return float(np.square(wanted).sum()), float(np.square(wanted - got).sum())


def _classes(output: np.ndarray) -> np.ndarray | None:
    """Scores lie along the last axis, and integers are classes themselves."""
    if output.dtype.kind in "biu":
        return output
    has_scores = output.dtype.kind == "f" and output.shape[-1:] > (1,)
    return output.argmax(-1) if has_scores else None

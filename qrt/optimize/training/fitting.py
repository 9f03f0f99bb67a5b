"""Epochs over a data set: the order, the best epoch, and the checkpoint of a run."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from qrt.errors import InputError, naming
from qrt.optimize.training.checkpoint import Checkpoint
from qrt.optimize.training.examples import Examples, Stored
from qrt.optimize.training.learner import WEIGHT_ARRAYS, Learner, Metrics

CHECKPOINT_SECONDS = 60  # within an epoch; the end of each has a checkpoint too
_RUN = np.dtype([("row", int), ("class_number", int), ("example", int)])
_BEST = "best_"  # starts the names of the best epoch's arrays in a checkpoint


@dataclass(frozen=True)
class Schedule:
    batch_size: int
    validation: float  # the share of each class that is held out
    seed: int


@dataclass(frozen=True)
class Epoch:
    """The first two figures are means over its steps, and the others from after them."""

    epoch: int  # from 1
    loss: float
    accuracy: float
    validation_loss: float | None
    validation_accuracy: float | None

    def rank(self) -> tuple[float, float]:
        """The best is the most accurate, then the surest. Without validation, it is the last."""
        if self.validation_accuracy is None or self.validation_loss is None:
            return 0, self.epoch
        return self.validation_accuracy, -self.validation_loss


@dataclass
class Tally:
    """Sums over runs of the model."""

    count: int = 0
    loss: float = 0.0
    correct: int = 0

    def add(self, metrics: Metrics, count: int) -> None:
        self.count += count
        self.loss += metrics.loss * count
        self.correct += round(metrics.accuracy * count)

    def means(self) -> tuple[float, float]:
        return self.loss / self.count, self.correct / self.count


@dataclass
class History:
    epochs: list[Epoch] = field(default_factory=list)
    begun: Tally = field(default_factory=Tally)  # of the epoch after those
    best: int = 0  # the number of the epoch whose weights are kept


class Fitting:
    """For each epoch: `batches`, `learn` from each, and `end_epoch`. Save, then `finish`.

    The order of the samples follows from the seed and the epoch's number alone, so a run that
    resumes takes the steps that an unbroken one would.
    """

    def __init__(
        self, learner: Learner, examples: Examples, schedule: Schedule, checkpoint: Path
    ) -> None:
        self._learner, self._examples = learner, examples
        self._schedule, self._checkpoint = schedule, checkpoint
        self._identity: dict[str, Any] = {"data": examples.digest, **asdict(schedule)}
        self._training = _runs_of(examples.training)
        self._history = History()
        self._best_weights: Mapping[str, np.ndarray] = {}
        self._saved_at = time.monotonic()

    @property
    def epochs(self) -> list[Epoch]:
        return self._history.epochs

    @property
    def best(self) -> Epoch | None:
        return self.epochs[self._history.best - 1] if self.epochs else None

    def batches(self) -> list[np.ndarray]:
        """Those that are left of the epoch at hand."""
        rng = np.random.default_rng([self._schedule.seed, len(self.epochs) + 1])
        order = rng.permutation(len(self._training))[self._history.begun.count :]
        return self._in_batches(self._training[order])

    def learn(self, batch: np.ndarray) -> None:
        metrics = self._learner.learn(self._examples.features(batch["row"]), batch["class_number"])
        self._history.begun.add(metrics, len(batch))
        if time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS:
            self._write_checkpoint(self._learner.snapshot())

    def measure(self, examples: Sequence[Stored], *, strict: bool = False) -> Metrics:
        """As in `qrt eval`, an example's class follows from the sum of its runs' scores."""
        runs, loss = _runs_of(examples), 0.0
        scores = np.zeros((len(examples), self._learner.network.output_shape[-1]))
        for batch in self._in_batches(runs):
            features = self._examples.features(batch["row"])
            result = self._learner.forward(features, batch["class_number"], strict=strict)
            loss += result.loss * len(batch)
            np.add.at(scores, batch["example"], result.outputs[:, 0])
        predicted = self._learner.classes_of(scores / np.bincount(runs["example"])[:, None])
        is_right = predicted == [example.class_number for example in examples]
        return Metrics(loss / len(runs), float(is_right.mean()))

    def end_epoch(self) -> Epoch:
        epoch = Epoch(len(self.epochs) + 1, *self._history.begun.means(), *self._validate())
        is_best = self.best is None or epoch.rank() > self.best.rank()
        best = epoch.epoch if is_best else self._history.best
        self._history = History([*self.epochs, epoch], best=best)
        snapshot = self._learner.snapshot()
        if is_best:
            self._best_weights = {k: x for k, x in snapshot.arrays.items() if k in WEIGHT_ARRAYS}
        self._write_checkpoint(snapshot)
        return epoch

    @property
    def weights(self) -> Mapping[str, np.ndarray]:
        """The best epoch's, or before any has ended, the last good ones."""
        return self._best_weights or self._learner.snapshot().arrays

    def finish(self) -> None:
        """From here on, a fresh start may replace the checkpoint."""
        self._write_checkpoint(self._learner.snapshot(), is_finished=True)

    def resume(self, checkpoint: Checkpoint, learning_rate: float | None) -> list[str]:
        """Without a learning rate, at the checkpoint's. Returns warnings."""
        is_comparable = checkpoint.header.get("has_comparable_digest", True)
        arrays = checkpoint.arrays.items()
        self._best_weights = {k.removeprefix(_BEST): x for k, x in arrays if k.startswith(_BEST)}
        with naming(self._checkpoint):
            checkpoint.require("run", self._identity if is_comparable else asdict(self._schedule))
            self._history = _history_in(checkpoint)
            if best := self.best:  # Later epochs compete with it on the samples as they are now.
                best_arrays = {**checkpoint.arrays, **self._best_weights}
                self._learner.restore(Checkpoint(checkpoint.header, best_arrays))
                measured = Epoch(best.epoch, best.loss, best.accuracy, *self._validate())
                self.epochs[best.epoch - 1] = measured
            self._learner.restore(checkpoint)
        if learning_rate is not None:
            self._learner.learning_rate = learning_rate
        if checkpoint.header["run"].get("data") == self._examples.digest:
            return []
        return [
            f"{self._checkpoint} is from other data, or from a qrt that read it differently. All "
            "that it learned is kept, so it may have seen samples that are held out from here on"
        ]

    def _validate(self) -> tuple[float, float] | tuple[None, None]:
        """Where nothing is held out, one batch still shows whether the last update did harm."""
        held_out, one_batch = self._examples.validation, slice(self._schedule.batch_size)
        found = self.measure(held_out or self._examples.training[one_batch], strict=True)
        return (found.loss, found.accuracy) if held_out else (None, None)

    def _in_batches(self, runs: np.ndarray) -> list[np.ndarray]:
        size = self._schedule.batch_size
        return [runs[start : start + size] for start in range(0, len(runs), size)]

    def _write_checkpoint(self, snapshot: Checkpoint, *, is_finished: bool = False) -> None:
        run = {"run": self._identity, "progress": asdict(self._history), "finished": is_finished}
        run["has_validation_split"] = self._examples.has_validation_split
        used = self._examples.preprocessing.get(0)
        run["pixel_scale"] = (used.mean, used.std) if used and used.mean else None
        best = {_BEST + name: array for name, array in self._best_weights.items()}
        Checkpoint({**snapshot.header, **run}, {**snapshot.arrays, **best}).write(self._checkpoint)
        self._saved_at = time.monotonic()


def _history_in(checkpoint: Checkpoint) -> History:
    try:
        stored = checkpoint.header["progress"]
        epochs = [Epoch(**epoch) for epoch in stored["epochs"]]
        best = epochs[stored["best"] - 1].epoch if epochs else 0
        return History(epochs, Tally(**stored["begun"]), best)
    except (LookupError, TypeError) as error:
        raise InputError("it is damaged: its progress cannot be read") from error


def _runs_of(examples: Sequence[Stored]) -> np.ndarray:
    runs = [(row, one.class_number, at) for at, one in enumerate(examples) for row in one.rows]
    return np.array(runs, _RUN)

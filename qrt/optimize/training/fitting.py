"""Epochs over a data set: the order, the best epoch, and the checkpoint of a run."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qrt.errors import InputError, naming
from qrt.optimize.training import objective
from qrt.optimize.training.checkpoint import Checkpoint
from qrt.optimize.training.examples import Examples, Stored
from qrt.optimize.training.learner import WEIGHT_ARRAYS, Learner, Metrics

CHECKPOINT_SECONDS = 60  # within an epoch; the end of each has a checkpoint too
_RUN = np.dtype([("row", int), ("views", int), ("example", int)])
_BEST = "best_"  # starts the names of the best epoch's arrays in a checkpoint


@dataclass(frozen=True)
class Schedule:
    batch_size: int
    validation: float  # the share of each class that is held out
    seed: int
    balance: bool  # whether rare classes count as much as common ones
    flip: bool
    crop: bool


@dataclass(frozen=True)
class Epoch:
    """The first two figures are means over its steps, and the others from after them."""

    epoch: int  # from 1
    loss: float
    accuracy: float | None  # None unless each sample has one class
    validation_loss: float | None
    validation_accuracy: float | None
    validation_score: float | None = None  # the figure that `objective.score_name` names

    def rank(self) -> tuple[float, float]:
        """The best has the highest score, then the least loss. Or else it is the last."""
        if self.validation_loss is None:
            return 0, self.epoch
        return self.validation_score or self.validation_accuracy or 0, -self.validation_loss


class Measured(NamedTuple):
    loss: float
    accuracy: float | None
    score: float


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
        self._targets = np.array([one.target for one in examples.training])
        self._sample_weights = self._weights_of(self._targets, self._training)
        self.score_name = objective.score_name(learner.task, schedule.balance)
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
        order = rng.permutation(len(self._training))
        runs = self._training[order]
        runs["row"] += rng.integers(runs["views"] + 1)
        return self._in_batches(runs[self._history.begun.count :])

    def start_new_head(self) -> None:
        """At each label's odds. A bias that starts at zero would take many epochs to get there."""
        if self._learner.task == "multilabel":
            present = self._targets.sum(0)
            self._learner.set_bias(np.log((present + 1) / (len(self._targets) - present + 1)))

    def learn(self, batch: np.ndarray) -> None:
        features, own = self._examples.features(batch["row"]), batch["example"]
        metrics = self._learner.learn(features, self._targets[own], self._sample_weights[own])
        self._history.begun.add(metrics, len(batch))
        if time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS:
            self._write_checkpoint(self._learner.snapshot())

    def measure(self, examples: Sequence[Stored], *, strict: bool = False) -> Measured:
        """As in `qrt eval`, an example's answer follows from the mean of its runs' outputs."""
        learner, runs, loss = self._learner, _runs_of(examples), 0.0
        targets = np.array([one.target for one in examples])
        weights = self._weights_of(targets, runs)
        sums = np.zeros((len(examples), learner.network.output_shape[-1]))
        for batch in self._in_batches(runs):
            features, own = self._examples.features(batch["row"]), batch["example"]
            result = learner.forward(features, targets[own], weights[own], strict=strict)
            loss += result.loss * len(batch)
            np.add.at(sums, own, result.outputs[:, 0])
        answers = learner.answers(sums / np.bincount(runs["example"])[:, None])
        accuracy = float(np.mean(answers == targets)) if learner.task == "classification" else None
        score = objective.score(learner.task, targets, answers, self._schedule.balance)
        return Measured(loss / len(runs), accuracy, score)

    def end_epoch(self) -> Epoch:
        loss, accuracy = self._history.begun.means()
        share = accuracy if self._learner.task == "classification" else None
        epoch = Epoch(len(self.epochs) + 1, loss, share, *self._validate())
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

    def _validate(self) -> Measured | tuple[None, None, None]:
        """Where nothing is held out, one batch still shows whether the last update did harm."""
        held_out, one_batch = self._examples.validation, slice(self._schedule.batch_size)
        found = self.measure(held_out or self._examples.training[one_batch], strict=True)
        return found if held_out else (None, None, None)

    def _weights_of(self, targets: np.ndarray, runs: np.ndarray) -> np.ndarray:
        """By example. A long sound counts once for each of its windows."""
        weights = np.ones(len(targets))
        if self._schedule.balance:
            own = runs["example"]
            weights[own] = objective.balancing_weights(self._learner.task, targets[own])
        return weights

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
    runs = [(row, one.views, at) for at, one in enumerate(examples) for row in one.rows]
    return np.array(runs, _RUN)

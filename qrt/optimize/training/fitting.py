"""Epochs over a data set: the split, the order, the best epoch, and the checkpoint of a run."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from qrt.errors import InputError, naming
from qrt.io.datasets import Dataset, Example, Label
from qrt.optimize.training.checkpoint import Checkpoint
from qrt.optimize.training.learner import WEIGHT_ARRAYS, Learner, Metrics, Normalizations
from qrt.optimize.training.spool import Spool
from qrt.predict.job import Record

CHECKPOINT_SECONDS = 60  # within an epoch; the end of each has a checkpoint too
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
    """Sums over samples."""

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


class Fitting:
    """`add` each example that could be read, `split`, and then `batches`, `learn` and `end_epoch`.

    The order of the samples follows from the seed and the epoch's number alone, so a run that
    resumes takes the steps that an unbroken one would.
    """

    def __init__(
        self,
        learner: Learner,
        dataset: Dataset,
        classes: Mapping[Label, int],
        schedule: Schedule,
        checkpoint: Path,
    ) -> None:
        self._learner, self._schedule, self._checkpoint = learner, schedule, checkpoint
        self._slots = {example: slot for slot, example in enumerate(dataset.examples)}
        self._class_numbers = classes
        self._classes = np.array([classes[example.label] for example in dataset.examples])
        self._is_read = np.zeros(len(self._slots), bool)
        self._spool = Spool(checkpoint.parent)
        self._digest = 0  # of the samples, whatever order they are added in
        self._normalizations: Normalizations = {}
        self._history = History()
        self._best_weights: Mapping[str, np.ndarray] = {}
        self._saved_at = time.monotonic()
        self.training = self.validation = np.zeros(0, int)  # slots

    def close(self) -> None:
        self._spool.close()

    @property
    def epochs(self) -> list[Epoch]:
        return self._history.epochs

    @property
    def best(self) -> Epoch | None:
        return max(self.epochs, key=Epoch.rank, default=None)

    def add(self, example: Example, record: Record) -> None:
        """From a record of `examples.read_example`. After a BadSample, others can be added."""
        slot, features = self._slots[example], self._learner.checked_features(record["inputs"])
        with naming(example.name):
            self._spool.write(slot, features)
        self._is_read[slot] = True
        self._normalizations = {**self._normalizations, **record["normalizations"]}
        digest = hashlib.sha256(f"{slot} {self._classes[slot]} {record['digest']}".encode())
        self._digest ^= int(digest.hexdigest(), 16)

    def split(self) -> None:
        """Each class gives its share to validation, and keeps at least one sample."""
        rng, is_held = np.random.default_rng(self._schedule.seed), np.zeros_like(self._is_read)
        for label, number in self._class_numbers.items():
            slots = np.flatnonzero(self._is_read & (self._classes == number))
            if not len(slots):
                raise InputError(f"no sample of the class {label!r} could be read")
            count = min(int(self._schedule.validation * len(slots) + 0.5), len(slots) - 1)
            is_held[rng.permutation(slots)[:count]] = True
        self.training = np.flatnonzero(self._is_read & ~is_held)
        self.validation = np.flatnonzero(is_held)

    def batches(self) -> list[np.ndarray]:
        """Those that are left of the epoch at hand, as slots."""
        rng = np.random.default_rng([self._schedule.seed, len(self.epochs) + 1])
        return list(self._in_batches(rng.permutation(self.training)[self._history.begun.count :]))

    def learn(self, slots: np.ndarray) -> None:
        metrics = self._learner.learn(self._spool.read(slots), self._classes[slots])
        self._history.begun.add(metrics, len(slots))
        if time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS:
            self._write_checkpoint(self._learner.snapshot(), is_finished=False)

    def end_epoch(self, *, is_last: bool) -> Epoch:
        # Where nothing is held out, one batch still shows whether the last update did harm.
        held, is_validated = Tally(), len(self.validation) > 0
        checked = self.validation if is_validated else self.training[: self._schedule.batch_size]
        for slots in self._in_batches(checked):
            features, classes = self._spool.read(slots), self._classes[slots]
            held.add(self._learner.evaluate(features, classes, strict=True), len(slots))
        validation = held.means() if is_validated else (None, None)
        epoch = Epoch(len(self.epochs) + 1, *self._history.begun.means(), *validation)
        self._history, snapshot = History([*self.epochs, epoch]), self._learner.snapshot()
        if self.best is epoch:
            self._best_weights = {k: x for k, x in snapshot.arrays.items() if k in WEIGHT_ARRAYS}
        self._write_checkpoint(snapshot, is_finished=is_last)
        return epoch

    def save(self, path: Path) -> None:
        """The best epoch's model, or before any has ended, that of the last good weights."""
        weights = self._best_weights or self._learner.snapshot().arrays
        self._learner.save(path, weights, self._normalizations)

    def resume(self, checkpoint: Checkpoint) -> None:
        with naming(self._checkpoint):
            checkpoint.require("run", self._identity())
            self._learner.restore(checkpoint)
            try:
                stored = checkpoint.header["progress"]
                epochs = [Epoch(**epoch) for epoch in stored["epochs"]]
                self._history = History(epochs, Tally(**stored["begun"]))
            except (KeyError, TypeError) as error:
                raise InputError("it is damaged: its progress cannot be read") from error
        arrays = checkpoint.arrays.items()
        self._best_weights = {k.removeprefix(_BEST): x for k, x in arrays if k.startswith(_BEST)}

    def _in_batches(self, slots: np.ndarray) -> Iterator[np.ndarray]:
        size = self._schedule.batch_size
        return (slots[start : start + size] for start in range(0, len(slots), size))

    def _identity(self) -> dict[str, Any]:
        return {"data": f"{self._digest:064x}", **asdict(self._schedule)}

    def _write_checkpoint(self, snapshot: Checkpoint, *, is_finished: bool) -> None:
        run = {"run": self._identity(), "progress": asdict(self._history), "finished": is_finished}
        best = {_BEST + name: array for name, array in self._best_weights.items()}
        Checkpoint({**snapshot.header, **run}, {**snapshot.arrays, **best}).write(self._checkpoint)
        self._saved_at = time.monotonic()

"""The Trainer."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from numpy.typing import ArrayLike

from qrt.errors import naming
from qrt.format import Source
from qrt.format.model import load_with_file
from qrt.format.writer.destination import Destination
from qrt.optimize.training.checkpoint import Checkpoint
from qrt.optimize.training.inputs import Inputs
from qrt.optimize.training.learner import Learner, Metrics
from qrt.optimize.training.migration import migrated
from qrt.optimize.training.preprocessing import known_preprocessing
from qrt.optimize.training.settings import Settings, number
from qrt.predict.loaded import LoadedModel, ModelOptions


class Trainer:
    """Fine-tunes a model, given as a path or as bytes, on batches of any size.

    Args:
        loss: "categorical_crossentropy", "mean_squared_error" or, for several labels a sample,
            "binary_crossentropy". It is that of the model's first output.
        optimizer: "adam" or "sgd".
        learning_rate: by default 0.01 for a new head alone, 0.001 for the model's own head, and
            0.0001 where more layers train.
        momentum: SGD's, by default 0, or Adam's first beta, by default 0.9.
        weight_decay: as in PyTorch's SGD and AdamW.
        trainable: "head", "all", or how many of the last layers train.
        labels: the names of the classes of a new head. Without them, the model keeps its own.
        threads: how many cores a step may use. None uses as many as pay off.
    """

    def __init__(
        self,
        model: Source,
        *,
        loss: str = "categorical_crossentropy",
        optimizer: str = "adam",
        learning_rate: float | None = None,
        momentum: float | None = None,
        weight_decay: float = 0.0,
        trainable: str | int = "head",
        labels: Sequence[str] | None = None,
        threads: int | None = None,
    ) -> None:
        settings = Settings(loss, optimizer, momentum, weight_decay, trainable, labels)
        source, self._file = load_with_file(model)
        self._source = source
        self._learner = Learner(source, settings, learning_rate, threads)
        loaded = LoadedModel(source, ModelOptions(threads))  # which checks `threads` before a step
        self._preprocessing = known_preprocessing(loaded) if settings.has_new_head else {}

    @property
    def learning_rate(self) -> float:
        """Assign to it between steps for a schedule."""
        return self._learner.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self._learner.learning_rate = number("learning_rate", value)

    def step(self, x: Inputs, targets: ArrayLike) -> float:
        """One update from a batch. Returns the batch's mean loss before it.

        `x` is an array, or for several inputs a list or a dict of them. `targets` are class
        numbers, or values shaped like the output. If the loss is not finite, this raises a
        qrt.Error that is also a FloatingPointError, and the last good weights are kept.
        """
        return self._learner.learn(self._learner.features(x), targets).loss

    def evaluate(self, x: Inputs, targets: ArrayLike) -> Metrics:
        """The `loss` and the `accuracy` on a batch, with no update."""
        return self._learner.evaluate(self._learner.features(x), targets)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trained model, within its container unless the name asks for the model alone.

        The file gets all of it, or stays as it was.
        """
        destination = Destination(Path(path), self._source, self._file)
        self._learner.save(destination, self._learner.snapshot().arrays, self._preprocessing)

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Write the weights and the optimizer's state, likewise."""
        self._learner.snapshot().write(Path(path))

    def load_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Go on from a checkpoint of the same model and options, at its learning rate."""
        checkpoint = migrated(Checkpoint.read(Path(path)), self._source)
        with naming(path):
            learner = self._learner.matching(checkpoint)
            learner.restore(checkpoint)
        self._learner = learner

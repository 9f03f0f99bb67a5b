"""A Trainer's options, checked."""

from __future__ import annotations

import math
from collections.abc import Iterable
from numbers import Integral, Real

from qrt.cker.arguments import require_choice
from qrt.errors import InputError
from qrt.format.metadata import LearningTask
from qrt.optimize.training.losses import BINARY_CROSSENTROPY, LOSSES, TASK_LOSSES
from qrt.optimize.training.optimizers import OPTIMIZERS, Optimizer


class Settings:
    """What a run must share with a checkpoint in order to go on from it, which stores them all."""

    def __init__(
        self,
        loss: str,
        optimizer: str,
        momentum: float | None,
        weight_decay: float,
        trainable: str | int,
        labels: Iterable[object] | None,
        task: LearningTask | None = None,
    ) -> None:
        require_choice("loss", loss, LOSSES)
        self.task = task or ("multilabel" if loss == BINARY_CROSSENTROPY else "classification")
        if loss not in (suitable := TASK_LOSSES[self.task]):
            raise InputError(f"the loss for {self.task} is {' or '.join(suitable)}, not {loss}")
        require_choice("optimizer", optimizer, OPTIMIZERS)
        if momentum is None:
            momentum = 0.9 if optimizer == "adam" else 0.0
        self.loss, self.optimizer = loss, optimizer
        self.momentum = number("momentum", momentum, below=1)
        self.weight_decay = number("weight_decay", weight_decay)
        self.trainable = _layer_count(trainable)  # how many of the last layers, or None for all
        fewest = 2 if self.task == "classification" else 1
        self.labels = [] if labels is None else _names(labels, fewest)  # of any new head

    @property
    def has_new_head(self) -> bool:
        return bool(self.labels)

    @property
    def update_rule(self) -> Optimizer:
        return OPTIMIZERS[self.optimizer](self.momentum, self.weight_decay)

    @property
    def default_learning_rate(self) -> float:
        if self.trainable != 1:
            return 1e-4
        return 1e-2 if self.has_new_head else 1e-3


def number(name: str, value: object, below: float = math.inf) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) < below):
        limit = f"from 0 to below {below}" if below < math.inf else "from 0 up"
        raise InputError(f"{name} must be a number {limit}, not {value!r}")
    return float(value)


def _layer_count(trainable: object) -> int | None:
    if isinstance(trainable, Integral) and not isinstance(trainable, bool) and int(trainable) > 0:
        return int(trainable)
    if isinstance(trainable, str) and trainable in ("head", "all"):
        return 1 if trainable == "head" else None
    raise InputError(f"trainable must be 'head', 'all' or a number of layers, not {trainable!r}")


def _names(labels: Iterable[object], fewest: int) -> list[str]:
    is_list = isinstance(labels, Iterable) and not isinstance(labels, str)
    names = [str(label).strip() for label in labels] if is_list else []
    if len(names) < fewest or len(set(names)) < len(names):
        what = "two classes or more" if fewest > 1 else "its targets"
        raise InputError(f"a new head needs the distinct names of {what}, not {labels!r}")
    for name in names:
        if len(name.splitlines()) != 1:
            raise InputError(f"a class's name must be one line of text, not {name!r}")
    return names

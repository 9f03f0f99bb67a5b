"""The losses. Each takes a model's output as [position, class], and gives each position's loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from qrt.format.metadata import LearningTask
from qrt.optimize.training.trace import Symbol, concatenate

CROSSENTROPY, BINARY_CROSSENTROPY = "categorical_crossentropy", "binary_crossentropy"
SQUARED_ERROR = "mean_squared_error"
_LEAST_PROBABILITY = 1e-20  # as in onert


class Loss(NamedTuple):
    values: Symbol  # [position, 1]
    scores: Symbol  # the last of the model's tensors that they are computed from


def categorical_crossentropy(output: Symbol, targets: Symbol) -> Loss:
    """The output is taken as logits, unless it comes from a SOFTMAX or a LOGISTIC.

    A single value is the score of class 1 against class 0, which gives the binary cross-entropy.
    """
    if output.shape[-1] == 1:
        return binary_crossentropy(output, targets)
    last, scores = output.unshaped.source, output.unshaped
    logits = output
    if last and last.name == "SOFTMAX" and last.output.shape[-1] == output.shape[-1]:
        scores = last.input().unshaped
        logits = scores.reshape(*output.shape) * last.options["beta"]
    elif last and last.name == "LOGISTIC":  # As in Keras, they are scaled to sum to one.
        logits = output.maximum(_LEAST_PROBABILITY).apply("LOG")
    return Loss(-(logits.apply("LOG_SOFTMAX") * targets).sum(1), scores)


def binary_crossentropy(output: Symbol, targets: Symbol) -> Loss:
    """Each value scores a label against its absence: a logit, unless it comes from a LOGISTIC."""
    last, scores = output.unshaped.source, output.unshaped
    if last and last.name == "LOGISTIC":
        scores = last.input().unshaped
    logit, present = scores.reshape(-1, 1), targets.reshape(-1, 1)
    logits = concatenate([logit * -0.5, logit * 0.5], axis=1)
    likelihoods = logits.apply("LOG_SOFTMAX") * concatenate([1 - present, present], axis=1)
    return Loss(likelihoods.reshape(output.shape[0], -1).sum(1) / -output.shape[1], scores)


def mean_squared_error(output: Symbol, targets: Symbol) -> Loss:
    return Loss((output - targets).apply("SQUARE").sum(1) / output.shape[1], output.unshaped)


LOSSES: dict[str, Callable[[Symbol, Symbol], Loss]] = {
    CROSSENTROPY: categorical_crossentropy,
    BINARY_CROSSENTROPY: binary_crossentropy,
    SQUARED_ERROR: mean_squared_error,
}
# Those that suit a task, with the usual one first.
TASK_LOSSES: dict[LearningTask, tuple[str, ...]] = {
    "classification": (CROSSENTROPY, SQUARED_ERROR),
    "multilabel": (BINARY_CROSSENTROPY,),
    "regression": (SQUARED_ERROR,),
}

"""The losses. Each takes a model's output as [position, class], and gives each position's loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from qrt.optimize.training.trace import Symbol, concatenate

CROSSENTROPY = "categorical_crossentropy"
_LEAST_PROBABILITY = 1e-20  # as in onert


class Loss(NamedTuple):
    values: Symbol  # [position, 1]
    scores: Symbol  # the last of the model's tensors that they are computed from


def categorical_crossentropy(output: Symbol, targets: Symbol) -> Loss:
    """The output is taken as logits, unless it comes from a SOFTMAX or a LOGISTIC.

    A single value is the score of class 1 against class 0, which gives the binary cross-entropy.
    """
    last, scores = output.unshaped.source, output.unshaped
    logits = output
    if output.shape[-1] == 1:
        scores = last.input().unshaped if last and last.name == "LOGISTIC" else scores
        logit = scores.reshape(*output.shape)
        logits = concatenate([logit * -0.5, logit * 0.5], axis=1)
        targets = concatenate([1 - targets, targets], axis=1)
    elif last and last.name == "SOFTMAX" and last.output.shape[-1] == output.shape[-1]:
        scores = last.input().unshaped
        logits = scores.reshape(*output.shape) * last.options["beta"]
    elif last and last.name == "LOGISTIC":  # As in Keras, they are scaled to sum to one.
        logits = output.maximum(_LEAST_PROBABILITY).apply("LOG")
    return Loss(-(logits.apply("LOG_SOFTMAX") * targets).sum(1), scores)


def mean_squared_error(output: Symbol, targets: Symbol) -> Loss:
    return Loss((output - targets).apply("SQUARE").sum(1) / output.shape[1], output.unshaped)


LOSSES: dict[str, Callable[[Symbol, Symbol], Loss]] = {
    CROSSENTROPY: categorical_crossentropy,
    "mean_squared_error": mean_squared_error,
}

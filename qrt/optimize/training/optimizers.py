"""The optimizers, on all the weights as one vector. They follow PyTorch's SGD and AdamW."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from qrt.optimize.training.trace import Symbol

_LEAST_MOMENT = 1e-30


def _remember(name: str, value: Symbol) -> Symbol:
    value = value.flushed(_LEAST_MOMENT)
    value.trace.assign(name, value)
    return value


@dataclass(frozen=True)
class SGD:
    momentum: float
    weight_decay: float

    @property
    def moments(self) -> tuple[str, ...]:
        """The variables that it keeps, each shaped like the weights."""
        return ("velocity",) if self.momentum else ()

    def corrections(self, step: int) -> list[float]:
        return []

    def direction(self, weights: Symbol, gradient: Symbol) -> Symbol:
        """What the learning rate scales, to be taken from the weights."""
        if self.weight_decay:
            gradient = gradient + weights * self.weight_decay
        if not self.momentum:
            return gradient
        velocity = weights.trace.read("velocity", weights.shape)
        return _remember("velocity", velocity * self.momentum + gradient)


@dataclass(frozen=True)
class Adam:
    momentum: float  # beta 1
    weight_decay: float  # which is kept apart from the moments

    BETA2: ClassVar[float] = 0.999
    EPSILON: ClassVar[float] = 1e-8
    moments: ClassVar[tuple[str, ...]] = ("first_moment", "second_moment")

    def corrections(self, step: int) -> list[float]:
        """For moments that started from zero. The first step is 1."""
        return [1 / (1 - self.momentum**step), 1 / (1 - self.BETA2**step)]

    def direction(self, weights: Symbol, gradient: Symbol, *corrections: Symbol) -> Symbol:
        first, second = (weights.trace.read(name, weights.shape) for name in self.moments)
        first = _remember("first_moment", first * self.momentum + gradient * (1 - self.momentum))
        squares = gradient.apply("SQUARE")
        second = _remember("second_moment", second * self.BETA2 + squares * (1 - self.BETA2))
        scaled = first * corrections[0] / ((second * corrections[1]).apply("SQRT") + self.EPSILON)
        return scaled + weights * self.weight_decay if self.weight_decay else scaled


Optimizer = SGD | Adam
OPTIMIZERS: dict[str, type[Optimizer]] = {"sgd": SGD, "adam": Adam}

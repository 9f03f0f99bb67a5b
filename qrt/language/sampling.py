"""From logits to the next token."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from qrt.errors import InputError, ModelError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise InputError(f"temperature must be a number from 0 up, not {self.temperature!r}")
        if not (isinstance(self.top_k, Integral) and self.top_k >= 0):
            raise InputError(f"top_k must be a whole number from 0 up, not {self.top_k!r}")
        if not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        penalty = self.repetition_penalty
        if not (isinstance(penalty, Real) and 0 < penalty < math.inf):
            raise InputError(f"repetition_penalty must be a number above 0, not {penalty!r}")

    def overridden(
        self,
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
        repetition_penalty: float | None = None,
    ) -> Sampling:
        if temperature is None:
            asks_to_sample = top_k is not None or top_p is not None
            temperature = self.temperature or float(asks_to_sample)
        return Sampling(
            temperature,
            self.top_k if top_k is None else top_k,
            self.top_p if top_p is None else top_p,
            self.repetition_penalty if repetition_penalty is None else repetition_penalty,
        )

    def penalize(self, logits: np.ndarray, earlier: Sequence[int]) -> None:
        """Make the tokens that have come less likely, however often they came."""
        if earlier and (penalty := self.repetition_penalty) != 1:
            ids = np.array(earlier)
            scores = logits[ids].astype(np.float64)
            scores = np.where(scores > 0, scores / penalty, scores * penalty)
            limits = np.finfo(logits.dtype)
            logits[ids] = scores.clip(limits.min, limits.max)

    def choose(self, logits: np.ndarray, random: np.random.Generator) -> int:
        """The temperature applies first, then top-k, then top-p."""
        best = int(logits.argmax())  # which finds a NaN too
        if not np.isfinite(logits[best]):
            raise ModelError("the model's logits are not finite: its weights may be damaged")
        if not self.temperature:
            return best
        ids = np.arange(len(logits))
        if 0 < self.top_k < len(logits):
            ids = np.sort(np.argpartition(logits, -self.top_k)[-self.top_k :])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[ids].astype(np.float64) - logits[best]) / self.temperature)
        if self.top_p < 1:
            descending = np.sort(weights)[::-1]
            last = np.searchsorted(descending.cumsum(), self.top_p * descending.sum())
            weights[weights < descending[min(last, len(ids) - 1)]] = 0
        cumulative = weights.cumsum()
        return int(ids[np.searchsorted(cumulative, random.random() * cumulative[-1], "right")])

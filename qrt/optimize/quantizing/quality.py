"""How close a model's outputs come to the float model's, and whether that is close enough."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from qrt.optimize.quantizing.answers import Findings, Tally
from qrt.optimize.quantizing.deviation import FEW_CHANNELS, Deviation, decibels

_LEAST_COSINE = 0.99
_MOST_CHANGED_CLASSES = 0.1  # clear changes, of which an int8 MobileNetV3 has a few in a hundred
_MOST_CHANGED_INTEGERS = 0.25  # among which near ties cannot be told from clear changes
_NEGLIGIBLE_PROBABILITY = 0.1
_CLOSE_SCORES_SNR = 20  # masks that differ with such scores do so in near ties


class Kind(Enum):
    """What an output holds, which decides how it is judged."""

    VALUES = auto()  # an embedding, measurements, a sound or a picture
    LOGITS = auto()
    FEW_LOGITS = auto()  # a short vector from a picture, without labels to confirm that
    SOFTMAX = auto()
    FEW_PROBABILITIES = auto()  # a short softmax, whose values programs hold against thresholds
    SIGMOID = auto()
    INTEGERS = auto()
    MASK = auto()
    OBJECTS = auto()  # boxes or poses that a decoder reads
    SELECTION = auto()  # the best few of many, in an order that any rounding may change


_LEAST_SNR = {
    Kind.VALUES: 15,
    Kind.FEW_PROBABILITIES: 12,
    Kind.SIGMOID: 10,
    Kind.SELECTION: 6,
    Kind.SOFTMAX: 5,
    Kind.LOGITS: 5,
    Kind.FEW_LOGITS: 5,
}
_LOGITS_ALLOWANCE = 7  # decibels: a ranking survives more noise than a measurement does
SOFTMAXES = (Kind.SOFTMAX, Kind.FEW_PROBABILITIES)
CLASS_SCORES = (Kind.LOGITS, Kind.FEW_LOGITS, *SOFTMAXES)


class Bar(NamedTuple):
    channel_snr: float  # in decibels
    most_counted: int  # up to this many channels, every one must reach that
    changed: float  # the share of boxes, keypoints or pixels
    overlap: float  # of the boxes that are kept


WORKS = Bar(channel_snr=12, most_counted=FEW_CHANNELS, changed=0.2, overlap=0.75)
# For the rounding of a front end or a head alone, which cost little in float.
HARMLESS = Bar(channel_snr=22, most_counted=64, changed=0.1, overlap=0.9)


@dataclass
class OutputQuality:
    name: str
    kind: Kind
    deviation: Deviation = field(default_factory=Deviation)
    classes: Tally = field(default_factory=Tally)

    @property
    def snr(self) -> float | None:
        return _decibels(self.deviation.noise)

    def channel_snr(self, bar: Bar = WORKS) -> float | None:
        """A picture's few logits have one too, since they may as well be measurements."""
        if self.kind not in (Kind.VALUES, Kind.FEW_LOGITS):
            return None
        are_measurements = self.kind == Kind.VALUES
        noise = self.deviation.channel_noise(bar.most_counted, are_measurements=are_measurements)
        return _decibels(noise)

    @property
    def cosine(self) -> float | None:
        return self.deviation.cosine if self.kind == Kind.VALUES else None

    def fault(self, bar: Bar) -> str | None:
        if self.cosine is not None and self.cosine < _LEAST_COSINE:
            return f"has a cosine of {self.cosine:.3f} to the float one"
        if self._has_other_classes():
            return f"keeps {self.classes.agreement:.0%} of its top classes"
        allowance = _LOGITS_ALLOWANCE if self.kind == Kind.FEW_LOGITS else 0
        channel_snr = self.channel_snr(bar)
        if channel_snr is not None and channel_snr < bar.channel_snr - allowance:
            return f"has channels with a signal to noise of {channel_snr:.1f} dB"
        has_probabilities = self.kind in (Kind.SIGMOID, *SOFTMAXES)
        if has_probabilities and self.deviation.largest_error < _NEGLIGIBLE_PROBABILITY:
            return None
        if self.kind in _LEAST_SNR and self.snr is not None and self.snr < _LEAST_SNR[self.kind]:
            return f"has a signal to noise of {self.snr:.1f} dB"
        return None

    def _has_other_classes(self) -> bool:
        if self.kind == Kind.INTEGERS:
            return self.classes.has_changed(_MOST_CHANGED_INTEGERS)
        is_ranked = self.kind in (Kind.VALUES, *CLASS_SCORES)
        return is_ranked and self.classes.has_changed(_MOST_CHANGED_CLASSES)


@dataclass(frozen=True)
class Quality:
    outputs: Sequence[OutputQuality]
    findings: Findings

    @property
    def noise(self) -> float | None:
        """Of the worst real output, or of the boxes, as a share of its power."""
        shares = [self.findings.deviation.noise, *(x.deviation.noise for x in self.outputs)]
        return max((share for share in shares if share is not None), default=None)

    @property
    def snr(self) -> float | None:
        return _decibels(self.noise)

    @property
    def answers(self) -> tuple[str, Tally]:
        """What the model finds in pictures, or else the first output's top classes."""
        for name, tally in self.findings.tallies.items():
            if tally.total:
                return name, tally
        return "top class", self.outputs[0].classes if self.outputs else Tally()

    @property
    def agreement(self) -> float | None:
        return self.answers[1].agreement

    def fault(self, bar: Bar = WORKS) -> str | None:
        """The first way in which it falls short, as a clause."""
        return next(self._faults(bar), None)

    def _faults(self, bar: Bar) -> Iterator[str]:
        has_close_scores = self.snr is not None and self.snr >= _CLOSE_SCORES_SNR
        for name, tally in self.findings.tallies.items():
            if tally.has_changed(bar.changed) and not (name == "pixels" and has_close_scores):
                yield f"{tally.agreement:.0%} of the {name} stay the same"
        if (overlap := self.findings.overlap) is not None and overlap < bar.overlap:
            yield f"the boxes overlap the float ones by {overlap:.0%}"
        for output in self.outputs:
            if fault := output.fault(bar):
                yield f"output {output.name!r} {fault}"

    def __str__(self) -> str:
        snr = [] if self.snr is None else [f"{self.snr:.1f} dB"]
        agreement = [] if self.agreement is None else [f"an agreement of {self.agreement:.3f}"]
        return " and ".join(snr + agreement)


def _decibels(noise: float | None) -> float | None:
    return None if noise is None else decibels(noise)

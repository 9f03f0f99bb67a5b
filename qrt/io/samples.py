"""What the readers are told about an input, and what they give back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from qrt.graph import Tensor
from qrt.io.images import Fit, Normalization, Placement

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class Port:
    """An input of a model, with what its metadata or the user says about it."""

    tensor: Tensor
    normalization: Normalization | None = None
    sample_rate: int | None = None
    stored: bool = False  # numbers in text are the stored integers, not real values
    fit: Fit = "stretch"
    window: float | None = None  # seconds of sound in a run, where the model leaves that free
    hop: float | None = None  # seconds from one window's start to the next


@dataclass(frozen=True)
class Step:
    """One window of a sound, with its times in seconds, or one frame of a sequence."""

    step: int
    last: bool
    start: float | None = None
    end: float | None = None


@dataclass
class Sample:
    """The inputs of one run."""

    arrays: list[np.ndarray] = field(default_factory=list)  # of the tensors' types, in their order
    notes: list[str] = field(default_factory=list)  # how they were read
    assumptions: list[str] = field(default_factory=list)  # the part of that for a job to say once
    warnings: list[str] = field(default_factory=list)
    picture: Image | None = None  # the first picture among them, at its full size
    placement: Placement | None = None  # of that picture
    step: Step | None = None  # None if the files make only this run

    def assume(self, note: str) -> None:
        self.notes.append(note)
        self.assumptions.append(note)

"""What the readers are told about an input, and what they give back."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from qrt.format.metadata import Columns, Fit, Preprocessing
from qrt.graph import Tensor
from qrt.io.picture_layout import Normalization, PictureLayout, Placement
from qrt.io.pixel_table import PixelTable

if TYPE_CHECKING:
    from PIL.Image import Image

    from qrt.io.frame_resizer import FrameResizer
    from qrt.io.front_end import FrontEnd
    from qrt.io.text import TextInputs


@dataclass(frozen=True)
class Port:
    """An input of a model, with what its metadata or the user says about it."""

    tensor: Tensor
    scales: tuple[Normalization, ...] = ()  # that pictures may have, the likeliest first
    sample_rate: int | None = None
    stored: bool = False  # numbers in text are the stored integers, not real values
    fit: Fit = "stretch"
    resizer: FrameResizer | None = None  # None where nothing may be compiled
    window: float | None = None  # seconds of sound in a run, where the model leaves that free
    hop: float | None = None  # seconds from one window's start to the next
    front_end: FrontEnd | None = None  # which makes this input from a sound
    frame_hop: float | None = None  # seconds from one of its frames to the next
    is_flat_picture: bool = False  # such as a spectrogram, which the model folds into rows
    fps: float | None = None  # the most frames to take from a second of video
    columns: Columns = ()  # of the table that the model was trained on
    takes_any_rate: bool = False  # so that a sound's own is right, if none is stated
    has_state: bool = False  # of the model, so that an array may be a sequence of frames
    is_zeros: bool = False  # unless a file feeds it
    damage: str = ""  # why the metadata, which may state a scale or a rate, cannot be read
    text: TextInputs | None = None  # of the model, if it takes text

    @property
    def scale(self) -> Normalization:
        """The one that pictures are read with."""
        return self.scales[0]

    @property
    def rivals(self) -> tuple[Normalization, ...]:
        """The others that no evidence has ruled out."""
        return self.scales[1:]

    @cached_property
    def layout(self) -> PictureLayout | None:
        return PictureLayout.of(self.tensor)

    @cached_property
    def pixel_table(self) -> PixelTable:
        return PixelTable(self.scale, self.tensor)


@dataclass(frozen=True)
class TimeStep:
    """One window or frame. Those of a sound or a video have times, in seconds."""

    step: int
    last: bool | None  # None if the source is live, and finding out would delay this step
    start: float | None = None
    end: float | None = None


@dataclass(frozen=True, kw_only=True)
class TextStep(TimeStep):
    """One text of a file. Unlike other steps, each starts from a fresh state."""

    line: int
    text: str
    truncated: bool


@dataclass
class Sample:
    """The inputs of one run."""

    arrays: list[np.ndarray] = field(default_factory=list)  # of the tensors' types, in their order
    notes: list[str] = field(default_factory=list)  # how they were read
    assumptions: list[str] = field(default_factory=list)  # the part of that for a job to say once
    warnings: list[str] = field(default_factory=list)
    picture: Image | None = None  # the first picture among them, at its full size
    placement: Placement | None = None  # of that picture
    pixels: dict[int, np.ndarray] = field(default_factory=dict)  # unscaled, by an input's position
    preprocessing: dict[int, Preprocessing] = field(default_factory=dict)  # as done, likewise
    step: TimeStep | None = None  # None if the files make only this run
    only_step: TimeStep | None = None  # in that case, for the times of a short sound or video

    def assume(self, note: str) -> None:
        if note not in self.assumptions:
            self.notes.append(note)
            self.assumptions.append(note)

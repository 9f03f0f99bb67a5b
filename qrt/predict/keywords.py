"""The options about inputs that the commands and the library share, checked."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import cast, get_args

import numpy as np

from qrt.errors import InputError
from qrt.format.metadata import Fit
from qrt.io.front_end import FrontEndFile
from qrt.io.pixel_scales import USUAL_SCALES
from qrt.predict.loaded import InputOptions
from qrt.tokenizing.files import read_tokenizer

FITS = get_args(Fit)


def read_input_options(
    *,
    resize: str | None = None,
    pixels: str | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    sample_rate: int | None = None,
    front_end: str | os.PathLike[str] | bytes | None = None,
    frame_hop: float | None = None,
    stored: bool = False,
    zeros: Sequence[str | int] = (),
    tokenizer: str | os.PathLike[str] | None = None,
) -> InputOptions:
    check_choice("resize", resize, FITS)
    check_choice("pixels", pixels, USUAL_SCALES)
    check_number("sample_rate", sample_rate, is_whole=True)
    check_number("frame_hop", frame_hop)
    if frame_hop and front_end is None:
        raise InputError("a frame hop is that of a front end: give the front end too")
    if pixels:
        if mean is not None or std is not None:
            raise InputError("`pixels` stands for a `mean` and a `std`: give it, or them")
        mean, std = USUAL_SCALES[pixels].mean, USUAL_SCALES[pixels].std
    return InputOptions(
        _per_channel("mean", mean),
        _per_channel("std", std),
        sample_rate,
        stored,
        fit=cast("Fit | None", resize),
        front_end=None if front_end is None else FrontEndFile.read(front_end),
        frame_hop=frame_hop,
        zeros=tuple(map(str, [zeros] if isinstance(zeros, (str, int)) else zeros)),
        tokenizer=read_tokenizer(Path(tokenizer)) if tokenizer else None,
    )


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value is not None and value not in list(choices):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_number(
    name: str, value: object, *, is_whole: bool = False, is_positive: bool = True
) -> None:
    if value is None:
        return
    is_number = isinstance(value, Integral if is_whole else Real) and math.isfinite(value)
    if not is_number or (is_positive and cast(float, value) <= 0):
        kind = f"a {'whole ' * is_whole}number{' above 0' * is_positive}"
        raise InputError(f"{name} must be {kind}, not {value!r}")


def _per_channel(name: str, given: float | Sequence[float] | None) -> tuple[float, ...] | None:
    if given is None:
        return None
    values = np.ravel(given).tolist()
    for value in values:
        check_number(name, value, is_positive=False)
    return tuple(map(float, values))

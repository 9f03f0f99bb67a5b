"""Cutting a signal into frames, shaping them, and joining them again.

A kernel with state takes it before its operands, and gives the next state after its results.
"""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qrt.cker.arithmetic.fixed_point import saturate
from qrt.on_demand import dataclass

SAMPLE_BITS = 15  # of an int16, without its sign
LOWEST_SAMPLE = -(1 << SAMPLE_BITS)

Arrays = tuple[np.ndarray, ...]


@dataclass(frozen=True)
class WindowParams:
    shift: int


def window(params: WindowParams, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    products = x.reshape(-1, weights.size).astype(np.int32) * weights
    return saturate(products >> params.shift, x.dtype)


def auto_scale(x: np.ndarray) -> Arrays:
    """Shift a frame up until its peak fills an int16, and say by how many bits."""
    counted = x
    if (lowest := np.flatnonzero(x == LOWEST_SAMPLE)).size:
        # Micro's running peak wraps to -32768 there. So it forgets all that came before, and
        # stays negative for as long as the samples are negative and rising.
        before, after = x[lowest[-1] : -1], x[lowest[-1] + 1 :]
        counted = after[~np.logical_and.accumulate((before < after) & (after < 0))]
    peak = int(np.abs(counted).max(initial=0))
    bits = SAMPLE_BITS - peak.bit_length() if peak else 0
    return x << bits, np.array(bits, np.int32)


def delay(history: np.ndarray, x: np.ndarray) -> Arrays:
    joined = np.concatenate([history, x], -1)
    return joined[..., : x.shape[-1]], joined[..., x.shape[-1] :]


@dataclass(frozen=True)
class FramerParams:
    size: int
    step: int
    warm_up: int  # the samples that must come before a run for all its frames to be whole


def framer(params: FramerParams, history: np.ndarray, heard: np.ndarray, x: np.ndarray) -> Arrays:
    """A frame for each step of new samples, and whether they are all valid."""
    joined, length = np.concatenate([history, x], -1), x.shape[-1]
    frames = sliding_window_view(joined, params.size, -1)[..., : length : params.step, :]
    is_valid = heard >= params.warm_up
    return frames, is_valid, joined[..., length:], np.minimum(heard + length, params.warm_up)


@dataclass(frozen=True)
class StackerParams:
    first: int  # the number of the first run that gives a stack, from 0
    step: int  # runs from one stack to the next


def stacker(params: StackerParams, history: np.ndarray, run: np.ndarray, x: np.ndarray) -> Arrays:
    """The last few frames, and whether they are due. The first frame stands for those before it."""
    stack = np.concatenate([np.where(run == 0, x, history), x[None]])
    number = np.where(run == params.first + params.step, params.first, run)
    return stack, number == params.first, stack[1:], number + 1


@dataclass(frozen=True)
class OverlapAddParams:
    step: int


def overlap_add(params: OverlapAddParams, tail: np.ndarray, frames: np.ndarray) -> Arrays:
    """Each frame is added to what the earlier ones left, and completes a step of samples."""
    *outer, count, size = frames.shape
    length = count * params.step
    signal = np.concatenate([tail, np.zeros((*outer, length), tail.dtype)], -1)
    for number in range(count):
        part, frame = signal[..., number * params.step :][..., :size], frames[..., number, :]
        is_float = frames.dtype.kind == "f"
        part[...] = (
            part + frame if is_float else saturate(part.astype(np.int32) + frame, part.dtype)
        )
    return signal[..., :length], signal[..., length:]

"""Operators on a signal's samples and frames, and its Fourier transforms."""

from __future__ import annotations

import math

from qrt.backend_cpu.checks import count_option, require_outputs, valid_shape
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import Trait, operator
from qrt.backend_cpu.signal.checks import (
    bounded_option,
    channels_option,
    flag_option,
    require_stated_type,
    signal_shape,
    typed_input,
)
from qrt.backend_cpu.signal.state import require_channels, state_of, with_state
from qrt.cker.signal import fft, frames

_SAMPLES = ("int16",)
_TRANSFORMED = ("float32", "int16", "int32")


@operator("SignalWindow", _SAMPLES)
def configure_window(node: Node) -> Layer:
    require_outputs(node, "int16")
    shape, size = signal_shape(node), typed_input(node, 1, "int16").size
    fits = size > 0 and math.prod(shape) % size == 0
    node.require(fits, f"input 0 must hold whole frames of {size} samples")
    params = frames.WindowParams(bounded_option(node, "shift", 0, 31))
    return Layer(frames.window, [shape], params, (0, 1))


@operator("SignalFftAutoScale", _SAMPLES)
def configure_auto_scale(node: Node) -> Layer:
    require_outputs(node, "int16", "int32")
    return Layer(frames.auto_scale, [node.input(rank=1).shape, ()])


def _transform(node: Node, is_inverse: bool) -> fft.FFTParams:
    require_stated_type(node)
    require_outputs(node, node.input().type)
    length = count_option(node, "fft_length", 4)
    if 2 * math.prod(fft.factors(length // 2)) != length:  # Micro has no memory for other radices.
        raise node.unsupported(
            f"an fft_length of {length}, which is not twice a product of 2s, 3s and 5s,"
        )
    return fft.FFTParams.of(length, node.input().dtype, is_inverse)


@operator("SignalRfft", _TRANSFORMED, Trait.FOURIER)
def configure_rfft(node: Node) -> Layer:
    (*outer, samples), params = signal_shape(node), _transform(node, is_inverse=False)
    node.require(samples <= params.length, f"{samples} samples are more than fft_length")
    return Layer(fft.rfft, [valid_shape(node, (*outer, params.length + 2))], params)


@operator("SignalIrfft", _TRANSFORMED, Trait.FOURIER)
def configure_irfft(node: Node) -> Layer:
    (*outer, values), params = signal_shape(node), _transform(node, is_inverse=True)
    node.require(
        values == params.length + 2, f"a spectrum needs fft_length + 2 values, not {values}"
    )
    return Layer(fft.irfft, [(*outer, params.length)], params)


@operator("SignalDelay", _SAMPLES)
def configure_delay(node: Node) -> Layer:
    require_outputs(node, "int16")
    count_option(node, "delay_length", 0)
    shape = signal_shape(node)
    require_channels(node, shape[:-1])
    return with_state(node, Layer(frames.delay, [shape]))


@operator("SignalFramer", _SAMPLES)
def configure_framer(node: Node) -> Layer:
    require_outputs(node, "int16", "bool")
    *outer, samples = signal_shape(node)
    step, is_prefilled = count_option(node, "frame_step", 1), flag_option(node, "prefill")
    size = count_option(node, "frame_size", step if is_prefilled else 1)
    node.require(samples % step == 0, f"{samples} samples are no multiple of frame_step, {step}")
    require_channels(node, tuple(outer))
    params = frames.FramerParams(size, step, 0 if is_prefilled else state_of(node)[0].shape[-1])
    shape = valid_shape(node, (*outer, samples // step, size))
    return with_state(node, Layer(frames.framer, [shape, ()], params))


@operator("SignalStacker", _SAMPLES)
def configure_stacker(node: Node) -> Layer:
    require_outputs(node, "int16", "bool")
    left, right = (count_option(node, f"stacker_{side}_context", 0) for side in ("left", "right"))
    depth = left + 1 + right
    params = frames.StackerParams(right, bounded_option(node, "stacker_step", 1, depth))
    shape = valid_shape(node, [depth * channels_option(node)])
    return with_state(node, Layer(frames.stacker, [shape, ()], params))


@operator("SignalOverlapAdd", ("float32", "int16"))
def configure_overlap_add(node: Node) -> Layer:
    require_stated_type(node)
    require_outputs(node, node.input().type)
    *outer, count, size = signal_shape(node, least_rank=2)
    step = bounded_option(node, "frame_step", 1, size)
    require_channels(node, tuple(outer))
    held = state_of(node)[0].shape[-1] + step
    node.require(size == held, f"it has state for frames of {held} samples, not {size}")
    layer = Layer(frames.overlap_add, [(*outer, count * step)], frames.OverlapAddParams(step))
    return with_state(node, layer)

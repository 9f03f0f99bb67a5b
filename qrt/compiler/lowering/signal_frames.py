"""The `Signal*` operators on samples and frames, with their state and their Fourier transforms."""

from __future__ import annotations

import functools
from dataclasses import replace

from qrt.backend_cpu.signal.state import StepParams, step
from qrt.cker.signal import fft, frames
from qrt.compiler.ir import costs
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import BOOL, F32, I16, I32, Value
from qrt.compiler.kernels import mixed_radix_fft
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.rules import RULES, lowers, require
from qrt.compiler.memory.views import View

_MOST_OVERLAPPED_FRAMES = 16  # in a run, since each takes steps of its own


@lowers(step, unsigned=True)
def _step(lower: Lowering, params: StepParams, x: View) -> list[View]:
    state = [lower.state(array) for array in params.state]
    before = [
        lower.load_state(own, *own.shape) if own.size else lower.new(own.dtype, own.shape)
        for own in state
    ]
    results = RULES[params.pure.kernel](lower, params.pure.params, *before, x)
    assert not isinstance(results, View)
    for own, after in zip(state, results[-len(state) :]):
        if own.size:
            lower.store_state(after, own)
    return list(results[: -len(state)])


@lowers(frames.window)
def _window(lower: Lowering, params: frames.WindowParams, x: View, weights: View) -> View:
    def weighted(k: Kernel, x: Value, weight: Value) -> Value:
        product = x.astype(I32) * weight.astype(I32) >> params.shift
        return product.clamp(-(2**15), 2**15 - 1).astype(I16)

    return lower.map(weighted, I16, lower.reshape(x, -1, weights.size), weights, cost=costs.NARROW)


def _headroom(k: Kernel, x: View, bits: View) -> None:
    """Sample by sample, since the peak starts over where it wraps."""
    for _ in k.share(1, cycles=3 * x.size):
        peak = [k.constant(0, I32)]
        for at in k.range(0, x.size, carry=peak):
            sample = k.at(x, (at,)).load().astype(I32)
            largest = (sample > peak[0]).select(sample, peak[0].maximum(-sample))
            peak[0] = largest.astype(I16).astype(I32)
        unused = peak[0].leading_zeros() - (32 - frames.SAMPLE_BITS)
        k.at(bits).store((peak[0] > 0).select(unused, 0))


@lowers(frames.auto_scale)
def _auto_scale(lower: Lowering, _: None, x: View) -> list[View]:
    bits = lower.new(I32, (1,))
    lower.routine(_headroom, [x], [bits])
    return [lower.map(lambda k, x, bits: x << bits.astype(I16), I16, x, bits), bits]


def _stages(lower: Lowering, params: fft.FFTParams, points: View) -> View:
    bins = 1
    for radix in params.radices:
        source, points = points, lower.new(points.dtype, points.shape)
        lower.routine(
            functools.partial(mixed_radix_fft.stage, params, radix, bins), [source], [points]
        )
        bins *= radix
    return points


def _mirrored(lower: Lowering, params: fft.FFTParams, points: View, count: int) -> View:
    result = lower.new(points.dtype, (points.shape[0], count, 2))
    lower.routine(functools.partial(mixed_radix_fft.mirror, params), [points], [result])
    return result


@lowers(fft.rfft)
def _rfft(lower: Lowering, params: fft.FFTParams, x: View) -> View:
    count, samples = len(params.roots), x.shape[-1]
    padded = lower.pad(lower.reshape(x, -1, samples), [(0, 0), (0, params.length - samples)], 0)
    points = lower.dense(lower.reshape(padded, -1, count, 2), first_axis=1)
    return _mirrored(lower, params, _stages(lower, params, points), count + 1)


@lowers(fft.irfft)
def _irfft(lower: Lowering, params: fft.FFTParams, x: View) -> View:
    count = len(params.roots)
    spectrum = lower.dense(lower.reshape(x, -1, count + 1, 2), first_axis=1)
    signal = _stages(lower, params, _mirrored(lower, params, spectrum, count))
    if x.dtype != F32:
        return signal
    return lower.map(lambda k, x: x / float(params.length), F32, signal, cost=costs.DIVIDE)


def _split(signal: View, length: int) -> list[View]:
    axis = len(signal.shape) - 1
    return [signal.narrow(axis, 0, length), signal.narrow(axis, length, signal.shape[-1] - length)]


@lowers(frames.delay)
def _delay(lower: Lowering, _: None, history: View, x: View) -> list[View]:
    return _split(lower.concatenate([history, x], len(x.shape) - 1), x.shape[-1])


@lowers(frames.framer)
def _framer(
    lower: Lowering, params: frames.FramerParams, history: View, heard: View, x: View
) -> list[View]:
    joined, length = lower.concatenate([history, x], len(x.shape) - 1), x.shape[-1]
    shape, strides = lower.output.shape, (*joined.strides[:-1], params.step, 1)
    return [
        lower.dense(replace(joined, shape=shape, strides=strides)),
        lower.map(lambda k, heard: heard >= params.warm_up, BOOL, heard),
        _split(joined, length)[1],
        lower.map(lambda k, heard: (heard + length).minimum(params.warm_up), I32, heard),
    ]


@lowers(frames.stacker)
def _stacker(
    lower: Lowering, params: frames.StackerParams, history: View, run: View, x: View
) -> list[View]:
    def wrapped(k: Kernel, run: Value) -> Value:
        return run.equals(params.first + params.step).select(params.first, run)

    if history.size:
        history = lower.map(
            lambda k, run, x, old: run.equals(0).select(x, old), I16, run, x, history
        )
    stack = lower.concatenate([history, lower.reshape(x, 1, -1)], 0)
    number = lower.map(wrapped, I32, run)
    return [
        stack,
        lower.map(lambda k, number: number.equals(params.first), BOOL, number),
        stack.narrow(0, 1, history.shape[0]),
        lower.map(lambda k, number: number + 1, I32, number),
    ]


@lowers(frames.overlap_add)
def _overlap_add(
    lower: Lowering, params: frames.OverlapAddParams, tail: View, x: View
) -> list[View]:
    def add(k: Kernel, a: Value, b: Value) -> Value:
        return a + b if x.dtype == F32 else a.apply("sadd.sat", b)

    (*outer, count, size), axis = x.shape, len(x.shape) - 2
    require(count <= _MOST_OVERLAPPED_FRAMES)
    silence = lower.new(x.dtype, (*outer, params.step))
    lower.fill(silence, 0)
    parts = []
    for number in range(count):
        frame = lower.reshape(x.narrow(axis, number, 1), *outer, size)
        total = lower.map(add, x.dtype, lower.concatenate([tail, silence], axis), frame)
        complete, tail = _split(total, params.step)
        parts.append(complete)
    return [lower.concatenate(parts, axis), tail]

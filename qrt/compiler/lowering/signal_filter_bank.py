"""The `Signal*` operators from a spectrum to features."""

from __future__ import annotations

import functools

import numpy as np

from qrt.cker.signal import filter_bank as bank
from qrt.compiler.ir import costs
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import I16, I32, I64, U32, U64, Value
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.rules import lowers, require
from qrt.compiler.memory.views import View


@lowers(bank.energy, unsigned=True)
def _energy(lower: Lowering, params: bank.EnergyParams, spectrum: View) -> View:
    def squares(k: Kernel, re: Value, im: Value) -> Value:
        re, im = re.astype(I32), im.astype(I32)
        return (re * re + im * im).view(U32)

    count = params.end - params.start
    require(count)
    parts = (spectrum.narrow(0, 2 * params.start + part, count, 2) for part in (0, 1))
    widths = params.start, spectrum.size // 2 - params.end
    return lower.pad(lower.map(squares, U32, *parts), [widths], 0)


def _weighted_sums(weights: np.ndarray, k: Kernel, energies: View, sums: View) -> None:
    """Each channel reads only from its first weight to its last."""
    spans = [(at[0], at[-1] + 1) if at.size else (0, 1) for at in map(np.flatnonzero, weights)]
    kept = np.concatenate([row[start:stop] for row, (start, stop) in zip(weights, spans)])
    table, bounds = k.table(kept), k.table(np.array(spans, I32))
    for _ in k.share(1, cycles=kept.size):
        cursor = [k.constant(0, k.index_type)]
        for channel in k.range(0, len(weights), carry=cursor):
            start, stop = ((bounds + channel * 2 + end).load() for end in (0, 1))
            carry = [k.constant(0, I64), *cursor]
            for at in k.range(start, stop, carry=carry):
                total, place = carry
                energy, weight = k.at(energies, (at,)).load(), (table + place).load()
                carry[:] = total + energy.astype(I64) * weight.astype(I64), place + 1
            k.at(sums, (channel,)).store(carry[0])
            cursor[0] = carry[1]


@lowers(bank.filter_bank, unsigned=True)
def _filter_bank(lower: Lowering, params: bank.FilterBankParams, energies: View) -> View:
    sums = lower.new(U64, params.weights.shape[:1])
    lower.routine(functools.partial(_weighted_sums, params.weights), [energies], [sums])
    return sums


@lowers(bank.square_root, unsigned=True)
def _square_root(lower: Lowering, _: None, x: View, scale_bits: View) -> View:
    def root_of(k: Kernel, x: Value, scale_bits: Value) -> Value:
        """Bit by bit from the top, since a microcontroller has no float64."""
        carry = [k.constant(0, U32, x.lanes), k.constant(1 << 31, U32)]
        with k.repeat(carry) as again:
            root, bit = carry
            larger = (root | bit).astype(U64)
            carry[:] = (larger * larger <= x).select(root | bit, root), bit >> 1
            again(bit > 1)
        root = carry[0].astype(U64)
        largest = (x >> 32).equals(0).select(k.constant(2**16 - 1, U64), 2**32 - 1)
        nearest = (root + (x > root * root + root).astype(U64)).minimum(largest)
        return nearest.astype(U32) >> (scale_bits.view(U32) & 31)

    return lower.map(root_of, U32, x, scale_bits, cost=costs.FIXED_POINT_FUNCTION)


@lowers(bank.spectral_subtraction, unsigned=True)
def _spectral_subtraction(
    lower: Lowering, params: bank.SubtractionParams, noise: View, x: View
) -> list[View]:
    def estimate(k: Kernel, x: Value, noise: Value, *weights: Value) -> Value:
        signal = x << params.noise_bits
        new, old = (a.astype(U64) * b.astype(U64) for a, b in zip((signal, noise), weights))
        noise = ((new + old) >> params.weight_bits).astype(U32)
        return noise.minimum(signal) if params.clamps else noise

    def subtract(k: Kernel, x: Value, noise: Value) -> Value:
        signal = x << params.noise_bits
        least = (x.astype(U64) * params.least_share >> params.weight_bits).astype(U32)
        return ((signal - noise.minimum(signal)) >> params.noise_bits).maximum(least)

    weights = map(View.of, (params.signal_weights, params.noise_weights))
    noise = lower.map(estimate, U32, x, noise, *weights, cost=costs.WIDE_RESCALE)
    return [lower.map(subtract, U32, x, noise, cost=costs.RESCALE), noise, noise]


def _octave_and_fraction(x: Value, bits: int) -> tuple[Value, Value]:
    zeros = x.maximum(1).leading_zeros()
    return (31 - zeros).view(I32), (x << zeros << 1 >> 32 - bits).view(I32)


def _entries(k: Kernel, table: np.ndarray, indices: Value) -> Value:
    """As int32. Unused lanes hold any index, so they are kept within the table."""
    inside = indices.as_indices().minimum(len(table) - 1)
    return k.isa.gather(k.table_for(table.tobytes(), lambda: table), inside).astype(I32)


@lowers(bank.pcan, unsigned=True)
def _pcan(lower: Lowering, params: bank.PCANParams, x: View, noise: View) -> View:
    def normalized(k: Kernel, x: Value, noise: Value) -> Value:
        octave, t = _octave_and_fraction(noise, bank.GAIN_FRACTION_BITS)
        constant, linear, square = (_entries(k, terms, octave) for terms in params.parabolas)
        curve = constant + ((((square * t >> 5) + (linear << 5)) * t + (1 << 14)) >> 15)
        for level in range(bank.LAST_LISTED_NOISE + 1):
            curve = noise.equals(level).select(int(params.gains[level]), curve)
        gain = curve.astype(I16).astype(U32)
        snr = (x.astype(U64) * gain.astype(U64) >> params.snr_shift).astype(U32)
        below = snr * snr >> 2 * bank.SNR_BITS + 2 - bank.PCAN_BITS
        above = (snr >> bank.SNR_BITS - bank.PCAN_BITS) - (1 << bank.PCAN_BITS)
        return (snr < 2 << bank.SNR_BITS).select(below, above)

    return lower.map(normalized, U32, x, noise, cost=costs.FIXED_POINT_FUNCTION)


@lowers(bank.log, unsigned=True)
def _log(lower: Lowering, params: bank.LogParams, x: View) -> View:
    def log(k: Kernel, x: Value) -> Value:
        octave, t = _octave_and_fraction(x << params.input_shift, bank.LOG_BITS)
        segment, place = t >> bank.LOG_SEGMENT_BITS, t & (1 << bank.LOG_SEGMENT_BITS) - 1
        low, high = (_entries(k, bank.LOG_CORRECTIONS, segment + n) for n in (0, 1))
        log2 = (octave << bank.LOG_BITS) + t + low + ((high - low) * place >> bank.LOG_BITS)
        half = 1 << bank.LOG_BITS - 1
        ln = ((log2.view(U32).astype(U64) * bank.LN_2 + half) >> bank.LOG_BITS).astype(U32)
        scaled = (ln * params.output_scale + half) >> bank.LOG_BITS
        return scaled.minimum(bank.LARGEST_LOG).astype(I16)

    return lower.map(log, I16, x, cost=costs.FIXED_POINT_FUNCTION)

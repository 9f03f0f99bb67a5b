"""Operators from a spectrum to features."""

from __future__ import annotations

import numpy as np

from qrt.backend_cpu.checks import count_option, require_outputs, shaped_input
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import operator
from qrt.backend_cpu.signal.checks import bounded_option, channels_option, flag_option, typed_input
from qrt.backend_cpu.signal.state import with_state
from qrt.cker.signal import filter_bank
from qrt.limits import limits

_MAGNITUDES = ("uint32",)


@operator("SignalEnergy", ["int16"])
def configure_energy(node: Node) -> Layer:
    require_outputs(node, "uint32")
    (values,) = node.input(rank=1).shape
    node.require(values % 2 == 0, "a spectrum has two values for each bin")
    end = bounded_option(node, "end_index", 0, values // 2)
    params = filter_bank.EnergyParams(bounded_option(node, "start_index", 0, end), end)
    return Layer(filter_bank.energy, [(values // 2,)], params)


def _table(node: Node, position: int, least: int = 0) -> np.ndarray:
    size = typed_input(node, position, "int16").size
    node.require(size >= least, f"input {position} needs {least} values, not {size}")
    return node.value(position)


@operator("SignalFilterBank", _MAGNITUDES)
def configure_filter_bank(node: Node) -> Layer:
    """The bins are cut into bands. A channel rises over one band and falls over the next.

    A band has weights for the channel that falls there, and "unweights" for the one that rises.
    """
    require_outputs(node, "uint64")
    (bins,), channels = node.input(rank=1).shape, count_option(node, "num_channels", 1)
    node.require(bins > 0, "input 0 has no bins")
    falling, rising = _table(node, 1), _table(node, 2)
    stored = min(len(falling), len(rising))
    bands = zip(*(_table(node, at, channels + 1)[: channels + 1].tolist() for at in (3, 4, 5)))
    limits.check("tensor_bytes", 8 * (channels + 2) * bins, "the filter bank")
    weights = np.zeros((channels + 2, bins), np.int32)  # with a spare channel at either end
    for band, (first_bin, first_weight, width) in enumerate(bands):
        fits = min(first_bin, first_weight, width) >= 0 and first_weight + width <= stored
        node.require(fits, f"band {band} lies outside its weights")
        slopes = np.stack([side[first_weight : first_weight + width] for side in (falling, rising)])
        covered = weights[band : band + 2, first_bin : first_bin + width]
        inside = covered.shape[1]  # A band is padded with zeros, which may pass the last bin.
        node.require(not slopes[:, inside:].any(), f"band {band} reaches past the {bins} bins")
        covered += slopes[:, :inside]
    params = filter_bank.FilterBankParams(weights[1:-1])
    return Layer(
        filter_bank.filter_bank,
        [(channels,)],
        params,
        multiply_adds=int(np.count_nonzero(params.weights)),
    )


@operator("SignalFilterBankSquareRoot", ["uint64"])
def configure_square_root(node: Node) -> Layer:
    require_outputs(node, "uint32")
    typed_input(node, 1, "int32", rank=0)
    return Layer(filter_bank.square_root, [node.input(rank=1).shape], operands=(0, 1))


@operator("SignalFilterBankSpectralSubtraction", _MAGNITUDES)
def configure_spectral_subtraction(node: Node) -> Layer:
    require_outputs(node, "uint32", "uint32")
    channels = channels_option(node)

    def by_channel(name: str) -> np.ndarray:
        even_and_odd = [count_option(node, prefix + name, 0) for prefix in ("", "alternate_")]
        return np.resize(np.array(even_and_odd, np.uint32), channels)

    params = filter_bank.SubtractionParams(
        signal_weights=by_channel("smoothing"),
        noise_weights=by_channel("one_minus_smoothing"),
        least_share=count_option(node, "min_signal_remaining", 0),
        weight_bits=bounded_option(node, "spectral_subtraction_bits", 0, 63),
        noise_bits=bounded_option(node, "smoothing_bits", 0, 31),
        clamps=flag_option(node, "clamping"),
    )
    return with_state(node, Layer(filter_bank.spectral_subtraction, [(channels,)] * 2, params))


@operator("SignalPCAN", _MAGNITUDES)
def configure_pcan(node: Node) -> Layer:
    require_outputs(node, "uint32")
    shape = typed_input(node, 1, "uint32").shape
    shaped_input(node, 0, shape)
    gains = _table(node, 2, filter_bank.GAIN_ENTRIES)
    params = filter_bank.PCANParams(gains, bounded_option(node, "snr_shift", 0, 63))
    return Layer(filter_bank.pcan, [shape], params, (0, 1))


@operator("SignalFilterBankLog", _MAGNITUDES)
def configure_log(node: Node) -> Layer:
    require_outputs(node, "int16")
    shift = bounded_option(node, "input_correction_bits", 0, 31)
    params = filter_bank.LogParams(shift, count_option(node, "output_scale", 0))
    return Layer(filter_bank.log, [node.input(rank=1).shape], params)

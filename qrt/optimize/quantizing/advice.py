"""Warnings about the inputs, and notes on what was not quantized as asked."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from qrt.io.images import Layout
from qrt.optimize.quantizing.calibration import Calibration
from qrt.optimize.quantizing.kernels import FLOAT
from qrt.optimize.quantizing.quality import Judge, Quality
from qrt.optimize.quantizing.quantizer import Candidate, Quantizer
from qrt.optimize.quantizing.reading import pixel_range
from qrt.predict.loaded import LoadedModel

_FEWEST_INPUTS = 32
# Training leaves the sums of a picture model's first layer with a deviation of about 1. Pixels
# from 0 to 255 in place of -1 to 1, or the other way round, move that a hundredfold.
_USUAL_DEVIATIONS = 0.02, 50
_FEWEST_TO_EXPECT_VARIETY = 8
_POOR_SNR = 10


def about_inputs(
    model: LoadedModel, quantizer: Quantizer, candidate: Candidate, judge: Judge, count: int
) -> Iterator[str]:
    calibration = quantizer.calibration
    if calibration and count < _FEWEST_INPUTS:
        yield (
            f"too few inputs: with {count}, ranges miss what other inputs need. "
            "Give 100 or more, as varied as those that the model will meet"
        )
    if count == 1:
        yield "the only input both calibrated and checked, so the figures are too good"
    if calibration and len(model.ports) == 1 and (cause := _misfit(model, calibration, candidate)):
        seen = calibration.histogram(model.graph.inputs[0])
        values = f"from {seen.low:.4g} to {seen.high:.4g}"
        yield f"the inputs go {values}, and look wrongly scaled: {cause}"
    classes = judge.top_classes()
    if classes and len(classes) == 1 and len(judge.samples) >= _FEWEST_TO_EXPECT_VARIETY:
        yield (
            f"the float model gives every held-out input class {min(classes)}: "
            "they may be wrongly scaled, or too much alike"
        )


def _misfit(model: LoadedModel, calibration: Calibration, candidate: Candidate) -> str | None:
    """Why a picture model's only input seems not to be scaled as in training."""
    (port,), seen = model.ports, calibration.histogram(model.graph.inputs[0])
    if len(port.tensor.shape) != 4 or not Layout.of(port.tensor) or seen.low == seen.high:
        return None
    if port.normalization:
        low, high = (f(pixel_range(port.normalization)) for f in (np.min, np.max))
        if seen.high - seen.low > 2 * (max(high, 0) - min(low, 0)):
            return f"by {port.normalization.origin}, pictures go from {low:.4g} to {high:.4g}"
    deviation = next((rounded.deviation for rounded in candidate.weights.values()), None)
    least, most = _USUAL_DEVIATIONS
    if deviation is None or least < deviation < most:
        return None
    return (
        f"that is very {'large' if deviation > least else 'small'} for the first layer's weights. "
        "Scale them as in training (for picture files, see --mean and --std)"
    )


def about_result(quantizer: Quantizer, quality: Quality, checked_on: int) -> Iterator[str]:
    recipe = quantizer.recipe
    if quality.snr is not None and quality.snr < _POOR_SNR and not recipe.has_goal:
        yield (
            f"the outputs have only {quality.snr:.1f} dB: --min-snr moves layers to more bits, "
            "and a transformer often needs --activations int16 or float"
        )
    if recipe.min_agreement and (1 - recipe.min_agreement) * checked_on < 1:
        yield (
            f"{checked_on} held-out inputs are too few to show an agreement of "
            f"{recipe.min_agreement:g} on others: give more, or add --min-snr"
        )


def notes(quantizer: Quantizer) -> Iterator[str]:
    graph = quantizer.graph
    if quantizer.recipe.io_type != FLOAT:
        for side, ends in ("input", graph.inputs), ("output", graph.outputs):
            for at in ends:
                if graph.tensors[at].type == FLOAT and at not in quantizer.ends:
                    yield f"{side} {graph.tensors[at].name!r} stays float, like its layer"
    if quantizer.other_graphs and not quantizer.recipe.is_dynamic:
        numbers = ", ".join(map(str, quantizer.other_graphs))
        yield (
            "loops, branches and other signatures are not calibrated, so these graphs have "
            f"integer weights and float activations: {numbers}"
        )

"""Checks of the inputs, warnings, and notes on what was not quantized as asked."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from qrt.errors import InputError
from qrt.io.picture_layout import PictureLayout
from qrt.io.samples import Port
from qrt.optimize.quantizing.choosing import Choice
from qrt.optimize.quantizing.judging import Judge
from qrt.optimize.quantizing.kernels import FLOAT, weights_of
from qrt.optimize.quantizing.quantizer import Quantizer
from qrt.optimize.quantizing.recipe import Recipe
from qrt.optimize.quantizing.samples import FEWEST_INPUTS, Samples
from qrt.predict.loaded import LoadedModel

# Training leaves the sums of a picture model's first layer with a deviation of about 1. Pixels
# from 0 to 255 in place of -1 to 1, or the other way round, move that a hundredfold.
_USUAL_DEVIATIONS = 0.02, 50
_FEWEST_TO_EXPECT_VARIETY = 8
# The inputs' range as a multiple of the pixel scale's. A scale that was left out, or applied twice,
# changes it a hundredfold.
_NARROWEST_PICTURES, _WIDE_PICTURES, _WIDEST_PICTURES = 1 / 32, 2, 16


def about_scale(model: LoadedModel, samples: Samples) -> Iterator[str]:
    """Raises an InputError for arrays of pixels that cannot be on the model's stated scale."""
    for position, port in enumerate(model.ports):
        if not (len(samples) and _takes_pictures(port) and port.scale.is_stated):
            continue
        (low, high), (black, white) = _span(samples, position), port.scale.span
        ratio = (high - low) / (max(white, 0) - min(black, 0))
        text = (
            f"the inputs go from {low:.4g} to {high:.4g}, and look wrongly scaled: "
            f"by {port.scale.origin}, pictures go from {black:.4g} to {white:.4g}"
        )
        if ratio > _WIDEST_PICTURES or 0 < ratio < _NARROWEST_PICTURES:
            raise InputError(
                f"{text}. Scale the arrays so, give picture files, "
                "or state another scale with --mean and --std"
            )
        if ratio > _WIDE_PICTURES:
            yield text


def about_inputs(
    model: LoadedModel, recipe: Recipe, choice: Choice, judge: Judge, count: int
) -> Iterator[str]:
    """Raises an InputError if both the first layer and the answers show a wrong scale."""
    if choice.quantizer.calibration and count < FEWEST_INPUTS:
        yield (
            f"too few inputs: with {count}, ranges miss what other inputs need. "
            "Give 100 or more, as varied as those that the model will meet"
        )
    if count == 1:
        yield "the only input both calibrated and checked, so the figures are too good"
    misfit, sameness = _misfit(model, choice, judge.samples), _sameness(judge)
    if misfit and sameness and not recipe.names_types:
        raise InputError(
            f"{sameness}, and {misfit}. To calibrate on them all the same, give --activations int8"
        )
    if misfit:
        yield misfit
    if sameness:
        yield f"{sameness}: they may be wrongly scaled, or too much alike"


def _takes_pictures(port: Port) -> bool:
    return len(port.tensor.shape) == 4 and PictureLayout.of(port.tensor) is not None


def _span(samples: Samples, position: int) -> tuple[float, float]:
    """The range of one input's values, which like a grid holds zero."""
    ends = [(x[position].min(initial=0), x[position].max(initial=0)) for x in samples]
    return float(np.min(ends)), float(np.max(ends))


def _misfit(model: LoadedModel, choice: Choice, samples: Samples) -> str | None:
    """If a picture model's only input seems not to be scaled as in training."""
    if len(model.ports) != 1 or not _takes_pictures(model.ports[0]):
        return None
    low, high = _span(samples, 0)
    # Only the first layer tells, and it has no figure if it stays float.
    operators = choice.quantizer.graph.operators
    first = next((n for n, operator in enumerate(operators) if weights_of(operator)), -1)
    rounded, (least, most) = choice.candidate.weights.get(first), _USUAL_DEVIATIONS
    if low == high or not rounded or rounded.deviation is None or least < rounded.deviation < most:
        return None
    return (
        f"the inputs go from {low:.4g} to {high:.4g}, and look wrongly scaled: that is very "
        f"{'large' if rounded.deviation > least else 'small'} for the first layer's weights. "
        "Scale them as in training (for picture files, see --mean and --std)"
    )


def _sameness(judge: Judge) -> str | None:
    classes = judge.top_classes()
    if classes and len(classes) == 1 and len(judge.samples) >= _FEWEST_TO_EXPECT_VARIETY:
        return f"the float model gives class {min(classes)} to every input that was checked"
    return None


def about_result(recipe: Recipe, choice: Choice, checked_on: int) -> Iterator[str]:
    if choice.quality and (fault := choice.quality.fault()):
        yield (
            f"the recipe that was asked for does not keep the model's answers: {fault}. Without "
            "those options qrt looks for one that does, and --min-snr moves layers to more bits"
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

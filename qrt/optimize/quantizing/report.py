"""What quantizing did to a model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from qrt.optimize.quantizing import kernels
from qrt.optimize.quantizing.deviation import decibels
from qrt.optimize.quantizing.kernels import ALL_FLOAT, FLOAT
from qrt.optimize.quantizing.placement import follows_its_input
from qrt.optimize.quantizing.quality import Quality
from qrt.optimize.quantizing.quantizer import Candidate, Quantizer


@dataclass(frozen=True)
class LayerReport:
    index: int  # in the float model
    operator: str
    name: str
    weights: str | None
    activations: str
    snr: float | None  # in decibels, of the noise that this layer adds itself
    cause: str | None  # the largest part of that noise
    reason: str | None  # why it does not have the precision that was asked for


@dataclass(frozen=True)
class OutputReport:
    """A figure that does not suit what the output holds is None."""

    name: str
    snr: float | None  # in decibels
    channel_snr: float | None  # of its poorer channels, against their own variance
    cosine: float | None  # to the float output, as a mean over the inputs


@dataclass(frozen=True)
class Report:
    """Figures that need inputs are None without them."""

    content: bytes = field(repr=False)  # the quantized model's file
    weights: str  # the recipe, from which `layers` may depart
    activations: str
    reasons: list[str]  # for what qrt chose other than int8 throughout
    bytes_before: int
    bytes_after: int
    seconds_before: float | None
    seconds_after: float | None
    snr: float | None  # in decibels, of the worst output
    agreement: float | None  # the share of the answers that stay the same
    answers: (
        str | None
    )  # what those are: "top class", "next token", "boxes", "keypoints" or "pixels"
    outputs: list[OutputReport]
    calibrated_on: int
    checked_on: int
    layers: list[LayerReport] = field(repr=False)
    skipped: list[str]  # for each input that could not be read, why
    notes: list[str]
    warnings: list[str]


def with_figures(
    report: Report, quality: Quality, seconds: Sequence[float], calibrated_on: int, checked_on: int
) -> Report:
    return replace(
        report,
        seconds_before=seconds[0],
        seconds_after=seconds[1],
        snr=quality.snr,
        agreement=quality.agreement,
        answers=None if quality.agreement is None else quality.answers[0],
        outputs=[OutputReport(x.name, x.snr, x.channel_snr(), x.cosine) for x in quality.outputs],
        calibrated_on=calibrated_on,
        checked_on=checked_on,
    )


def layer_reports(quantizer: Quantizer, candidate: Candidate) -> Iterator[LayerReport]:
    """For each operator that computes with real values."""
    graph, placement = quantizer.graph, candidate.placement
    for index, (operator, precision) in enumerate(zip(graph.operators, placement.precisions)):
        if not kernels.real_inputs(graph, operator):
            continue
        reason = placement.reasons.get(index)
        if index in quantizer.kept:
            reason = quantizer.kept[index]
        elif index in candidate.overrides:
            reason = "the goal needs it" if quantizer.recipe.has_goal else "the outputs need it"
        elif precision == ALL_FLOAT and follows_its_input(operator) and quantizer.calibration:
            reason = reason or "its neighbours are float"
        noise = _noise(quantizer, candidate, index)
        is_hybrid = precision != ALL_FLOAT and precision.activations == FLOAT
        has_weights = is_hybrid or kernels.rounds_weights(operator)
        yield LayerReport(
            quantizer.layer_numbers[index],
            operator.name,
            graph.tensors[operator.outputs[0]].name if operator.outputs else "",
            precision.weights if has_weights else None,
            precision.activations,
            decibels(sum(noise.values())) if noise else None,
            max(noise, key=noise.__getitem__) if noise else None,
            reason,
        )


def _noise(quantizer: Quantizer, candidate: Candidate, index: int) -> dict[str, float]:
    """By cause, as shares of the signal's power."""
    operator, noise = quantizer.graph.operators[index], {}
    if index in candidate.weights:
        noise["rounding its weights"] = candidate.weights[index].noise
    output = candidate.activations.get(operator.outputs[0]) if operator.outputs else None
    if output and output.quantization and quantizer.calibration and not follows_its_input(operator):
        histogram = quantizer.calibration.histogram(operator.outputs[0])
        signal, rounding, clipping = histogram.noise(output.quantization, output.type)
        if signal:
            noise["rounding its output"] = rounding / signal
            noise["clipping its output"] = clipping / signal
    return noise

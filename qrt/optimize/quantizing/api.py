"""qrt.quantize."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qrt.errors import InputError, UnsupportedError
from qrt.format.writer import save_model, write_model
from qrt.format.writer.metadata import described
from qrt.graph import Model, is_quantized
from qrt.io.files import check_destination
from qrt.optimize.quantizing import advice
from qrt.optimize.quantizing.kernels import ALL_FLOAT
from qrt.optimize.quantizing.mending import mend
from qrt.optimize.quantizing.quality import Judge, Quality
from qrt.optimize.quantizing.quantizer import Candidate, Quantizer
from qrt.optimize.quantizing.reading import Reading, gather
from qrt.optimize.quantizing.recipe import Recipe
from qrt.optimize.quantizing.report import Report, layer_reports
from qrt.optimize.quantizing.runtimes import runtime_for
from qrt.optimize.quantizing.samples import Progress, Samples, no_progress
from qrt.optimize.quantizing.store import Store
from qrt.predict.loaded import InputOptions, LoadedModel, ModelOptions
from qrt.runtime.executor import Executor
from qrt.runtime.values import as_input

_TIMED_ROUNDS = 7


def quantize(
    model: str | os.PathLike[str] | bytes,
    inputs: Any = None,
    output: str | os.PathLike[str] | None = None,
    *,
    weights: str | None = None,
    activations: str | None = None,
    io: str | None = None,
    block_size: int | None = None,
    per_tensor_dense: bool = False,
    equalize: bool = True,
    keep: Sequence[str | int] = (),
    min_snr: float | None = None,
    min_agreement: float | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    signature: str | None = None,
    threads: int | None = None,
    numerics: str = "tflite",
) -> Report:
    """Quantize a float model. The report's `content` is the new file, which `output` also gets.

    Args:
        inputs: files or folders as for `qrt run`, or an array or any other iterable of samples.
            For a model with several inputs, a sample is a tuple or a dict. A fifth is held out.
        weights: "int8", the default, or "int4".
        activations: "int8", the default, "int16", or "float" for dynamic range, without inputs.
        io: the type of the model's inputs and outputs: "int8", "uint8", "int16" or "float".
        block_size: int4 weights with a scale for each block of this many, and float activations.
        per_tensor_dense: one scale for the weights of a FULLY_CONNECTED, for older runtimes.
        equalize: give an activation's channels similar ranges, at some cost in time for a swish.
        keep: layers that stay float, by number, operator or name.
        min_snr, min_agreement: layers move to more bits until the held-out inputs reach these.
        mean, std: a picture file's pixels become (pixel - mean) / std.
        numerics: "micro" makes a file for TFLite Micro.
    """
    kept = [keep] if isinstance(keep, (str, int)) else keep
    recipe = Recipe(
        weights,
        activations,
        io,
        block_size,
        per_tensor_dense,
        equalize,
        kept,
        min_snr,
        min_agreement,
    )
    means, stds = (None if x is None else tuple(np.ravel(x).tolist()) for x in (mean, std))
    loaded = LoadedModel(
        model, ModelOptions(threads, numerics, signature=signature), InputOptions(means, stds)
    )
    if isinstance(inputs, (str, os.PathLike)):
        inputs = [inputs]
    return quantize_loaded(loaded, inputs, None if output is None else Path(output), recipe)


def quantize_loaded(
    model: LoadedModel,
    inputs: Any,
    output: Path | None,
    recipe: Recipe,
    progress: Progress = no_progress,
) -> Report:
    recipe = replace(recipe, runtime=runtime_for(model.options.numerics))
    _require_float(model.model)
    if output:
        check_destination(output, model.files)
    with closing(Store()) as store:
        reading = Reading()
        samples = gather(model, () if inputs is None else inputs, store, reading, progress)
        if output:
            check_destination(output, reading.files)
        if not len(samples) and not recipe.is_dynamic:
            raise InputError(
                "integer activations need sample inputs to calibrate on: give about 100, "
                "or quantize the weights alone with --activations float"
            )
        if not len(samples) and recipe.has_goal:
            raise InputError(
                "a least signal-to-noise ratio or agreement needs inputs to measure on"
            )
        report = _quantized(model, recipe, samples, reading)
    if output:
        save_model(output, report.content)
    return report


def _require_float(model: Model) -> None:
    for tensor in (tensor for graph in model.graphs for tensor in graph.tensors):
        if is_quantized(tensor):
            raise InputError(
                f"the model is already quantized: {tensor.name!r} is {tensor.type}. "
                "Start from the float model that it was made from"
            )


def _quantized(model: LoadedModel, recipe: Recipe, samples: Samples, reading: Reading) -> Report:
    calibrating, held_out = samples.split()
    quantizer = Quantizer(model.model, model.graph_index, recipe, calibrating, reading.pixel_ranges)
    candidate = quantizer.fitted({})
    _require_a_change(quantizer, candidate)
    quality, warnings = Quality(None, None), [*model.warnings, *reading.warnings]
    seconds: Sequence[float | None] = None, None
    if len(samples):
        judge = Judge(model.model, held_out)
        warnings += advice.about_inputs(model, quantizer, candidate, judge, len(samples))

        def judged(candidate: Candidate) -> Quality:
            return judge(held_out.executor(candidate.model))

        if recipe.has_goal and not recipe.is_met_by(judged(candidate)):
            candidate = mend(quantizer, calibrating, judged)
    content = _content(recipe.runtime.finished(candidate.model, model.model), model, reading)
    executor = held_out.executor(content)  # the figures are those of the file itself
    if len(samples):
        quality = judge(executor)
        seconds = _seconds([judge.executor, executor], next(iter(held_out)))
        warnings += advice.about_result(quantizer, quality, len(held_out))
    if len(content) > len(model.model.content):
        warnings.append("the file has grown: it had few weights to quantize, or sparse ones")
    return Report(
        content=content,
        bytes_before=len(model.model.content),
        bytes_after=len(content),
        seconds_before=seconds[0],
        seconds_after=seconds[1],
        snr=quality.snr,
        agreement=quality.agreement,
        calibrated_on=len(calibrating),
        checked_on=len(held_out),
        layers=list(layer_reports(quantizer, candidate)),
        skipped=reading.skipped,
        notes=[*reading.notes, *advice.notes(quantizer)],
        warnings=warnings,
    )


def _content(quantized: Model, source: LoadedModel, reading: Reading) -> bytes:
    """The ranges hold for pictures that are scaled as the samples were, so the file says how."""
    options, files = source.input_options, None
    if (options.mean or options.std) and reading.pictured and source.graph_index == 0:
        normalizations = {at: (own.mean, own.std) for at, own in reading.pictured.items()}
        quantized, files = described(quantized, normalizations)
    return write_model(quantized, files=files)


def _require_a_change(quantizer: Quantizer, candidate: Candidate) -> None:
    placement = candidate.placement
    if quantizer.other_graphs or any(one != ALL_FLOAT for one in placement.precisions):
        return
    operators = quantizer.graph.operators
    causes = {
        f"{operators[n].name} stays float, as {why}": None for n, why in placement.reasons.items()
    }
    if quantizer.kept:
        causes["the layers that could be are kept"] = None
    default = (
        "no layer has enough weights"
        if quantizer.recipe.is_dynamic
        else "no layer computes in float32"
    )
    raise UnsupportedError(f"nothing in the model can be quantized: {'; '.join(causes) or default}")


def _seconds(executors: Sequence[Executor], inputs: Sequence[np.ndarray]) -> list[float]:
    """The median time of a run. They take turns, so that a busy machine slows them alike."""
    stored = [list(map(as_input, inputs, executor.inputs)) for executor in executors]
    times: list[list[float]] = [[] for _ in executors]
    for _ in range(_TIMED_ROUNDS):
        for executor, arrays, own in zip(executors, stored, times):
            start = time.perf_counter()
            executor.run(*arrays)
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]

"""qrt.quantize."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qrt.diagnose.micro import graph_faults
from qrt.errors import Error, InputError
from qrt.format import c_array, load
from qrt.format.files import ModelFile, models_in
from qrt.format.metadata import Preprocessing
from qrt.format.writer.destination import Destination, Place, names_a_container
from qrt.format.writer.metadata import with_preprocessing
from qrt.graph import Model, is_quantized
from qrt.io.files import check_destination
from qrt.optimize.quantizing import advice
from qrt.optimize.quantizing.choosing import Choice, Chooser
from qrt.optimize.quantizing.judging import Judge
from qrt.optimize.quantizing.language import Corpus, spec_if_decoder
from qrt.optimize.quantizing.quantizer import Candidate
from qrt.optimize.quantizing.reading import Reading, gather, text_paths
from qrt.optimize.quantizing.recipe import Recipe
from qrt.optimize.quantizing.report import Report, layer_reports, with_figures
from qrt.optimize.quantizing.runtimes import LITERT_LM, MICRO
from qrt.optimize.quantizing.samples import Progress, Samples, no_progress
from qrt.predict.keywords import read_input_options
from qrt.predict.loaded import LoadedModel, ModelOptions
from qrt.runtime.executor import Executor
from qrt.runtime.values import as_input

_TIMED_ROUNDS = 7
_TRIAL_SAMPLES = 64  # on which a recipe is accepted or turned down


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
    resize: str | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    sample_rate: int | None = None,
    front_end: str | os.PathLike[str] | bytes | None = None,
    frame_hop: float | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    signature: str | None = None,
    threads: int | None = None,
    numerics: str = "default",
) -> Report:
    """Quantize a float model. The report's `content` is the new file, which `output` also gets.

    Of a container, that is the whole container, unless the name of `output` asks for the model.

    Args:
        inputs: files or folders as for `qrt run`, or an array or any other iterable of samples.
            For a model with several inputs, a sample is a tuple or a dict. A fifth is held out.
        weights: "int8", the default, or "int4".
        activations: "int8", "int16", or "float" for dynamic range, which needs no inputs. By
            default int8 wherever that keeps the model's answers: see the report's `reasons`.
        io: the type of the model's inputs and outputs: "int8", "uint8", "int16" or "float".
        block_size: int4 weights with a scale for each block of this many, and float activations.
        per_tensor_dense: one scale for the weights of a FULLY_CONNECTED, for older runtimes.
        equalize: give an activation's channels similar ranges, at some cost in time for a swish.
        keep: layers that stay float, by number, operator or name.
        min_snr, min_agreement: layers move to more bits until the held-out inputs reach these.
        resize: "stretch", "crop" or "letterbox", for picture files. The new file states it.
        mean, std: a picture file's pixels become (pixel - mean) / std.
        sample_rate, front_end, frame_hop: for sound files, as for the Predictor.
        tokenizer: for text files, with a sample on each line. By default, the model's own.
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
    if isinstance(inputs, (str, os.PathLike)):
        inputs = [inputs]
    path = None if output is None else Path(output)
    input_options = read_input_options(
        resize=resize,
        mean=mean,
        std=std,
        sample_rate=sample_rate,
        front_end=front_end,
        frame_hop=frame_hop,
        tokenizer=tokenizer,
    )
    loaded = LoadedModel(
        model,
        ModelOptions(threads, numerics, signature=signature),
        input_options,
        or_largest=inputs is None and names_a_container(path),
    )
    return quantize_loaded(loaded, inputs, path, recipe)


def quantize_loaded(
    model: LoadedModel,
    inputs: Any,
    output: Path | None,
    recipe: Recipe,
    progress: Progress = no_progress,
) -> Report:
    if model.options.numerics == "micro":
        recipe = replace(recipe, runtime=MICRO)
    _require_float(model.model)
    if output:
        check_destination(output, model.files)
    destination = Destination(output, model.model, model.file)
    if destination.is_container and recipe.io is None:  # Its runtime feeds the types that it had.
        recipe = replace(recipe, io="float")
    reading, spec = Reading(), spec_if_decoder(model.model)
    texts = text_paths(model, inputs, reading) if spec else []
    if spec and (texts or inputs is None):
        recipe = _for_decoder(recipe)
    samples = gather(model, () if inputs is None or texts else inputs, reading, progress)
    if output:
        check_destination(output, reading.files)
    if spec and texts:
        corpus = Corpus(model, spec, texts, progress)
        report = _quantized_decoder(model, recipe, corpus, reading, destination)
    else:
        report = _quantized_on_samples(model, recipe, samples, reading, destination)
    report.notes.extend(destination.notes)
    if output:
        destination.save(report.content)
    return report


def _for_decoder(recipe: Recipe) -> Recipe:
    if recipe.activations not in (None, "float") or recipe.has_goal:
        raise InputError(
            "a language model keeps float activations, and its layers are not mended: choose its "
            "weights with --weights or --block-size, without --activations or a --min- option"
        )
    runtime = LITERT_LM if recipe.runtime.has_dynamic_range else recipe.runtime
    return replace(recipe, activations="float", runtime=runtime)


def _quantized_decoder(
    model: LoadedModel, recipe: Recipe, corpus: Corpus, reading: Reading, destination: Destination
) -> Report:
    samples = corpus.prefills()
    prefill = LoadedModel(model.file, samples.options)
    choice = _choice(prefill, recipe, samples, None, reading, destination)
    report = _in_container(_report(model, choice, reading), model, recipe, destination)
    file = model.file._replace(content=memoryview(report.content))
    if destination.is_container:
        file = next(x for x in models_in(ModelFile(file.content)) if x.place == model.file.place)
    report = with_figures(
        report, *corpus.judged(file), len(corpus.calibrating), len(corpus.held_out)
    )
    return replace(report, answers="next token")


def _quantized_on_samples(
    model: LoadedModel, recipe: Recipe, samples: Samples, reading: Reading, destination: Destination
) -> Report:
    if not len(samples) and not recipe.is_dynamic:
        way_out = "give about 100"
        if recipe.runtime.has_dynamic_range:
            way_out += ", or quantize the weights alone with --activations float"
        raise InputError(f"integer activations need sample inputs to calibrate on: {way_out}")
    if not len(samples) and recipe.has_goal:
        raise InputError("a least signal-to-noise ratio or agreement needs inputs to measure on")
    report, output = _quantized(model, recipe, samples, reading, destination), destination.path
    if (
        output
        and _is_for_firmware(output, model, recipe)
        and _needs_remaking(report, model, samples)
    ):
        report = _quantized(model, replace(recipe, runtime=MICRO), samples, reading, destination)
        report.notes.append(f"{output.name} is C, so the model was made for TFLite Micro")
    return _in_container(report, model, recipe, destination)


def _in_container(
    report: Report, model: LoadedModel, recipe: Recipe, destination: Destination
) -> Report:
    """Unless one model was chosen, the others get dynamic range, which needs no samples."""
    if not destination.is_container:
        return report
    whole = model.file.outermost
    others: dict[Place, bytes] = {}
    weights_only = Recipe(activations="float", per_tensor_dense=recipe.per_tensor_dense)
    if recipe.is_dynamic:
        weights_only = replace(recipe, io=None, keep=(), min_snr=None, min_agreement=None)
    for file in () if whole.is_chosen else models_in(whole):
        if file.place == model.file.place:
            continue
        name = "/".join(file.place)
        try:
            other = LoadedModel(
                file._replace(is_chosen=True), replace(model.options, signature=None)
            )
            done = quantize_loaded(other, None, None, weights_only)
        except Error as error:
            report.notes.append(f"{name} is copied as it is: {error}")
            continue
        others[file.place] = done.content
        sizes = f"{done.bytes_after:,} bytes, from {done.bytes_before:,}"
        report.notes.append(f"{name} is quantized too: {sizes}")
    content = destination.content(report.content, others)
    return replace(
        report, content=content, bytes_before=len(whole.content), bytes_after=len(content)
    )


def _is_for_firmware(output: Path, model: LoadedModel, recipe: Recipe) -> bool:
    """A C array is, unless the options say otherwise."""
    is_left_open = model.options.numerics == ModelOptions.numerics and not recipe.is_dynamic
    return is_left_open and model.graph_index == 0 and c_array.names_c_source(output)


def _needs_remaking(report: Report, model: LoadedModel, samples: Samples) -> bool:
    """For TFLite Micro. Where that lacks an operator anyway, it says so on loading the file."""
    return bool(graph_faults(load(report.content))) and MICRO.has_kernels_for(model.model, samples)


def _require_float(model: Model) -> None:
    for tensor in (tensor for graph in model.graphs for tensor in graph.tensors):
        if is_quantized(tensor):
            raise InputError(
                f"the model is already quantized: {tensor.name!r} is {tensor.type}. "
                "Start from the float model that it was made from"
            )


def _quantized(
    model: LoadedModel, recipe: Recipe, samples: Samples, reading: Reading, destination: Destination
) -> Report:
    warnings = list(advice.about_scale(model, samples))
    calibrating, held_out = samples.split()
    judge = Judge(model, held_out) if len(samples) else None
    # A few held-out inputs cannot tell ruin from bad luck. But a goal is a promise about those.
    has_few = len(held_out) < min(_TRIAL_SAMPLES, len(samples))
    trial = judge
    if judge and has_few and not recipe.has_goal:
        trial = judge.on(samples.at_most(_TRIAL_SAMPLES))
    choice = _choice(model, recipe, calibrating, trial, reading, destination)
    if not judge:
        return _report(model, choice, reading)
    quality = choice.quality if choice.quality and trial is judge else judge(choice.executor)
    seconds = _seconds([judge.executor, choice.executor], next(iter(held_out)))
    warnings += advice.about_inputs(model, recipe, choice, judge, len(samples))
    warnings += advice.about_result(recipe, choice, len(held_out))
    report = _report(model, choice, reading, warnings)
    return with_figures(report, quality, seconds, len(calibrating), len(held_out))


def _choice(
    model: LoadedModel,
    recipe: Recipe,
    samples: Samples,
    judge: Judge | None,
    reading: Reading,
    destination: Destination,
) -> Choice:
    def to_file(candidate: Candidate) -> bytes:
        quantized, files = recipe.runtime.finished(candidate.model, model.model), None
        # The ranges hold for inputs that are made as the samples were, so the file says how.
        if (stated := _chosen_fits(model) | reading.learnt) and model.graph_index == 0:
            quantized, files = with_preprocessing(quantized, stated)
        return destination.model_bytes(quantized, files)

    return Chooser(model, recipe, samples, judge, to_file).choose()


def _chosen_fits(model: LoadedModel) -> dict[int, Preprocessing]:
    """They hold where the samples are arrays too, or where there are none."""
    if not (fit := model.input_options.fit):
        return {}
    return {at: Preprocessing(fit=fit) for at, port in enumerate(model.ports) if port.scales}


def _report(
    model: LoadedModel, choice: Choice, reading: Reading, findings: Sequence[str] = ()
) -> Report:
    """Without the figures that need inputs."""
    warnings = [*model.warnings, *reading.warnings, *findings]
    written = load(choice.content).signatures
    if dropped := [key for key in model.model.signatures if key not in written]:
        warnings.append(f"TFLite Micro runs only the first graph, so the file lacks {dropped}")
    if len(choice.content) > len(model.model.content):
        warnings.append("the file has grown: it had few weights to quantize, or sparse ones")
    precision = choice.quantizer.recipe.precision
    return Report(
        content=choice.content,
        weights=precision.weights,
        activations=precision.activations,
        reasons=choice.reasons,
        bytes_before=len(model.model.content),
        bytes_after=len(choice.content),
        seconds_before=None,
        seconds_after=None,
        snr=None,
        agreement=None,
        answers=None,
        outputs=[],
        calibrated_on=0,
        checked_on=0,
        layers=list(layer_reports(choice.quantizer, choice.candidate)),
        skipped=reading.skipped,
        notes=[*reading.notes, *advice.notes(choice.quantizer)],
        warnings=warnings,
    )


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

"""Run a model, and print its top classes, its boxes or a summary of its outputs.

With no arguments, a bundled model reads a handwritten digit. A folder, or several
files, are run on all cores and give one line of JSON each.
"""

from __future__ import annotations

import argparse
import contextlib
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from qrt.cli import options, terminal
from qrt.errors import InputError
from qrt.io.arrays import check_output_format, save_arrays
from qrt.io.files import check_destination
from qrt.io.sources import Source, find_sources
from qrt.predict.demo import demo_files
from qrt.predict.loaded import LoadedModel
from qrt.predict.predictions import Box, Class, Prediction, Summary
from qrt.predict.run import (
    ReportOptions,
    Result,
    named_outputs,
    read_labels,
    record_files,
    run_files,
)

EXAMPLES = """
qrt run
qrt run mobilenet.tflite parrot.jpg --labels birds.txt
qrt run detector.tflite street.jpg --draw boxes.png
qrt run encoder.tflite ids=ids.npy mask=mask.csv -o outputs.npz
qrt run mobilenet.tflite photos/ -o results.jsonl --resume
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", type=Path, metavar="MODEL", help=".tflite, .circle or an nnpackage")
    add(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="a picture, .wav, .npy, .npz, .csv, .json or .bin, NAME=FILE, or a folder",
    )
    add = parser.add_argument_group("results").add_argument
    add("--labels", type=Path, metavar="FILE", help="one a line (default: the model's own)")
    add(
        "--top",
        type=options.positive,
        default=ReportOptions.top,
        metavar="N",
        help="classes to show (default: %(default)s)",
    )
    add(
        "--threshold",
        type=options.number,
        default=ReportOptions.threshold,
        metavar="SCORE",
        help="the lowest score of a box (default: %(default)s)",
    )
    add("--values", action="store_true", help="put all of each output's values in the JSON")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="save the outputs as .npz, .npy, .json or .bin, or a line for each input as .jsonl",
    )
    add("--dequantize", action="store_true", help="save real values, not stored integers")
    add("--draw", type=Path, metavar="FILE", help="paint the result on the picture")
    add = parser.add_argument_group("many files").add_argument
    add("--resume", action="store_true", help="skip the inputs that -o already has results for")
    add("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    options.add_input_options(parser)
    options.add_model_options(parser)


def main(arguments: argparse.Namespace) -> int:
    if arguments.model is None:
        arguments.model, *arguments.inputs = demo_files()
        terminal.tell(f'the demo: qrt run "{arguments.model}" "{arguments.inputs[0]}"')
    model = LoadedModel(
        arguments.model, options.model_options(arguments), options.input_options(arguments)
    )
    warnings: list[str] = []
    labels = arguments.labels and read_labels(arguments.labels, warnings)
    report = ReportOptions(labels, arguments.top, arguments.threshold, arguments.values)
    sources = find_sources(arguments.inputs, model.inputs, warnings)
    terminal.tell_all([], warnings)
    read = [*model.files, *(path for source in sources for _, path in source.files)]
    for destination in filter(None, (arguments.output, arguments.draw)):
        check_destination(destination, [*read, *filter(None, [arguments.labels])])
    to_lines = arguments.output and arguments.output.suffix.lower() == ".jsonl"
    if arguments.resume and not to_lines:
        raise InputError("--resume needs the file of results: add -o FILE.jsonl")
    if arguments.dequantize and not arguments.output:
        raise InputError("--dequantize is for saved outputs: add -o FILE")
    is_folder = any(Path(name).is_dir() for name in arguments.inputs)
    if not (to_lines or is_folder or len(sources) > 1 or arguments.scheduler):
        return _run_one(arguments, model, sources[0], report)
    if arguments.draw or arguments.dequantize or (arguments.output and not to_lines):
        raise InputError(
            "--draw, --dequantize and -o for arrays take a single input: "
            "for many, use -o FILE.jsonl, with --values to keep every value"
        )
    return _run_many(arguments, model, sources, report)


def _run_one(
    arguments: argparse.Namespace, model: LoadedModel, source: Source, report: ReportOptions
) -> int:
    if arguments.values and not arguments.json:
        raise InputError("--values is for the JSON: add --json, or save the outputs with -o FILE")
    if arguments.output:
        check_output_format(arguments.output, len(model.outputs))
    result = run_files(model, source.read(), report)
    if arguments.draw:
        _draw(arguments.draw, result)
    if arguments.output:
        save_arrays(arguments.output, named_outputs(model, result, real=arguments.dequantize))
    if arguments.json:
        terminal.show_json({"input": source.name, **result.record()})
    else:
        for note in result.sample.notes:
            terminal.tell(note)
        _show(result, report.threshold)
    for warning in result.warnings:
        terminal.warn(warning)
    return 0


def _run_many(
    arguments: argparse.Namespace, model: LoadedModel, sources: list[Source], report: ReportOptions
) -> int:
    from qrt.cli.jobs import Monitor
    from qrt.predict.job import Job
    from qrt.predict.journal import Journal, fingerprint

    job, monitor = Job(model, partial(record_files, options=report)), Monitor()
    with contextlib.ExitStack() as stack:
        journal = None
        if arguments.output:
            settings = fingerprint(model, report)
            journal = Journal(arguments.output, settings, sources, resume=arguments.resume)
            stack.enter_context(journal)
        left = [source for source in sources if not (journal and journal.has(source))]
        for source, record in stack.enter_context(monitor.running(job, left, arguments.scheduler)):
            if journal:
                journal.append(source, [record])
            else:
                terminal.show_json(record)
    counts = {
        "failed": monitor.failed,
        "with warnings": monitor.warned,
        "done earlier": len(sources) - len(left),
    }
    others = "".join(f", {count} {what}" for what, count in counts.items() if count)
    terminal.tell(f"{monitor.done} done{others}")
    return 1 if monitor.failed else 0


def _draw(path: Path, result: Result) -> None:
    from qrt.predict.drawing import draw, save_picture

    if result.sample.picture is None:
        raise InputError("--draw needs a picture among the inputs")
    if not result.predictions:
        raise InputError("there is nothing to draw: the outputs are no classes, boxes or mask")
    save_picture(path, draw(result.sample.picture, result.predictions[0]))


def _show(result: Result, threshold: float) -> None:
    if not result.predictions:
        header = ("output", "type", "min", "max", "mean", "values")
        terminal.show_table(header, map(_summary_row, result.summaries), right=header[2:5])
    for number, prediction in enumerate(result.predictions):
        if len(result.predictions) > 1:
            terminal.show(f"sample {number}")
        _show_prediction(prediction, threshold)


def _show_prediction(prediction: Prediction, threshold: float) -> None:
    if prediction.boxes == []:
        terminal.show(f"no box has a score of {threshold:g} or more (see --threshold)")
        return
    found: Sequence[Class | Box] = (
        prediction.boxes or prediction.classes or prediction.segments or []
    )
    edges = ("left", "top", "right", "bottom") if prediction.boxes else ()
    header = ["area" if prediction.segments else "score", *edges, "class"]
    rows = [
        [*(f"{getattr(one, name):.3f}" for name in ("score", *edges)), one.index, one.label or ""]
        for one in found
    ]
    has_labels = any(one.label for one in found)
    terminal.show_table([*header, "label" if has_labels else ""], rows, right=header)


def _summary_row(summary: Summary) -> list[str]:
    first = summary.values.flat[:4].tolist()
    values = [f"{x:.4g}" if isinstance(x, (float, complex)) else f"{x!r:.40}" for x in first]
    more = ["..."] if math.prod(summary.shape) > len(first) else []
    statistics = (summary.min, summary.max, summary.mean)
    return [
        summary.name,
        f"{summary.type}{list(summary.shape)}",
        *("" if x is None else f"{x:.4g}" for x in statistics),
        " ".join(values + more),
    ]

"""Run a model, and print its top classes, its boxes or a summary of its outputs.

With no arguments, a bundled model reads a handwritten digit. A folder, or several
files, are run on all cores and give one line of JSON each. A video gives a line for
each frame, a long sound for each window, and a text file for each of its lines.
"""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from qrt.cli import options, results, terminal
from qrt.errors import InputError
from qrt.io.audio import is_sound
from qrt.io.files import check_destination
from qrt.io.samples import TextStep
from qrt.io.sources import Source
from qrt.io.video import is_video, needs_pyav
from qrt.predict.decoders import DECODERS
from qrt.predict.decoders.base import DEFAULT_THRESHOLD, DEFAULT_TOP
from qrt.predict.demo import demo_files
from qrt.predict.loaded import LoadedModel
from qrt.predict.predictor import Predictor, settings_of
from qrt.predict.run import ReportOptions, Result, record_files, run_files, run_steps

if TYPE_CHECKING:
    from qrt.io.outputs import OutputFile

EXAMPLES = """
qrt run
qrt run mobilenet.tflite parrot.jpg --labels birds.txt
qrt run yolo11n_int8.tflite street.jpg --draw boxes.png
qrt run yolo11n_int8.tflite street.mp4 --fps 5 --draw boxes.mp4
qrt run yamnet.tflite night.mp3 --hop 0.5 --top 2
qrt run encoder.tflite ids=ids.npy mask=mask.csv -o outputs.npz
qrt run minilm.tflite lines.txt --tokenizer tokenizer.json -o vectors.npy
qrt run mobilenet.tflite photos/ -o results.jsonl --resume
qrt run keywords.tflite yes.npy no.npy -o golden.h
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", type=Path, metavar="MODEL", help=".tflite, .task, .litertlm or C array")
    add(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="a picture, video, sound, text, .npy, .npz, .csv, .json, .bin, NAME=FILE or a folder",
    )
    add = parser.add_argument_group("results").add_argument
    add("--labels", type=Path, metavar="FILE", help="one a line (default: the model's own)")
    add(
        "--top",
        type=options.positive,
        metavar="N",
        help=f"classes to show (default: {DEFAULT_TOP})",
    )
    add(
        "--threshold",
        type=options.number,
        metavar="SCORE",
        help=f"the least for a box or keypoint (default: the model's own, or {DEFAULT_THRESHOLD})",
    )
    add("--decoder", choices=list(DECODERS), help="how to read the outputs (default: as they fit)")
    add("--values", action="store_true", help="put all of each output's values in the JSON")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="save the outputs as .npz, .npy, .json or .bin, a line for each input as .jsonl, "
        "or inputs and outputs as a C header, .h",
    )
    add("--dequantize", action="store_true", help="save real values, not stored integers")
    add("--draw", type=Path, metavar="FILE", help="paint the result on the picture or video")
    add = parser.add_argument_group("videos and long sounds").add_argument
    add("--fps", type=options.rate, metavar="N", help="the most frames a second (default: all)")
    add(
        "--hop", type=options.seconds, metavar="SECONDS", help="between windows (default: a window)"
    )
    add(
        "--window",
        type=options.seconds,
        metavar="SECONDS",
        help="for a model that takes any length",
    )
    add = parser.add_argument_group("many files").add_argument
    add("--resume", action="store_true", help="skip the inputs that -o already has results for")
    add("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    options.add_input_options(parser)
    options.add_model_options(parser)


def main(arguments: argparse.Namespace) -> int:
    if arguments.model is None:
        arguments.model, *arguments.inputs = demo_files()
        terminal.tell(f'the demo: qrt run "{arguments.model}" "{arguments.inputs[0]}"')
    suffix = arguments.output and arguments.output.suffix.lower()
    is_header = suffix == ".h"
    if is_header:  # which is for firmware
        arguments.numerics = arguments.numerics or "micro"
    model, report = settings_of(_predictor(arguments))
    if is_header:
        model = model.with_input_options(replace(model.input_options, any_rate=True))
    saves_values = suffix not in (None, ".jsonl")
    report = replace(report, all_values=arguments.values, saves_values=saves_values)
    warnings: list[str] = []
    sources = model.find_sources(arguments.inputs, warnings, with_videos=True)
    terminal.tell_all([], warnings)
    _check_arguments(arguments, model, sources, suffix)
    if is_header:
        return _save_golden(arguments, model, sources)
    is_folder = any(Path(name).is_dir() for name in arguments.inputs)
    if suffix == ".jsonl" or is_folder or len(sources) > 1 or arguments.scheduler:
        return _run_many(arguments, model, sources, report)
    if saves_values and model.text and model.text.is_among(sources[0].files):
        return _save_texts(arguments, model, sources[0])
    return _run_one(arguments, model, sources[0], report)


def _predictor(arguments: argparse.Namespace) -> Predictor:
    own = "labels", "top", "threshold", "decoder", "fps", "window", "hop"
    return Predictor(
        arguments.model,
        **{name: getattr(arguments, name) for name in own},
        **options.input_keywords(arguments),
        **asdict(options.model_options(arguments)),
    )


def _check_arguments(
    arguments: argparse.Namespace, model: LoadedModel, sources: list[Source], suffix: str | None
) -> None:
    files = [path for source in sources for _, path in source.files]
    for destination in filter(None, (arguments.output, arguments.draw)):
        check_destination(destination, [*model.files, *files, *filter(None, [arguments.labels])])
    if arguments.resume and suffix != ".jsonl":
        raise InputError("--resume needs the file of results: add -o FILE.jsonl")
    if arguments.dequantize and not arguments.output:
        raise InputError("--dequantize is for saved outputs: add -o FILE")
    if arguments.fps and not any(map(is_video, files)):
        raise InputError("--fps is for videos, and none of the inputs is one")
    has_sound = any(is_sound(path) or needs_pyav(path) for path in files)
    if (arguments.hop or arguments.window) and not has_sound:
        raise InputError("--hop and --window are for sounds, and none of the inputs is one")


def _run_one(
    arguments: argparse.Namespace, model: LoadedModel, source: Source, report: ReportOptions
) -> int:
    if arguments.values and not arguments.json:
        raise InputError("--values is for the JSON: add --json, or save the outputs with -o FILE")
    output_file = _output_file(arguments, model) if arguments.output else None
    told = set[str]()
    in_pixels = any(port.fit == "letterbox" for port in model.ports)
    computed = run_files(model, source.read(), report)
    if arguments.draw:
        has_video = any(is_video(path) for _, path in source.files)
        computed = (_drawn_as_video if has_video else _drawn)(computed, arguments.draw)
    for number, result in enumerate(computed):
        if output_file:
            output_file.add_step(result.outputs)
            if result.sample.step is None or result.sample.step.last:
                output_file.save()  # before printing, so that a closed pipe does not cost the file
        if arguments.json:
            terminal.show_json({"input": source.name, **result.record()})
        else:
            terminal.tell_all(result.sample.notes if number == 0 else [], [])
            results.show(result, in_pixels=in_pixels)
        terminal.tell_all([], [warning for warning in result.warnings if warning not in told])
        told.update(result.warnings)
    return 0


def _output_file(arguments: argparse.Namespace, model: LoadedModel) -> OutputFile:
    from qrt.io.outputs import OutputFile

    return OutputFile(arguments.output, model.outputs, real=arguments.dequantize)


def _save_texts(arguments: argparse.Namespace, model: LoadedModel, source: Source) -> int:
    """There may be millions, so only their number is printed."""
    if arguments.draw or arguments.values:
        raise InputError("text that is saved with -o goes without --draw and --values")
    output_file, count = _output_file(arguments, model), 0
    with terminal.progress(run_steps(model, source.read()), None, "running") as steps:
        for sample, outputs in steps:
            output_file.add_step(outputs)
            count, notes, warnings = count + 1, sample.notes, model.warnings + sample.warnings
    output_file.save()
    if arguments.json:
        saved = {"input": source.name, "output": arguments.output, "rows": count}
        terminal.show_json({**saved, "notes": notes, "warnings": warnings})
    else:
        terminal.show(f"{arguments.output} has {count} row{'s' * (count > 1)}")
    terminal.tell_all(() if arguments.json else notes, warnings)
    return 0


def _save_golden(arguments: argparse.Namespace, model: LoadedModel, sources: list[Source]) -> int:
    from qrt.io.golden import GoldenRun, save_golden

    if arguments.draw or arguments.dequantize or arguments.scheduler or arguments.values:
        raise InputError("a C header goes without --draw, --dequantize, --values and --scheduler")
    notes, warnings = dict[str, None](), dict[str, None]()  # each once, in order

    def runs() -> Iterator[GoldenRun]:
        for source in sources:
            for number, (sample, outputs) in enumerate(run_steps(model, source.read())):
                notes.update(dict.fromkeys(sample.assumptions))
                warnings.update(dict.fromkeys(f"{source.name}: {x}" for x in sample.warnings))
                resets = number == 0 or isinstance(sample.step, TextStep)
                yield GoldenRun(sample.arrays, outputs, resets)

    numerics = model.options.numerics
    count = save_golden(arguments.output, model.inputs, model.outputs, runs(), numerics)
    terminal.tell_all(notes, warnings)
    if arguments.json:
        terminal.show_json({"output": arguments.output, "runs": count, "numerics": numerics})
    else:
        terminal.show(
            f"{arguments.output} has {count} run{'s' * (count > 1)}, in {numerics} numerics"
        )
    return 0


def _run_many(
    arguments: argparse.Namespace, model: LoadedModel, sources: list[Source], report: ReportOptions
) -> int:
    from qrt.cli.jobs import Monitor
    from qrt.predict.job import Job
    from qrt.predict.journal import Journal, fingerprint, resized_as_in
    from qrt.predict.scaling import require_agreement

    is_for_arrays = arguments.output and arguments.output.suffix.lower() != ".jsonl"
    if arguments.draw or arguments.dequantize or is_for_arrays:
        raise InputError(
            "--draw, --dequantize and -o for arrays take a single input: "
            "for many, use -o FILE.jsonl, with --values to keep every value"
        )
    if arguments.resume:
        model = resized_as_in(arguments.output, model)
    require_agreement(model, sources, report)
    job, monitor = Job(model, partial(record_files, options=report)), Monitor()
    with contextlib.ExitStack() as stack:
        journal = None
        if arguments.output:
            settings = fingerprint(model, report)
            journal = Journal(
                arguments.output, settings, sources, model.ports, resume=arguments.resume
            )
            stack.enter_context(journal)
        left = [source for source in sources if not (journal and journal.has(source))]
        for source, record in stack.enter_context(monitor.running(job, left, arguments.scheduler)):
            lines = ({"input": source.name, **line} for line in record.get("lines", [record]))
            if journal:
                journal.append(source, lines)
            else:
                for line in lines:
                    terminal.show_json(line)
    counts = {
        "failed": monitor.failed,
        "with warnings": monitor.warned,
        "done earlier": len(sources) - len(left),
    }
    others = "".join(f", {count} {what}" for what, count in counts.items() if count)
    terminal.tell(f"{monitor.done} done{others}")
    return 1 if monitor.failed else 0


def _drawn(computed: Iterator[Result], path: Path) -> Iterator[Result]:
    from qrt.predict.drawing import save_picture

    for result in computed:
        if result.sample.picture and result.sample.step:
            raise InputError("--draw paints one result, and these inputs give one for each step")
        save_picture(path, result.answers()[0].draw())
        yield result


def _drawn_as_video(computed: Iterator[Result], path: Path) -> Iterator[Result]:
    from qrt.io.video_writer import writing_video

    with writing_video(path) as video:
        for result in computed:
            found = result.answers()[0]
            picture = found.draw()
            if found.start is None or found.end is None:
                raise InputError("--draw needs the video's times: give it as the first input")
            video.add(picture, found.start, found.end)
            yield result

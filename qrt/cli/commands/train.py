"""Fine-tune a model on labelled data.

DATA is a folder with a folder for each class, a CSV of files and labels, or an .npz
with the samples as x and the labels as y. Text may also have a file for each class,
or be a table of texts and labels. By default, a new head for its classes takes the
place of the model's own, and only that trains.
"""

from __future__ import annotations

import argparse
import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from qrt.cli import options, terminal
from qrt.cli.jobs import Monitor
from qrt.errors import InputError, naming
from qrt.format.writer.destination import Destination
from qrt.io.charts import check_chart
from qrt.io.datasets import Dataset, Example, read_dataset
from qrt.io.files import check_destination
from qrt.optimize.training.checkpoint import Checkpoint
from qrt.optimize.training.classes import Classes, new_classes, own_classes
from qrt.optimize.training.curves import save_curves
from qrt.optimize.training.examples import Examples, UnlikeShapes, read_example
from qrt.optimize.training.fitting import Epoch, Fitting, Schedule
from qrt.optimize.training.learner import BadSample, Diverged, Learner
from qrt.optimize.training.losses import LOSSES
from qrt.optimize.training.migration import migrated
from qrt.optimize.training.optimizers import OPTIMIZERS
from qrt.optimize.training.preprocessing import (
    known_preprocessing,
    with_common_length,
    with_common_window,
    with_pixel_scale,
)
from qrt.optimize.training.settings import Settings
from qrt.predict.job import Job, Record
from qrt.predict.loaded import LoadedModel

EXAMPLES = """
qrt train mobilenet.tflite photos/ -o flowers.tflite
qrt train mobilenet.tflite photos/ -o flowers.tflite --trainable all --plot curves.png
qrt train mobilenet.tflite photos/ -o flowers.tflite --trainable all --epochs 40 --resume
qrt train minilm.tflite tickets.csv --tokenizer tokenizer.json -o topics.tflite
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a classifier or an embedding model")
    add("data", type=Path, metavar="DATA", help="a folder, .csv or .npz")
    add("-o", "--output", type=Path, required=True, metavar="OUT", help="the trained model")
    summary = "head, all, or how many of the last layers (default: head)"
    add("--trainable", type=_layers, default="head", metavar="LAYERS", help=summary)
    add("--keep-head", action="store_true", help="train on the model's own classes")
    summary = "cut sounds into windows, for a model that takes any length"
    add("--window", type=options.seconds, metavar="SECONDS", help=summary)
    add("--plot", type=Path, metavar="FILE", help="draw the curves: .png, .svg or .pdf")
    add(
        "--checkpoint", type=Path, metavar="FILE", help="where it is kept (default: OUT.checkpoint)"
    )
    add("--resume", action="store_true", help="go on from the checkpoint")
    add("--threads", type=options.positive, metavar="N", help="cores (default: as many as pay)")

    add = parser.add_argument_group("training options").add_argument
    add("--epochs", type=options.positive, default=20, metavar="N", help="in all (default: 20)")
    add("--batch-size", type=options.positive, default=32, metavar="N", help="default: 32")
    summary = "the share of each class to hold out, unless DATA has such a split (default: 0.2)"
    add("--validation", type=_share, default=0.2, metavar="SHARE", help=summary)
    add("--seed", type=options.natural, default=0, metavar="N", help="of the split and the order")
    add("--loss", choices=list(LOSSES), default="categorical_crossentropy")
    add("--optimizer", choices=list(OPTIMIZERS), default="adam")
    summary = "default: 0.01 for a new head, 0.001 for a kept one, 0.0001 for more layers"
    add("--learning-rate", type=options.number, metavar="RATE", help=summary)
    summary = "SGD's (default: 0), or Adam's first beta (default: 0.9)"
    add("--momentum", type=options.number, metavar="M", help=summary)
    add("--weight-decay", type=options.number, default=0.0, metavar="D", help="default: 0")
    options.add_input_options(parser)


def main(arguments: argparse.Namespace) -> int:
    # A new head learns from sounds at whatever rate they have, and OUT states it.
    given = options.input_options(arguments, any_rate=not arguments.keep_head)
    model = LoadedModel(arguments.model, input_options=replace(given, window=arguments.window))
    dataset = read_dataset(arguments.data, "train", model.text.takes if model.text else None)
    output: Path = arguments.output
    checkpoint = arguments.checkpoint or output.with_name(f"{output.name}.checkpoint")
    _check_destinations([output, checkpoint, arguments.plot], [*model.files, *dataset.files])
    if arguments.plot:
        check_chart(arguments.plot)
    destination = Destination(output, model.model, model.file)
    notes = [*dataset.notes, *destination.notes]
    earlier = _earlier_run(checkpoint, arguments.resume, notes)
    earlier = earlier and migrated(earlier, model.model)
    if earlier and not earlier.header.get("has_validation_split"):  # It holds out what it did.
        dataset = replace(dataset, validation=(), unused=[*dataset.unused, *dataset.validation])
    with naming(arguments.model):
        if arguments.keep_head:
            classes = own_classes(model, dataset, notes)
        else:
            classes = new_classes(dataset, earlier)
        learner = _learner(arguments, model, classes)
    if earlier:
        with naming(checkpoint):
            learner = learner.matching(earlier)
    kept_numbers = classes.numbers if arguments.keep_head else None
    model = with_pixel_scale(model, dataset.examples, kept_numbers, earlier)
    warnings = [*dataset.warnings, *model.warnings]
    terminal.tell_all(notes, warnings)

    monitor = Monitor()
    schedule = Schedule(arguments.batch_size, arguments.validation, arguments.seed)
    examples = Examples(learner, dataset, classes.numbers, checkpoint.parent)
    failures = _read(examples, model, dataset, monitor)
    examples.split(schedule.validation, schedule.seed)
    fitting = Fitting(learner, examples, schedule, checkpoint)
    terminal.tell(
        f"training {learner.network.size:,} weights on {len(examples.training)} samples "
        f"of {len(classes.numbers)} classes, with {len(examples.validation)} held out"
    )
    preprocessing = known_preprocessing(model) | examples.preprocessing

    def save() -> list[str]:
        names, tokenizer = classes.missing_names, given.tokenizer
        return learner.save(destination, fitting.weights, preprocessing, names, tokenizer)

    is_comparable = arguments.keep_head and examples.validation
    accuracy_before = fitting.measure(examples.validation).accuracy if is_comparable else 0
    if earlier:
        about_data = fitting.resume(earlier, arguments.learning_rate)
        terminal.tell_all([], about_data)
        warnings += about_data
    with _resumable(checkpoint):
        best = _train(fitting, arguments, save)
        _require_no_harm(fitting, accuracy_before, output)
        lost = save()
    fitting.finish()

    about_lost = [f"signature {key!r} is left out, as it still had the old weights" for key in lost]
    terminal.tell_all(about_lost, [])
    if arguments.plot:
        save_curves(arguments.plot, fitting.epochs, best, str(output))
    if arguments.json:
        terminal.show_json(
            {
                "output": output,
                "checkpoint": checkpoint,
                "classes": {str(label): number for label, number in classes.numbers.items()},
                "training_samples": len(examples.training),
                "validation_samples": len(examples.validation),
                "best": best,
                "epochs": fitting.epochs,
                "failed": failures,
                "notes": notes + monitor.assumptions + about_lost,
                "warnings": warnings + monitor.warnings,
            }
        )
    else:
        terminal.show(f"wrote {output}, from {_summary(best)}")
    if failures:
        count = len(dataset.examples) + len(dataset.validation)
        terminal.tell(f"{count - len(failures)} read, {len(failures)} skipped")
    return 1 if failures else 0


def _learner(arguments: argparse.Namespace, model: LoadedModel, classes: Classes) -> Learner:
    chosen = arguments.loss, arguments.optimizer, arguments.momentum, arguments.weight_decay
    settings = Settings(*chosen, arguments.trainable, classes.new_names)
    rate, threads = arguments.learning_rate, arguments.threads
    learner = Learner(model.model, settings, rate, threads, classes.output)
    if arguments.keep_head and math.prod(learner.network.output_shape[:-1]) > 1:
        raise InputError(
            "it scores several places in a sample, which has one label: leave out --keep-head"
        )
    return learner


def _read(
    examples: Examples, model: LoadedModel, dataset: Dataset, monitor: Monitor
) -> list[Record]:
    """Returns the records of those that are skipped."""
    wanted = [*dataset.examples, *dataset.validation]
    try:
        return _add(examples, model, wanted, monitor)
    except UnlikeShapes:
        used = examples.preprocessing.get(0)
        if used and used.sample_rate and not used.window:
            model = with_common_window(model, wanted)
        elif model.text and model.text.can_pad:
            model = with_common_length(model, wanted)
        else:
            raise
    examples.clear()
    return _add(examples, model, wanted, monitor)


def _add(
    examples: Examples, model: LoadedModel, wanted: list[Example], monitor: Monitor
) -> list[Record]:
    failures = []
    with monitor.running(Job(model, read_example), wanted, None) as results:
        for example, record in results:
            if "error" in record:
                failures.append(record)
                continue
            try:
                examples.add(example, record)
            except BadSample as error:
                failures.append({"input": example.name, "error": str(error)})
                terminal.tell(f"skipped {example.name}: {error}")
    return failures


def _train(fitting: Fitting, arguments: argparse.Namespace, save: Callable[[], object]) -> Epoch:
    """Returns the best epoch."""
    try:
        for number in range(len(fitting.epochs) + 1, arguments.epochs + 1):
            batches, title = fitting.batches(), f"epoch {number} of {arguments.epochs}"
            with terminal.progress(batches, len(batches), title) as tracked:
                for batch in tracked:
                    fitting.learn(batch)
            terminal.tell(_summary(fitting.end_epoch()))
    except Diverged as error:
        save()
        kept = f"epoch {fitting.best.epoch}" if fitting.best else "the last good weights"
        raise Diverged(f"{error}. {arguments.output} has {kept}") from error
    assert fitting.best
    return fitting.best


@contextlib.contextmanager
def _resumable(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, OSError):
        if checkpoint.exists():
            terminal.tell(f"the same command with --resume goes on from {checkpoint}")
        raise


def _require_no_harm(fitting: Fitting, accuracy_before: float, output: Path) -> None:
    accuracy = fitting.best.validation_accuracy if fitting.best else None
    if accuracy is not None and accuracy < accuracy_before:
        fitting.finish()
        raise InputError(
            f"the model was right on {accuracy_before:.1%} of the held-out samples before, and on "
            f"{accuracy:.1%} after its best epoch, so {output} is not written: lower the "
            "--learning-rate, or keep the last epoch with --validation 0"
        )


def _earlier_run(path: Path, resume: bool, notes: list[str]) -> Checkpoint | None:
    if not path.exists():
        if resume:
            notes.append(f"there is no checkpoint {path}, so training starts from the beginning")
        return None
    checkpoint = Checkpoint.read(path)
    if resume:
        return checkpoint
    if not checkpoint.header.get("finished"):
        raise InputError(
            f"{path} is from a run that did not finish: add --resume, or delete it to start again"
        )
    return None


def _check_destinations(paths: list[Path | None], inputs: list[Path]) -> None:
    given = [path for path in paths if path]
    if len({path.resolve() for path in given}) < len(given):
        raise InputError("the model, the checkpoint and the plot each need a name of their own")
    for path in given:
        check_destination(path, inputs)


def _summary(epoch: Epoch) -> str:
    text = f"epoch {epoch.epoch}: loss {epoch.loss:.4f}, accuracy {epoch.accuracy:.1%}"
    if epoch.validation_loss is None:
        return text
    held_out = f"loss {epoch.validation_loss:.4f}, accuracy {epoch.validation_accuracy:.1%}"
    return f"{text}; validation {held_out}"


def _layers(text: str) -> str | int:
    if text in ("head", "all"):
        return text
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not head, all or a number of layers")
    return int(text)


def _share(text: str) -> float:
    if not 0 <= (share := options.number(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not from 0 to below 1")
    return share

"""Fine-tune a model on labelled data.

DATA is a folder with a folder for each class, a CSV with a label beside each file or
each row of features, or an .npz with the samples as x and the labels as y. Text may
also have a file for each class, or be a table of texts and labels. A label is a class,
several classes, or quantities. By default, a new head for them takes the place of the
model's own, and only that trains.
"""

from __future__ import annotations

import argparse
import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from qrt.cli import options, terminal
from qrt.cli.jobs import Monitor
from qrt.errors import InputError, UnsupportedError, naming
from qrt.format.metadata import Preprocessing
from qrt.format.writer.destination import Destination
from qrt.io.charts import check_chart
from qrt.io.datasets import read_dataset
from qrt.io.examples import Dataset, Example
from qrt.io.files import check_destination
from qrt.io.sources import some_of
from qrt.optimize.training.augmenting import Augmentation
from qrt.optimize.training.checkpoint import Checkpoint
from qrt.optimize.training.classes import Classes, new_classes, own_classes
from qrt.optimize.training.curves import save_curves
from qrt.optimize.training.examples import Examples, UnlikeShapes, read_example
from qrt.optimize.training.fitting import Epoch, Fitting, Schedule
from qrt.optimize.training.learner import BadSample, Diverged, Learner
from qrt.optimize.training.losses import LOSSES, TASK_LOSSES
from qrt.optimize.training.migration import migrated
from qrt.optimize.training.optimizers import OPTIMIZERS
from qrt.optimize.training.preprocessing import (
    known_preprocessing,
    with_common_length,
    with_common_window,
    with_pixel_scale,
)
from qrt.optimize.training.settings import Settings
from qrt.optimize.training.standardizing import is_perceptron, with_standard_features
from qrt.predict.estimating import wanted_by
from qrt.predict.job import Job, Record
from qrt.predict.loaded import LoadedModel

EXAMPLES = """
qrt train mobilenet.tflite photos/ -o flowers.tflite
qrt train mobilenet.tflite photos/ -o flowers.tflite --trainable all --plot curves.png
qrt train mobilenet.tflite photos/ -o flowers.tflite --trainable all --epochs 40 --resume
qrt train minilm.tflite tickets.csv --tokenizer tokenizer.json -o topics.tflite
qrt train sensors.tflite weather.csv --target Rainfall -o rain.tflite
"""


_TABLE_RATE = 0.003


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a classifier or an embedding model")
    add("data", type=Path, metavar="DATA", help="a folder, .csv or .npz")
    add("-o", "--output", type=Path, required=True, metavar="OUT", help="the trained model")
    summary = "head, all, or how many of the last layers (default: head, or all for a table)"
    add("--trainable", type=_layers, metavar="LAYERS", help=summary)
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
    summary = "let each sample count alike, and not each class"
    add("--no-balance", dest="balance", action="store_false", help=summary)
    add("--flip", action="store_true", help="also learn from the pictures' mirror images")
    add("--crop", action="store_true", help="also learn from random crops of the pictures")
    add("--loss", choices=list(LOSSES), help="default: the usual one for the task")
    add("--optimizer", choices=list(OPTIMIZERS), default="adam")
    summary = "default: 0.01 for a new head, 0.001 for a kept one, 0.0001 for more layers; "
    summary += f"{_TABLE_RATE} for a table"
    add("--learning-rate", type=options.number, metavar="RATE", help=summary)
    summary = "SGD's (default: 0), or Adam's first beta (default: 0.9)"
    add("--momentum", type=options.number, metavar="M", help=summary)
    add("--weight-decay", type=options.number, default=0.0, metavar="D", help="default: 0")
    options.add_label_options(parser)
    options.add_input_options(parser)


def main(arguments: argparse.Namespace) -> int:
    # A new head learns from sounds at whatever rate they have, and OUT states it.
    given = options.input_options(arguments, any_rate=not arguments.keep_head)
    model = LoadedModel(arguments.model, input_options=replace(given, window=arguments.window))
    output: Path = arguments.output
    checkpoint = arguments.checkpoint or output.with_name(f"{output.name}.checkpoint")
    notes: list[str] = []
    earlier = _earlier_run(checkpoint, arguments.resume, notes)
    earlier = earlier and migrated(earlier, model.model)
    dataset = _dataset(arguments, model, earlier)
    _check_destinations([output, checkpoint, arguments.plot], [*model.files, *dataset.files])
    if arguments.plot:
        check_chart(arguments.plot)
    destination = Destination(output, model.model, model.file)
    notes += [*dataset.notes, *destination.notes]
    with naming(arguments.model):
        if arguments.keep_head:
            classes = own_classes(model, dataset, notes)
        else:
            classes = new_classes(dataset, earlier)
        learner = _learner(arguments, model, dataset, classes, notes)
    if earlier:
        with naming(checkpoint):
            learner = learner.matching(earlier)
    model = with_pixel_scale(model, dataset, classes, earlier)
    warnings = [*dataset.warnings, *model.warnings]
    terminal.tell_all(notes, warnings)

    monitor = Monitor()
    schedule = _schedule(arguments, earlier)
    examples = Examples(learner, dataset, classes, checkpoint.parent)
    failures = _read(examples, model, dataset, Augmentation(schedule.flip, schedule.crop), monitor)
    examples.split(schedule.validation, schedule.seed)
    if (schedule.flip or schedule.crop) and not any(one.views for one in examples.training):
        raise InputError("--flip and --crop are for pictures, and the data has none")
    fitting = Fitting(learner, examples, schedule, checkpoint)
    if not arguments.keep_head:
        fitting.start_new_head()
    terminal.tell(
        f"training {learner.network.size:,} weights on {len(examples.training)} samples "
        f"{_about(classes)}, with {len(examples.validation)} held out"
    )
    preprocessing = known_preprocessing(model) | examples.preprocessing
    if dataset.columns:
        preprocessing[0] = Preprocessing(columns=dataset.columns)

    def save() -> list[str]:
        names, tokenizer = classes.missing_names, given.tokenizer
        return learner.save(
            destination, fitting.weights, preprocessing, names, tokenizer, classes.scale
        )

    is_comparable = arguments.keep_head and examples.validation
    score_before = fitting.measure(examples.validation).score if is_comparable else -math.inf
    if earlier:
        about_data = fitting.resume(earlier, arguments.learning_rate)
        terminal.tell_all([], about_data)
        warnings += about_data
    with _resumable(checkpoint):
        best = _train(fitting, arguments, save)
        _require_no_harm(fitting, score_before, output)
        lost = save()
    fitting.finish()

    about_lost = [f"signature {key!r} is left out, as it still had the old weights" for key in lost]
    terminal.tell_all(about_lost, [])
    if arguments.plot:
        save_curves(arguments.plot, fitting.epochs, best, str(output), fitting.score_name)
    if arguments.json:
        terminal.show_json(
            {
                "output": output,
                "checkpoint": checkpoint,
                "task": classes.task,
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
        terminal.show(f"wrote {output}, from {_summary(best, fitting.score_name)}")
    if failures:
        count = len(dataset.examples) + len(dataset.validation)
        terminal.tell(f"{count - len(failures)} read, {len(failures)} skipped")
    return 1 if failures else 0


def _dataset(
    arguments: argparse.Namespace, model: LoadedModel, earlier: Checkpoint | None
) -> Dataset:
    """A run keeps its task, and holds out what it did."""
    wanted = options.wanted(arguments)
    if earlier and not wanted.task and (task := earlier.setting("trainer", "task")) in TASK_LOSSES:
        wanted = replace(wanted, task=task)
    if arguments.keep_head:
        wanted = wanted_by(model, None, wanted)
    is_text = model.text.takes if model.text else None
    dataset = read_dataset(arguments.data, "train", is_text, wanted, model.ports)
    if earlier and not earlier.header.get("has_validation_split"):
        return replace(dataset, validation=(), unused=[*dataset.unused, *dataset.validation])
    return dataset


def _schedule(arguments: argparse.Namespace, earlier: Checkpoint | None) -> Schedule:
    """A run that began without balance goes on so."""
    balance = arguments.balance and (not earlier or bool(earlier.setting("run", "balance")))
    order = arguments.batch_size, arguments.validation, arguments.seed
    return Schedule(*order, balance, arguments.flip, arguments.crop)


def _learner(
    arguments: argparse.Namespace,
    model: LoadedModel,
    dataset: Dataset,
    classes: Classes,
    notes: list[str],
) -> Learner:
    chosen = (
        arguments.loss or TASK_LOSSES[classes.task][0],
        arguments.optimizer,
        arguments.momentum,
        arguments.weight_decay,
    )
    source, is_table = model.model, dataset.columns is not None
    if is_table:
        source = with_standard_features(model, dataset.examples, classes, notes)

    def make(trainable: str | int, rate: float | None) -> Learner:
        settings = Settings(*chosen, trainable, classes.new_names, classes.task)
        rate = rate if arguments.learning_rate is None else arguments.learning_rate
        return Learner(
            source, settings, rate, arguments.threads, classes.output, trains_scaling=not is_table
        )

    # What a few dense layers learned from one table seldom serves another, and they train quickly.
    starts_afresh = is_table and classes.new_names and is_perceptron(model.graph)
    if starts_afresh and arguments.trainable != "head":
        with contextlib.suppress(UnsupportedError):  # as for a quantized model
            return make(arguments.trainable or "all", _TABLE_RATE)
    learner = make(arguments.trainable or "head", None)
    if arguments.keep_head and math.prod(learner.network.output_shape[:-1]) > 1:
        raise InputError(
            "it scores several places in a sample, which has one label: leave out --keep-head"
        )
    return learner


def _read(
    examples: Examples,
    model: LoadedModel,
    dataset: Dataset,
    augmentation: Augmentation,
    monitor: Monitor,
) -> list[Record]:
    """Returns the records of those that are skipped."""
    wanted = [*dataset.examples, *dataset.validation]
    task = partial(read_example, augmentation=augmentation)
    try:
        return _add(examples, Job(model, task), wanted, monitor)
    except UnlikeShapes:
        used = examples.preprocessing.get(0)
        if used and used.sample_rate and not used.window:
            model = with_common_window(model, wanted)
        elif model.text and model.text.can_pad:
            model = with_common_length(model, wanted)
        else:
            raise
    examples.clear()
    return _add(examples, Job(model, task), wanted, monitor)


def _add(examples: Examples, job: Job, wanted: list[Example], monitor: Monitor) -> list[Record]:
    failures = []
    with monitor.running(job, wanted, None) as results:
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
            terminal.tell(_summary(fitting.end_epoch(), fitting.score_name))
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


def _require_no_harm(fitting: Fitting, score_before: float, output: Path) -> None:
    score = fitting.best.validation_score if fitting.best else None
    if score is not None and score < score_before:
        fitting.finish()
        before, after = (_score(x, fitting.score_name) for x in (score_before, score))
        raise InputError(
            f"the model's {fitting.score_name} on the held-out samples was {before} "
            f"before, and {after} after its best epoch, so {output} is not written: lower the "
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


def _about(classes: Classes) -> str:
    if classes.task == "regression":
        return f"to predict {some_of(list(map(str, classes.numbers)))}"
    return f"of {len(classes.numbers)} {'labels' if classes.task == 'multilabel' else 'classes'}"


def _summary(epoch: Epoch, score_name: str) -> str:
    text = f"epoch {epoch.epoch}: {_figures(epoch.loss, epoch.accuracy)}"
    if epoch.validation_loss is None:
        return text
    text += f"; validation {_figures(epoch.validation_loss, epoch.validation_accuracy)}"
    if epoch.validation_score is None or score_name == "accuracy":
        return text
    return f"{text}, {score_name} {_score(epoch.validation_score, score_name)}"


def _score(value: float, name: str) -> str:
    return f"{value:.4f}" if name == "R2" else f"{value:.1%}"


def _figures(loss: float, accuracy: float | None) -> str:
    return f"loss {loss:.4f}" + ("" if accuracy is None else f", accuracy {accuracy:.1%}")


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

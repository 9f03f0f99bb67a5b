"""Fine-tune a model on labelled data.

DATA is a folder with a folder for each class, a CSV of files and labels, or an .npz
with the samples as x and the labels as y. By default, a new head for its classes
takes the place of the model's own, and only that trains.
"""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path

from qrt.cli import options, terminal
from qrt.cli.jobs import Monitor
from qrt.diagnose.plot import check_plot
from qrt.errors import InputError, naming
from qrt.io.classes import class_numbers
from qrt.io.datasets import Dataset, Label, read_dataset
from qrt.io.files import check_destination
from qrt.optimize.training.checkpoint import Checkpoint
from qrt.optimize.training.curves import save_curves
from qrt.optimize.training.examples import read_example
from qrt.optimize.training.fitting import Epoch, Fitting, Schedule
from qrt.optimize.training.learner import BadSample, Diverged, Learner
from qrt.optimize.training.losses import LOSSES
from qrt.optimize.training.optimizers import OPTIMIZERS
from qrt.optimize.training.settings import Settings
from qrt.predict.job import Job, Record
from qrt.predict.loaded import LoadedModel

EXAMPLES = """
qrt train mobilenet.tflite photos/ -o flowers.tflite
qrt train mobilenet.tflite photos/ -o flowers.tflite --trainable all --plot curves.png
qrt train mobilenet.tflite photos/ -o flowers.tflite --trainable all --epochs 40 --resume
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a classifier or an embedding model")
    add("data", type=Path, metavar="DATA", help="a folder, .csv or .npz")
    add("-o", "--output", type=Path, required=True, metavar="OUT", help="the .tflite to write")
    summary = "head, all, or how many of the last layers (default: head)"
    add("--trainable", type=_layers, default="head", metavar="LAYERS", help=summary)
    add("--keep-head", action="store_true", help="train on the model's own classes")
    add("--plot", type=Path, metavar="FILE", help="draw the curves: .png, .svg or .pdf")
    add(
        "--checkpoint", type=Path, metavar="FILE", help="where it is kept (default: OUT.checkpoint)"
    )
    add("--resume", action="store_true", help="go on from the checkpoint")
    add("--threads", type=options.positive, metavar="N", help="cores (default: as many as pay)")

    add = parser.add_argument_group("training options").add_argument
    add("--epochs", type=options.positive, default=20, metavar="N", help="in all (default: 20)")
    add("--batch-size", type=options.positive, default=32, metavar="N", help="default: 32")
    summary = "the share of each class to hold out (default: 0.2)"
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
    dataset = read_dataset(arguments.data, split="train")
    model = LoadedModel(arguments.model, input_options=options.input_options(arguments))
    output: Path = arguments.output
    checkpoint = arguments.checkpoint or output.with_name(f"{output.name}.checkpoint")
    _check_destinations([output, checkpoint, arguments.plot], [*model.files, *dataset.files])
    if arguments.plot:
        check_plot(arguments.plot)
    notes = [*dataset.notes]
    earlier = _earlier_run(checkpoint, arguments.resume, notes)
    learner, classes = _learner(arguments, model, dataset, notes)
    warnings = [*dataset.warnings, *model.warnings]
    terminal.tell_all(notes, warnings)

    schedule = Schedule(arguments.batch_size, arguments.validation, arguments.seed)
    with contextlib.closing(Fitting(learner, dataset, classes, schedule, checkpoint)) as fitting:
        monitor = Monitor()
        failures = _add_examples(fitting, model, dataset, monitor)
        fitting.split()
        if earlier:
            fitting.resume(earlier)
            if arguments.learning_rate is not None:
                learner.learning_rate = arguments.learning_rate
        terminal.tell(
            f"training {learner.network.size:,} weights on {len(fitting.training)} samples "
            f"of {len(classes)} classes, with {len(fitting.validation)} held out"
        )
        _train(fitting, arguments, checkpoint)

    best = fitting.best
    assert best
    if arguments.plot:
        save_curves(arguments.plot, fitting.epochs, best, str(output))
    if arguments.json:
        terminal.show_json(
            {
                "output": output,
                "checkpoint": checkpoint,
                "classes": {str(label): number for label, number in classes.items()},
                "training_samples": len(fitting.training),
                "validation_samples": len(fitting.validation),
                "best": best,
                "epochs": fitting.epochs,
                "failed": failures,
                "notes": notes + monitor.assumptions,
                "warnings": warnings + monitor.warnings,
            }
        )
    else:
        terminal.show(f"wrote {output}, from {_summary(best)}")
    if failures:
        terminal.tell(f"{len(dataset.examples) - len(failures)} read, {len(failures)} skipped")
    return 1 if failures else 0


def _learner(
    arguments: argparse.Namespace, model: LoadedModel, dataset: Dataset, notes: list[str]
) -> tuple[Learner, dict[Label, int]]:
    """With the number of each of the data's classes."""
    if arguments.keep_head:
        count = (model.outputs[0].shape or (1,))[-1]
        labels, classes = None, class_numbers(dataset, model.labels, count, notes)
    else:
        labels = dataset.classes
        classes = {label: number for number, label in enumerate(labels)}
    chosen = arguments.loss, arguments.optimizer, arguments.momentum, arguments.weight_decay
    settings = Settings.of(*chosen, arguments.trainable, labels)
    with naming(arguments.model):
        return Learner(model.model, settings, arguments.learning_rate, arguments.threads), classes


def _add_examples(
    fitting: Fitting, model: LoadedModel, dataset: Dataset, monitor: Monitor
) -> list[Record]:
    """Returns the records of those that are skipped."""
    failures = []
    with monitor.running(Job(model, read_example), dataset.examples, None) as results:
        for example, record in results:
            if "error" in record:
                failures.append(record)
                continue
            try:
                fitting.add(example, record)
            except BadSample as error:
                failures.append({"input": example.name, "error": str(error)})
                terminal.tell(f"skipped {example.name}: {error}")
    return failures


def _train(fitting: Fitting, arguments: argparse.Namespace, checkpoint: Path) -> None:
    try:
        for number in range(len(fitting.epochs) + 1, arguments.epochs + 1):
            batches, title = fitting.batches(), f"epoch {number} of {arguments.epochs}"
            with terminal.progress(batches, len(batches), title) as tracked:
                for slots in tracked:
                    fitting.learn(slots)
            terminal.tell(_summary(fitting.end_epoch(is_last=number == arguments.epochs)))
    except Diverged as error:
        fitting.save(arguments.output)
        kept = f"epoch {fitting.best.epoch}" if fitting.best else "the last good weights"
        raise Diverged(f"{error}. {arguments.output} has {kept}") from error
    except KeyboardInterrupt:
        if checkpoint.exists():
            terminal.tell(f"the same command with --resume goes on from {checkpoint}")
        raise
    fitting.save(arguments.output)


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

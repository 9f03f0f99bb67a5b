"""Score classifiers or detectors on labelled data, side by side.

DATA is a folder with a folder for each class, a CSV of files or features with labels, or an .npz
with the samples as x and the labels as y. Text may also have a file for each class,
or be a table of texts and labels. For detectors, it is a COCO JSON or a YOLO folder.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qrt.cli import options, terminal
from qrt.cli.eval_detectors import score_detectors
from qrt.cli.eval_targets import score_estimators
from qrt.cli.jobs import Remarks
from qrt.errors import InputError, naming
from qrt.io import detection
from qrt.io.charts import check_chart
from qrt.io.datasets import read_dataset
from qrt.io.examples import Dataset
from qrt.io.files import check_destination
from qrt.io.labels import read_labels
from qrt.io.samples import Port
from qrt.predict.detector_scoring import THRESHOLD
from qrt.predict.estimating import wanted_by
from qrt.predict.loaded import LoadedModel
from qrt.predict.predictions import Labels
from qrt.predict.scaling import scaled_alike
from qrt.predict.scoring import Accuracy, Classifier, Disagreement, Score, evaluate

EXAMPLES = """
qrt eval mobilenet.tflite photos/
qrt eval float.tflite int8.tflite test.npz --plot confusion.png
qrt eval keywords.tflite clips/labels.csv --labels words.txt
qrt eval sentiment.tflite reviews.csv --tokenizer tokenizer.json
qrt eval yolo_float.tflite yolo_int8.tflite annotations/instances_val.json
"""

_MOST_CLASSES, _MOST_CONFUSIONS, _MOST_EXAMPLES = 20, 5, 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", type=Path, metavar="MODEL", help="a classifier or a detector")
    add("data", type=Path, metavar="DATA", help="a folder, .csv, .npz, COCO .json or data.yaml")
    add("--labels", type=Path, metavar="FILE", help="one a line (default: each model's own)")
    add("--plot", type=Path, metavar="FILE", help="draw the confusion matrix: .png, .svg or .pdf")
    add("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    options.add_label_options(parser)
    add = parser.add_argument_group("detectors").add_argument
    summary = f"the least for a box (default: {THRESHOLD})"
    add("--threshold", type=options.number, metavar="SCORE", help=summary)
    add("--decoder", choices=["yolo", "fomo"], help="for outputs that do not show their kind")
    options.add_input_options(parser)
    options.add_model_options(parser)


def main(arguments: argparse.Namespace) -> int:
    reading = replace(options.input_options(arguments), decoder=arguments.decoder)
    chosen = options.model_options(arguments), reading
    models = scaled_alike([LoadedModel(path, *chosen) for path in arguments.models])
    labels = arguments.labels and read_labels(arguments.labels)
    remarks = Remarks()
    are_detectors = any(model.is_detector for model in models)
    if are_detectors or arguments.data.suffix.lower() in detection.SUFFIXES:
        scored, count = score_detectors(arguments, models, labels, remarks)
    elif arguments.threshold is not None:
        raise InputError("--threshold is for detectors, and these models are none")
    else:
        scored, count = _score_labelled(arguments, models, labels, remarks)
    if remarks.failed:
        terminal.tell(f"{scored} scored, {count - scored} failed")
    return 1 if remarks.failed else 0


def _score_labelled(
    arguments: argparse.Namespace,
    models: Sequence[LoadedModel],
    labels: Labels | None,
    remarks: Remarks,
) -> tuple[int, int]:
    """Returns how many samples were scored, and of how many."""
    text = next((model.text for model in models if model.text), None)
    wanted = wanted_by(models[0], labels, options.wanted(arguments))
    is_text = text.takes if text else None
    dataset = read_dataset(arguments.data, "test", is_text, wanted, _table_ports(models))
    orders = {port.columns for model in models for port in model.ports if any(port.columns)}
    if dataset.columns and len(orders) > 1:
        raise InputError("the models take different columns, or in another order: score each alone")
    score = score_estimators if dataset.targets else _score_classifiers
    return score(arguments, models, dataset, labels, remarks)


def _table_ports(models: Sequence[LoadedModel]) -> Sequence[Port]:
    """All models get the same row of a table, in the order of those that know their columns."""
    knowing = [model.ports for model in models if model.ports and any(model.ports[0].columns)]
    return knowing[0] if knowing else models[0].ports


def _score_classifiers(
    arguments: argparse.Namespace,
    models: Sequence[LoadedModel],
    dataset: Dataset,
    labels: Labels | None,
    remarks: Remarks,
) -> tuple[int, int]:
    read = [*dataset.files, *filter(None, [arguments.labels])]
    classifiers = []
    for path, model in zip(arguments.models, models):
        read += model.files
        with naming(path):
            classifiers.append(Classifier(str(path), model, dataset, labels))
    if arguments.plot:
        check_chart(arguments.plot)
        check_destination(arguments.plot, read)
    remarks.add(dataset.notes, dataset.warnings)
    for one, model in zip(classifiers, models):
        remarks.add(one.notes, model.warnings, one.name)

    for one in classifiers:
        records = remarks.run(
            one.name, one.job, dataset.examples, arguments.scheduler, alone=len(models) == 1
        )
        one.best = {example: record["best"] for example, record in records.items()}
    evaluation = evaluate(classifiers, dataset)

    if arguments.json:
        terminal.show_json({"data": dataset.path, **vars(evaluation), **vars(remarks)})
    else:
        _show(evaluation.models, evaluation.disagreements)
    if arguments.plot:
        from qrt.predict.confusion_plot import save_confusion_plot

        save_confusion_plot(arguments.plot, evaluation.models)
    return evaluation.samples, len(dataset.examples)


def _show(scores: Sequence[Score], disagreements: Sequence[Disagreement]) -> None:
    header = ("model", "samples", "top-1", "95% interval", "top-5", "95% interval")
    rows = [(x.model, x.top1.count, *_cells(x.top1), *_cells(x.top5)) for x in scores]
    terminal.show_table(header, rows, right=header[1:])
    _show_classes(scores)
    if len({found.count for found in scores[0].classes.values()}) > 1:
        means = ", ".join(f"{score.balanced_accuracy:.1%}" for score in scores)
        terminal.show(f"balanced accuracy, the mean over the classes: {means}")
    for score in scores:
        if score.confusions:
            terminal.show(f"\ncommonest confusions of {score.model}")
            commonest = score.confusions[:_MOST_CONFUSIONS]
            confused = [(x.count, x.actual, x.predicted) for x in commonest]
            terminal.show_table(("count", "actual", "predicted"), confused, right=["count"])
    for disagreement in disagreements:
        _show_disagreement(disagreement)


def _cells(found: Accuracy) -> tuple[str, str]:
    return f"{found.accuracy:.1%}", f"{100 * found.low:.1f} to {found.high:.1%}"


def _show_classes(scores: Sequence[Score]) -> None:
    first = scores[0].classes
    names = list(first)
    terminal.show()
    if len(names) > _MOST_CLASSES:
        terminal.show(f"the {_MOST_CLASSES} hardest of {len(names)} classes (--json has all)")
        names = sorted(names, key=lambda name: first[name].accuracy)[:_MOST_CLASSES]
    header = ["class", "samples", *(score.model for score in scores)]
    rows = [
        [name, first[name].count, *(f"{score.classes[name].accuracy:.1%}" for score in scores)]
        for name in names
    ]
    terminal.show_table(header, rows, right=header[1:])


def _show_disagreement(found: Disagreement) -> None:
    pair = " and ".join(found.models)
    if not found.count:
        terminal.show(f"\n{pair} agree on every sample")
        return
    verdict = "more than chance explains" if found.p_value < 0.05 else "which may be chance"
    terminal.show(
        f"\n{pair} disagree on {found.count}: the first is right on {found.only_right[0]} "
        f"and the second on {found.only_right[1]}, {verdict} (p = {found.p_value:.2g})"
    )
    rows = [(x.input, x.actual, *x.predicted) for x in found.examples[:_MOST_EXAMPLES]]
    terminal.show_table(("input", "actual", "first", "second"), rows)

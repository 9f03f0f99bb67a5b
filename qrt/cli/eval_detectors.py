"""`qrt eval` for detectors."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from qrt.cli import terminal
from qrt.cli.jobs import Remarks
from qrt.errors import InputError, naming
from qrt.io.detection import read_detection_data
from qrt.io.detection.annotations import Picture, as_shown
from qrt.predict.average_precision import require_pycocotools
from qrt.predict.detector_scoring import Detector, DetectorScore
from qrt.predict.loaded import LoadedModel
from qrt.predict.predictions import Labels

_MOST_CLASSES = 20
_TITLES = "mAP", "mAP50", "mAP75", "small", "medium", "large", "recall"


def score_detectors(
    arguments: argparse.Namespace,
    models: Sequence[LoadedModel],
    labels: Labels | None,
    remarks: Remarks,
) -> tuple[int, int]:
    """Returns how many pictures were scored, and of how many."""
    if arguments.plot:
        raise InputError("--plot draws a classifier's confusion matrix, and these are detectors")
    require_pycocotools()
    data = read_detection_data(arguments.data)
    remarks.add(data.notes, [])
    detectors = []
    for path, model in zip(arguments.models, models):
        with naming(path):
            detectors.append(Detector(str(path), model, data, labels, arguments.threshold))
    for one in detectors:
        remarks.add([], one.warnings + one.matching.warnings, one.name)
        one.records = remarks.run(
            one.name, one.job, data.pictures, arguments.scheduler, alone=len(models) == 1
        )
    shown = _comparable(detectors, data.pictures, remarks)
    scores = []
    for one in detectors:
        with naming(one.name):
            scores.append(one.score(shown))
        remarks.add(one.matching.notes, [], one.name)

    if arguments.json:
        figures = [{"model": x.model, **vars(x.overall), "classes": x.classes} for x in scores]
        scored = {"data": arguments.data, "samples": len(shown), "models": figures}
        terminal.show_json(scored | vars(remarks))
    else:
        _show(scores, len(shown))
    return len(shown), len(data.pictures)


def _comparable(
    detectors: Sequence[Detector], pictures: Sequence[Picture], remarks: Remarks
) -> dict[Picture, Picture]:
    """The pictures that every model answered, each with its form as a viewer shows it."""
    answered = (x for x in pictures if all(x in one.records for one in detectors))
    shown, errors = as_shown({x: detectors[0].records[x]["size"] for x in answered})
    for picture, error in errors.items():
        terminal.tell(f"skipped {picture.name}: {error}")
        failure = {"input": picture.name, "error": str(error)}
        remarks.failed += [{"model": one.name, **failure} for one in detectors]
    if not any(picture.objects for picture in shown.values()):
        raise InputError("no picture that has an object could be scored")
    return shown


def _show(scores: Sequence[DetectorScore], pictures: int) -> None:
    header = ["model", "pictures", "objects", *_TITLES]
    rows = []
    for score in scores:
        objects, *figures = vars(score.overall).values()
        rows.append([score.model, pictures, objects, *map(_cell, figures)])
    terminal.show_table(header, rows, right=header[1:])

    first = scores[0].classes
    names = [name for name in first if first[name].objects]
    terminal.show()
    if len(names) > _MOST_CLASSES:
        terminal.show(f"the {_MOST_CLASSES} commonest of {len(names)} classes (--json has all)")
        names = sorted(names, key=lambda name: -first[name].objects)[:_MOST_CLASSES]
    header = ["class", "objects", *(score.model for score in scores)]
    rows = [[x, first[x].objects, *(_cell(one.classes[x].map) for one in scores)] for x in names]
    terminal.show_table(header, rows, right=header[1:])


def _cell(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:.1%}"

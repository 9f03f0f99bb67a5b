"""How well detectors find the objects of annotated pictures."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from qrt.errors import Error, InputError, OptionError
from qrt.io.detection.annotations import DetectionData, Picture, as_shown
from qrt.io.inputs import Files
from qrt.predict.agreement import LEAST_OVERLAP, overlaps
from qrt.predict.average_precision import BOX, CLASS, SCORE, Precision, by_category
from qrt.predict.categories import Answers, Matching, Numbering
from qrt.predict.job import Job, Record
from qrt.predict.loaded import LoadedModel
from qrt.predict.predictions import Labels
from qrt.predict.run import ReportOptions, run_files
from qrt.predict.scaling import narrowed_by_errors, spread

THRESHOLD = 0.001  # average precision ranks all boxes, and the weakest still add to the recall

_MOST_TRIED = 100  # pictures, to choose a pixel scale
_LEAST_TELLING_SCORE = 0.1  # a weaker box says little about the classes' numbers or the pixel scale


@dataclass(frozen=True)
class DetectorScore:
    model: str
    overall: Precision
    classes: dict[str, Precision]


class Detector:
    """A model beside its data: its job, and the records that the job has given."""

    def __init__(
        self,
        name: str,
        model: LoadedModel,
        data: DetectionData,
        labels: Labels | None,
        threshold: float | None,
    ) -> None:
        self.name, self._data = name, data
        self.warnings: list[str] = []
        if model.is_fomo:  # Weak cells would join all of its objects into one.
            self.warnings.append(
                "FOMO's boxes are the cells at objects' centres, so they overlap whole objects "
                "too little for average precision to do it justice"
            )
        elif threshold is None:
            threshold = THRESHOLD
        options = ReportOptions(labels, threshold=threshold)
        tried = spread(data.pictures, _MOST_TRIED)
        _, first = next(_trial(model.with_likeliest_scales(), tried, options))
        self.matching = Matching(data, first["classes"])
        scaled = narrowed_by_objects(model, tried, labels)
        self.job = Job(scaled.with_likeliest_scales(), partial(_detect, options=options))
        self.records: Mapping[Picture, Record] = {}

    def score(self, shown: Mapping[Picture, Picture]) -> DetectorScore:
        """On these pictures, each with its form as a viewer shows it."""
        found = [_detections(self.records[picture], shown[picture]) for picture in shown]
        answers: Answers = Counter()
        for picture, rows in zip(shown.values(), found):
            answers.update(_answers(picture, rows))
        truths = [picture.objects for picture in shown.values()]

        def map_of(numbering: Numbering) -> float:
            return Precision.mean(by_category(truths, found, numbering).values()).map or 0

        figures = by_category(truths, found, self.matching.settle(answers, map_of))
        uses = Counter(map(self._data.name_of, figures))
        classes = {}
        for category, precision in figures.items():
            name = self._data.name_of(category)
            classes[name if uses[name] == 1 else f"{name} ({category})"] = precision
        return DetectorScore(self.name, Precision.mean(figures.values()), classes)


def narrowed_by_objects(
    model: LoadedModel, pictures: Sequence[Picture], labels: Labels | None = None
) -> LoadedModel:
    """Without the pixel scales at which a detector finds the objects clearly worse."""
    options = ReportOptions(labels, threshold=None if model.is_fomo else _LEAST_TELLING_SCORE)
    tried = spread(pictures, _MOST_TRIED)
    return narrowed_by_errors(model, partial(_errors, pictures=tried, options=options))


def _trial(
    model: LoadedModel, pictures: Sequence[Picture], options: ReportOptions
) -> Iterator[tuple[Picture, Record]]:
    """Of those that can be read, unless none can. The job reports the others."""
    errors = []
    for picture in pictures:
        try:
            yield picture, _detect(model, picture.read(), options)
        except OptionError:
            raise
        except (Error, OSError) as error:
            errors.append(error)
    if len(errors) == len(pictures):
        raise errors[0]


def _errors(model: LoadedModel, pictures: Sequence[Picture], options: ReportOptions) -> np.ndarray:
    """Brier's score for each picture, of the objects' best boxes and of all stray ones."""
    records = dict(_trial(model, pictures, options))
    shown, _ = as_shown({picture: record["size"] for picture, record in records.items()})
    errors = []
    for picture in shown:
        rows = _detections(records[picture], shown[picture])
        hits = _hits(shown[picture], rows)
        missed = 1 - (hits * rows[:, SCORE]).max(axis=1, initial=0)
        stray = rows[~hits.any(axis=0), SCORE]
        errors.append(missed @ missed + stray @ stray)
    return np.array(errors)


def _detect(model: LoadedModel, files: Files, options: ReportOptions) -> Record:
    """The job's task: a row for each box in one picture, in its pixels."""
    result = next(run_files(model, files, options))
    found, placement = next(iter(result.predictions), None), result.sample.placement
    if found is None or found.boxes is None or placement is None:
        raise OptionError("it is no detector: no decoder finds boxes in its outputs")
    rows = np.reshape([(*(x.pixels or ()), x.score, x.index) for x in found.boxes], (-1, 6))
    if not np.isfinite(rows).all():
        raise InputError("the model's boxes for it are not finite")
    rows[:, 2:4] -= rows[:, :2]
    return {
        "rows": rows,
        "size": placement.picture,
        "classes": found.class_names,
        "assumptions": result.sample.assumptions,
        "warnings": result.warnings,
    }


def _detections(record: Record, picture: Picture) -> np.ndarray:
    """At the size that the picture was annotated at."""
    x, y = np.divide(picture.size or record["size"], record["size"])
    return record["rows"] * (x, y, x, y, 1, 1)


def _hits(picture: Picture, rows: np.ndarray) -> np.ndarray:
    """bool[objects, detections]: which boxes are around which object, whatever their class."""
    truths = np.reshape([(x.left, x.top, x.width, x.height) for x in picture.objects], (-1, 4))
    edges = (np.hstack([x[:, :2], x[:, :2] + x[:, 2:]]) for x in (truths, rows[:, BOX]))
    return overlaps(*edges) >= LEAST_OVERLAP


def _answers(picture: Picture, rows: np.ndarray) -> Iterator[tuple[int, int]]:
    """The category of each object that was found, and the class of its best box."""
    rows = rows[rows[:, SCORE] >= _LEAST_TELLING_SCORE]
    for one, hits in zip(picture.objects, _hits(picture, rows)):
        if hits.any():
            yield one.category, int(rows[hits.argmax(), CLASS])  # They come best first.

"""Which output of the trained model each label, or each target, of a data set is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qrt.errors import InputError
from qrt.format.metadata import LearningTask
from qrt.io.examples import Dataset, Example
from qrt.io.tables import whole_number
from qrt.io.targets import Label, target_names
from qrt.optimize.training.checkpoint import Checkpoint
from qrt.predict.estimating import Estimator
from qrt.predict.job import run_job
from qrt.predict.loaded import LoadedModel
from qrt.predict.scaling import spread
from qrt.predict.scoring import Classifier

_MOST_TRIED = 100  # examples, on which the model's answers are held against the data's numbers


@dataclass(frozen=True)
class Classes:
    numbers: Mapping[Label, int]
    new_names: Sequence[str] | None = None  # of a new head, in its order
    output: int = 0  # the position of the one that scores them
    missing_names: Sequence[str] = ()  # for a kept head that has none, in its order
    task: LearningTask = "classification"
    width: int = 0  # of the output, where `numbers` are the places of the data's targets in it
    scale: tuple[np.ndarray, np.ndarray] | None = None  # each quantity's mean and deviation

    def target_of(self, example: Example) -> int | np.ndarray:
        """Its class, or what the output should be. A new head learns standardized quantities."""
        if not example.values:
            return self.numbers[example.label]
        values = np.zeros(self.width)
        values[list(self.numbers.values())] = example.values
        return (values - self.scale[0]) / self.scale[1] if self.scale else values


def new_classes(dataset: Dataset, earlier: Checkpoint | None) -> Classes:
    """Numerals go by their values, so that the folder 10 is class 10. A run keeps its own."""
    if dataset.targets:
        return _new_targets(dataset)
    labels = dataset.classes
    if _are_numerals(labels):
        labels.sort(key=float)
    names = [str(label).strip() for label in labels]
    recorded = earlier.setting("trainer", "labels") if earlier else None
    if isinstance(recorded, list) and all(name in recorded for name in names):
        names = recorded
    numbers = {name: number for number, name in enumerate(names)}
    in_order = sorted(labels, key=lambda label: numbers[str(label).strip()])
    return Classes({label: numbers[str(label).strip()] for label in in_order}, names)


def _new_targets(dataset: Dataset) -> Classes:
    names, scale = target_names(dataset.targets, dataset.task), None
    if dataset.task == "regression":
        values = np.array([example.values for example in dataset.examples])
        scale = values.mean(0), np.where(np.ptp(values, axis=0) > 0, values.std(0), 1)
    places: dict[Label, int] = {name: at for at, name in enumerate(names)}
    return Classes(places, names, task=dataset.task, width=len(names), scale=scale)


def _own_targets(model: LoadedModel, dataset: Dataset, notes: list[str]) -> Classes:
    estimator = Estimator("the model", model.with_likeliest_scales(), dataset, None)
    notes += estimator.notes
    names, head = estimator.names, model.heads[estimator.output]
    if not dataset.has_label_lists and len(dataset.targets) < len(names):
        raise InputError("the data has no column for some of its outputs: leave out --keep-head")
    places = dict(zip(dataset.targets, estimator.places))
    missing_names = [] if head.labels else names
    return Classes(places, None, estimator.output, missing_names, dataset.task, len(names))


def own_classes(model: LoadedModel, dataset: Dataset, notes: list[str]) -> Classes:
    """Matched as `qrt eval` matches them."""
    if dataset.targets:
        return _own_targets(model, dataset, notes)
    classifier = Classifier("the model", model, dataset, None)
    notes += classifier.notes
    are_numerals = _are_numerals(dataset.all_classes)
    if are_numerals:
        _refuse_misnumbering(classifier, dataset.examples)
    # Names for a model without labels are its classes in their sorted order.
    is_named = model.heads[classifier.output].labels or are_numerals
    missing_names = [] if is_named else list(map(str, dataset.all_classes))
    return Classes(classifier.numbers, None, classifier.output, missing_names)


def _refuse_misnumbering(classifier: Classifier, examples: Sequence[Example]) -> None:
    """Numbers that are off by one would teach each class under its neighbour's name."""
    for example, record in run_job(classifier.job, spread(examples, _MOST_TRIED)):
        if "error" not in record:  # Training reports the others.
            classifier.best[example] = record["best"]
    classifier.refuse_misnumbering(list(classifier.best))


def _are_numerals(labels: Sequence[Label]) -> bool:
    return all(whole_number(str(label)) is not None for label in labels)

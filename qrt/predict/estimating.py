"""How well models predict a dataset's targets: quantities, or several labels for a sample."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from qrt.errors import InputError
from qrt.io.classes import class_numbers, numbers_by_name
from qrt.io.examples import Dataset, Example
from qrt.io.inputs import Files
from qrt.io.sources import some_of
from qrt.io.targets import Wanted, target_names
from qrt.predict import metrics
from qrt.predict.decoders.classes import class_count, class_labels
from qrt.predict.heads import Head
from qrt.predict.job import Job, Record
from qrt.predict.loaded import LoadedModel
from qrt.predict.run import labelled
from qrt.predict.scaling import require_agreement
from qrt.predict.scoring import mean_scores, output_shapes

_RANKERS = ("SOFTMAX", "LOG_SOFTMAX", "ARG_MAX")


@dataclass(frozen=True)
class Errors:
    mae: float
    rmse: float
    r2: float


@dataclass(frozen=True)
class RegressionScore:
    """The first figures are means over the targets."""

    model: str
    mae: float
    rmse: float
    r2: float
    targets: dict[str, Errors]


@dataclass(frozen=True)
class LabelScore:
    count: int  # of the samples that have it
    precision: float
    recall: float
    f1: float
    average_precision: float


@dataclass(frozen=True)
class MultilabelScore:
    """The macro F1 and the average precision are means over the labels that some sample has."""

    model: str
    micro_f1: float
    macro_f1: float
    average_precision: float
    labels: dict[str, LabelScore]


def wanted_by(model: LoadedModel, labels: Mapping[int, str] | None, given: Wanted) -> Wanted:
    """What the model's own head asks of labelled data, where the user has left that open."""
    heads = labelled(model.heads, labels)
    head = next((head for head in heads if head.task), heads[0])
    is_classifier = any(head.operator in _RANKERS for head in heads)
    task = given.task or head.task or ("classification" if is_classifier else None)
    outputs = class_count(head.tensor.shape)
    if outputs == 1 and head.labels:  # The label names a class, and the score is against the rest.
        outputs = 2
    return Wanted(task, given.columns, list(head.labels.values()), outputs)


class Estimator:
    """A model beside a dataset that has targets: its job, and the answers that it has given."""

    def __init__(
        self, name: str, model: LoadedModel, dataset: Dataset, labels: Mapping[int, str] | None
    ) -> None:
        self.name, self._task = name, dataset.task
        self.notes: list[str] = []
        heads = labelled(model.heads, labels)
        counts = [class_count(shape) or 0 for shape in output_shapes(model, dataset)]
        self.output = _target_output(heads, counts, dataset)
        self._head, count = heads[self.output], counts[self.output]
        known = class_labels(self._head, count) if count > 1 else self._head.labels
        self.places = self._places(dataset, known, count)  # of each target among the values
        named = dict(zip(self.places, target_names(dataset.targets, dataset.task))) | dict(known)
        self.names = [named.get(at, str(at)) for at in range(count)]
        # A label that no list has is absent, but one that has no column is unknown.
        self._scored = range(count) if dataset.has_label_lists else self.places
        require_agreement(model, dataset.examples)
        self.job = Job(model.with_likeliest_scales(), partial(_estimate, output=self.output))
        self.answers: dict[Example, list[float]] = {}

    def _places(self, dataset: Dataset, known: Mapping[int, str], count: int) -> list[int]:
        """By name, or else in the order of the columns."""
        targets = dataset.targets
        if dataset.has_label_lists:
            numbers = class_numbers(dataset, known, count, self.notes)
            return [numbers[target] for target in targets]
        by_name = numbers_by_name(targets, known)
        if len(by_name) == len(targets):
            return [by_name[target] for target in targets]
        if len(targets) != count or any(targets[at] != name for name, at in by_name.items()):
            own = f" ({some_of(list(map(repr, known.values())))})" if known else ""
            names = some_of(list(map(repr, target_names(targets, dataset.task))))
            raise InputError(
                f"it gives {count} values{own}, but the data's {dataset.task} targets are {names}: "
                "head the data's columns as the model's, or choose them with --target and --task"
            )
        return list(range(count))

    def score(self, examples: Sequence[Example]) -> RegressionScore | MultilabelScore:
        found = np.array([self.answers[example] for example in examples])
        actual = np.zeros_like(found)
        actual[:, self.places] = [example.values for example in examples]
        names = [self.names[at] for at in self._scored]
        actual, found = actual[:, self._scored], found[:, self._scored]
        if self._task == "regression":
            return _regression_score(self.name, names, actual, found)
        threshold = 0 if self._head.gives_logits else 0.5
        return _multilabel_score(self.name, names, actual > 0, found, threshold)


def _target_output(heads: Sequence[Head], counts: Sequence[int], dataset: Dataset) -> int:
    """One that states the task, or else the likeliest by its size."""
    possible = [at for at, x in enumerate(heads) if counts[at] and x.operator not in _RANKERS]
    possible = [at for at in possible if heads[at].task in (None, dataset.task)]
    if not possible:
        raise InputError(f"the data is for the task {dataset.task}, and none of its outputs is")
    return max(possible, key=lambda at: (bool(heads[at].task), counts[at] == len(dataset.targets)))


def _estimate(model: LoadedModel, files: Files, output: int) -> Record:
    """The job's task."""
    values, said = mean_scores(model, files, output)
    return {"values": values.tolist(), **said}


def _regression_score(
    model: str, names: Sequence[str], actual: np.ndarray, predicted: np.ndarray
) -> RegressionScore:
    errors = predicted - actual
    mae, rmse = np.abs(errors).mean(0), np.sqrt(np.square(errors).mean(0))
    figures = np.transpose([mae, rmse, metrics.r_squared(actual, predicted)])
    targets = {name: Errors(*own) for name, own in zip(names, figures.tolist())}
    return RegressionScore(model, **vars(Errors(*figures.mean(0).tolist())), targets=targets)


def _multilabel_score(
    model: str, names: Sequence[str], actual: np.ndarray, scores: np.ndarray, threshold: float
) -> MultilabelScore:
    predicted, counts = scores > threshold, actual.sum(0)
    precision, recall, f1 = metrics.precision_recall_f1(actual, predicted)
    average_precision = metrics.average_precision(actual, scores)
    *_, micro_f1 = metrics.precision_recall_f1(actual.ravel(), predicted.ravel())
    rows = zip(*(x.tolist() for x in (counts, precision, recall, f1, average_precision)))
    labels = {name: LabelScore(*own) for name, own in zip(names, rows)}
    occurring = max(np.count_nonzero(counts), 1)  # The others' figures are 0.
    means = (float(x.sum() / occurring) for x in (f1, average_precision))
    return MultilabelScore(model, float(micro_f1), next(means), next(means), labels)

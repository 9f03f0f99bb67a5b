"""How often classifiers are right on labelled data."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np

from qrt.errors import Error, InputError
from qrt.graph import Shape
from qrt.io.classes import class_numbers
from qrt.io.examples import Dataset, Example
from qrt.io.inputs import Files
from qrt.io.sources import some_of
from qrt.io.tables import whole_number
from qrt.io.targets import Label
from qrt.predict.decoders.classes import (
    best_first,
    class_count,
    class_labels,
    class_outputs,
    class_scores,
    score_rows,
)
from qrt.predict.heads import Head
from qrt.predict.job import Job, Record
from qrt.predict.loaded import LoadedModel
from qrt.predict.run import labelled, run_steps
from qrt.predict.scaling import narrowed_by_labels
from qrt.runtime.values import to_real

TOP = 5
_Z = 1.959964  # 95% of a normal distribution lies within this many standard deviations
_MOST_LISTED = 10
_MOST_TRIED = 8
_BY_CHANCE = 0.02  # an outcome that is less likely than this is no chance


@dataclass(frozen=True)
class Accuracy:
    """With Wilson's 95% interval, which holds for few samples and near 100% too."""

    correct: int
    count: int
    accuracy: float
    low: float
    high: float

    @classmethod
    def of(cls, correct: int, count: int) -> Accuracy:
        centre = (correct + _Z**2 / 2) / (count + _Z**2)
        reach = _Z * math.sqrt(correct * (count - correct) / count + _Z**2 / 4) / (count + _Z**2)
        return cls(correct, count, correct / count, max(centre - reach, 0), min(centre + reach, 1))


@dataclass(frozen=True)
class Confusion:
    actual: str
    predicted: str
    count: int


@dataclass(frozen=True)
class Score:
    model: str
    top1: Accuracy
    top5: Accuracy
    balanced_accuracy: float  # the mean over `classes`, which `qrt train` aims at
    classes: dict[str, Accuracy]  # top-1, in the model's order
    confusions: list[Confusion]  # every pair that was confused, the commonest first


@dataclass(frozen=True)
class DisputedExample:
    input: str
    actual: str
    predicted: tuple[str, str]


@dataclass(frozen=True)
class Disagreement:
    """Between two models' top classes."""

    models: tuple[str, str]
    count: int
    only_right: tuple[int, int]  # how often each was right where the other was wrong
    p_value: float  # McNemar's exact test: the chance of so uneven a split between equal models
    examples: list[DisputedExample]  # the first few


@dataclass(frozen=True)
class Evaluation:
    samples: int
    models: list[Score]
    disagreements: list[Disagreement]


class Classifier:
    """A model beside a dataset: its job, and the answers that the job has given."""

    def __init__(
        self, name: str, model: LoadedModel, dataset: Dataset, labels: Mapping[int, str] | None
    ) -> None:
        self.name = name
        self.notes: list[str] = []
        heads = labelled(model.heads, labels)
        shapes = output_shapes(model, dataset)
        self.output = _class_output(heads, shapes)
        if heads[self.output].task == "regression":
            raise InputError("it predicts quantities, but the data's labels are taken for classes")
        count = class_count(shapes[self.output]) or 0
        labels = class_labels(heads[self.output], count)
        if count == 1:
            count = 2
            self.notes.append("its one score stands for class 1")
        self.numbers = class_numbers(dataset, labels, count, self.notes)
        scaled = narrowed_by_labels(model, dataset.examples, self.numbers)
        self.job = Job(scaled.with_likeliest_scales(), partial(_rank, output=self.output))
        self._names = _unique_names(labels, self.numbers, count)
        self._is_by_number = all(whole_number(str(x)) == n for x, n in self.numbers.items())
        self._is_by_order = not (labels or self._is_by_number)
        self.best: dict[Example, list[int]] = {}

    def name_of(self, label: Label) -> str:
        return self._names[self.numbers[label]]

    def adopt_names(self, other: Classifier) -> None:
        """Call the data's classes what `other` does, though the two may number them apart."""
        for label, number in self.numbers.items():
            self._names[number] = other.name_of(label)

    def actual(self, example: Example) -> str:
        return self.name_of(example.label)

    def predicted(self, example: Example) -> str:
        return self._names[self.best[example][0]]

    def is_right(self, example: Example, top: int = 1) -> bool:
        return self.numbers[example.label] in self.best[example][:top]

    def refuse_misnumbering(self, examples: Sequence[Example]) -> None:
        """Where no name ties the data's classes to the model's, the answers may show a mismatch."""
        pairs = Counter((self.numbers[x.label], self.best[x][0]) for x in examples)
        if self._is_by_number and (shift := _shift(pairs, len(self._names))):
            raise InputError(
                f"{self.name}: most of its answers are the data's class {shift:+}, so the two are "
                f"numbered differently: {'add 1 to' if shift > 0 else 'subtract 1 from'} the "
                "data's classes, or label the data with names"
            )
        if self._is_by_order and (order := _other_order(pairs)):
            answers = (f"{order[at]} for {self._names[at]!r}" for at in sorted(order))
            raise InputError(
                f"{self.name} has no labels, and its classes are not in the order of the data's "
                f"names: it answers {some_of(list(answers))}. Give --labels in the model's order"
            )

    def score(self, examples: Sequence[Example]) -> Score:
        pairs = Counter((self.actual(example), self.predicted(example)) for example in examples)
        sizes = Counter(map(self.actual, examples))
        top1, top5 = (
            Accuracy.of(sum(self.is_right(example, top) for example in examples), len(examples))
            for top in (1, TOP)
        )
        classes = {x: Accuracy.of(pairs[x, x], sizes[x]) for x in self._names if x in sizes}
        confusions = [Confusion(a, b, count) for (a, b), count in pairs.most_common() if a != b]
        balanced = sum(one.accuracy for one in classes.values()) / len(classes)
        return Score(self.name, top1, top5, balanced, classes, confusions)


def evaluate(classifiers: Sequence[Classifier], dataset: Dataset) -> Evaluation:
    """On the examples that every model answered, so that their figures can be compared."""
    examples = [x for x in dataset.examples if all(x in one.best for one in classifiers)]
    if not examples:
        raise InputError(f"no sample of {dataset.path} could be scored")
    for classifier in classifiers:
        classifier.refuse_misnumbering(examples)
    for classifier in classifiers[1:]:
        classifier.adopt_names(classifiers[0])
    return Evaluation(
        len(examples),
        [classifier.score(examples) for classifier in classifiers],
        [_disagreement(a, b, examples) for a, b in combinations(classifiers, 2)],
    )


def mcnemar(first: int, second: int) -> float:
    """Twice the binomial tail of the smaller count, with even odds."""
    count, term, tail = first + second, 1, 0
    for k in range(min(first, second) + 1):
        tail += term
        term = term * (count - k) // (k + 1)
    return min(1.0, 2 * tail / 2**count)


def _shift(pairs: Counter[tuple[int, int]], count: int) -> int:
    """1 or -1, if most answers are that far from the actual class, and few are right."""
    right = sum(n for (actual, predicted), n in pairs.items() if actual == predicted)
    for shift in 1, -1:
        hits = [n for (actual, predicted), n in pairs.items() if predicted == actual + shift]
        stays_in_range = all(0 <= actual + shift < count for actual, _ in pairs)
        # Samples of one class are confused alike, so classes are what counts against chance.
        is_no_chance = len(hits) > 1 and (1 / count) ** len(hits) < _BY_CHANCE
        if stays_in_range and is_no_chance and sum(hits) > max(pairs.total() / 2, 4 * right):
            return shift
    return 0


def _other_order(pairs: Counter[tuple[int, int]]) -> dict[int, int]:
    """The classes that mostly get another answer, if no two get the same, and it is no chance."""
    usual = {actual: predicted for (actual, predicted), _ in reversed(pairs.most_common())}
    moved = {actual: predicted for actual, predicted in usual.items() if actual != predicted}
    gained, lost = (sum(pairs[pair] for pair in x) for x in (moved.items(), zip(moved, moved)))
    is_order = len(moved) > 1 and len(set(usual.values())) == len(usual)
    return moved if is_order and mcnemar(gained, lost) < _BY_CHANCE else {}


def _disagreement(a: Classifier, b: Classifier, examples: Sequence[Example]) -> Disagreement:
    differing = [example for example in examples if a.predicted(example) != b.predicted(example)]
    only_right = sum(map(a.is_right, differing)), sum(map(b.is_right, differing))
    listed = [
        DisputedExample(x.name, a.actual(x), (a.predicted(x), b.predicted(x)))
        for x in differing[:_MOST_LISTED]
    ]
    return Disagreement((a.name, b.name), len(differing), only_right, mcnemar(*only_right), listed)


def _unique_names(labels: Mapping[int, str], numbers: Mapping[Label, int], count: int) -> list[str]:
    """The model's label, or else the data's name, or else the number."""
    known = {number: str(label) for label, number in numbers.items()} | dict(labels)
    names = [known.get(number, str(number)) for number in range(count)]
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} ({at})" for at, name in enumerate(names)]


def output_shapes(model: LoadedModel, dataset: Dataset) -> list[Shape]:
    """From a run, since a file's own shapes may be stale or missing."""
    for example in dataset.examples[:_MOST_TRIED]:
        with contextlib.suppress(Error, OSError):  # the job reports it
            _, outputs = next(run_steps(model.with_likeliest_scales(), example.read()))
            return [output.shape for output in outputs]
    return [tensor.shape for tensor in model.outputs]


def _class_output(heads: Sequence[Head], shapes: Sequence[Shape]) -> int:
    if chosen := class_outputs(heads, shapes, any_vector=True):
        return chosen[0]
    if len(heads) == 1 and class_count(shapes[0]) == 1 and heads[0].operator != "ARG_MAX":
        return 0
    raise InputError("it is no classifier: none of its outputs has a score for each class")


def _rank(model: LoadedModel, files: Files, output: int) -> Record:
    """The job's task: the best classes for one example."""
    scores, said = mean_scores(model, files, output)
    return {"best": best_first(class_scores(model.heads[output], scores), TOP), **said}


def mean_scores(model: LoadedModel, files: Files, output: int) -> tuple[np.ndarray, Record]:
    """An output's values for one example, and what a Monitor tells of it.

    Of a long sound or a sequence, a model with state has the last word. Without state, the
    windows' scores are averaged.
    """
    head, total, steps = model.heads[output], np.zeros(()), 0
    for sample, outputs in run_steps(model, files):
        rows = score_rows(head, to_real(outputs[output], head.tensor))
        if len(rows) != 1:
            raise InputError(f"it holds {len(rows)} samples, but has one label")
        if sample.step and model.has_state:
            total, steps = np.zeros(()), 0
        total, steps = total + rows[0], steps + 1
    scores = total / steps
    if np.isnan(scores).any():
        raise InputError("the model's scores for it are NaN")
    return scores, {"assumptions": sample.assumptions, "warnings": sample.warnings}

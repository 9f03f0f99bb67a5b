"""Which class of the trained model each label of a data set is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from qrt.io.datasets import Dataset, Example, Label
from qrt.io.tables import whole_number
from qrt.optimize.training.checkpoint import Checkpoint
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


def new_classes(dataset: Dataset, earlier: Checkpoint | None) -> Classes:
    """Numerals go by their values, so that the folder 10 is class 10. A run keeps its own."""
    labels = dataset.classes
    if _are_numerals(labels):
        labels.sort(key=float)
    names = [str(label).strip() for label in labels]
    settings = earlier.header.get("trainer") if earlier else None
    recorded = settings.get("labels") if isinstance(settings, dict) else None
    if isinstance(recorded, list) and all(name in recorded for name in names):
        names = recorded
    numbers = {name: number for number, name in enumerate(names)}
    in_order = sorted(labels, key=lambda label: numbers[str(label).strip()])
    return Classes({label: numbers[str(label).strip()] for label in in_order}, names)


def own_classes(model: LoadedModel, dataset: Dataset, notes: list[str]) -> Classes:
    """Matched as `qrt eval` matches them."""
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

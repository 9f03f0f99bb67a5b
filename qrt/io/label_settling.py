"""From labels as they were written to classes, quantities or flags."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from qrt.errors import InputError
from qrt.format.metadata import LearningTask
from qrt.io import numbers, targets
from qrt.io.examples import Example
from qrt.io.tables import whole_number
from qrt.io.targets import Label, Wanted

_LONGEST_SYMBOL = 2  # in these, case matters: a and A, Co and CO


def settle_labels(
    examples: Sequence[Example], titles: Sequence[Label], wanted: Wanted, notes: list[str]
) -> tuple[LearningTask, list[Label], list[Example]]:
    """The task, the names of its targets, and the examples with their labels as it takes them."""
    labels, title = [x.label for x in examples], str(titles[0])
    names: list[Label] = [name if name != "" else at for at, name in enumerate(titles)]
    if examples and examples[0].values:
        values = np.array([x.values for x in examples])
        task = targets.task_of_columns(values, wanted)
        labels = [names[at] for at in values.argmax(1)]
    elif (task := targets.infer_task(labels, title, wanted, notes)) == "regression":
        values = _quantities(examples)[:, None]
    elif task == "multilabel":
        names, values = _flags(targets.label_lists(list(map(str, labels)), title), notes)
    if task == "classification":
        usual = _spellings(labels, notes)
        _require_decoded(usual)
        return task, [], [replace(x, label=usual[y], values=()) for x, y in zip(examples, labels)]
    _require_decoded(names)
    rows = map(tuple, values.tolist())
    return task, names, [replace(x, label="", values=row) for x, row in zip(examples, rows)]


def _quantities(examples: Sequence[Example]) -> np.ndarray:
    values = numbers.column_values([str(example.label) for example in examples])
    for example, value in zip(examples, values):
        if not np.isfinite(value):
            raise InputError(
                f"the label of {example.name} is {example.label!r}, but a quantity is a plain "
                "number, such as -1234.5. For classes, add --task classification"
            )
    return values


def _flags(lists: Sequence[Sequence[str]], notes: list[str]) -> tuple[list[Label], np.ndarray]:
    """The labels that occur, and [sample, label]. Numerals go by their values."""
    usual = _spellings([label for labels in lists for label in labels], notes)
    if not usual:
        raise InputError("none of its samples has a label")
    are_numerals = all(whole_number(str(label)) is not None for label in usual)
    names: list[Label] = sorted(set(usual.values()), key=float if are_numerals else str)
    places, flags = {name: at for at, name in enumerate(names)}, np.zeros((len(lists), len(names)))
    for row, labels in zip(flags, lists):
        row[[places[usual[label]] for label in labels]] = 1
    return names, flags


def _require_decoded(labels: Iterable[Label]) -> None:
    if spoilt := [label for label in labels if "\N{REPLACEMENT CHARACTER}" in str(label)]:
        raise InputError(f"{spoilt[0]!r} is not UTF-8: save it as UTF-8 (in Excel, as CSV UTF-8)")


def _spellings(labels: Sequence[Label], notes: list[str]) -> dict[Label, Label]:
    """dog, Dog and "dog." are one class, under its commonest spelling."""
    uses = Counter(labels)
    commonest: dict[Label, Label] = {}
    ranked = sorted(uses, key=lambda label: (-uses[label], label != _plainly(label)))
    usual = {x: commonest.setdefault(_plainly(x), x) for x in ranked}
    notes += [f"{x!r} is taken for the class {usual[x]!r}" for x in usual if usual[x] != x]
    return usual


def _plainly(label: Label) -> Label:
    name = unicodedata.normalize("NFC", str(label))
    if (number := whole_number(name)) is not None and not re.match(r"0\d", name):  # not 007
        return number
    is_word = len(name) > _LONGEST_SYMBOL
    return unicodedata.normalize("NFKC", name).casefold().removesuffix(".") if is_word else name

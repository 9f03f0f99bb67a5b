"""What a dataset's labels stand for: one class for each sample, several, or quantities."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from qrt.errors import InputError
from qrt.format.metadata import LearningTask
from qrt.io import numbers
from qrt.io.tables import as_title, whole_number

Label = int | str  # a class number, or the text that the data has
Values = tuple[float, ...]  # a sample's quantities, or a 0 or a 1 for each label

CLASS_TITLES = ("label", "labels", "class", "category", "classname")

_LIST_TITLES = ("labels", "tags")
_BRACKETED = re.compile(r"\[.*\]")
_FEW_CLASSES = 10
_LEAST_CLASS_SIZE = 3  # on average. Whole numbers that repeat less often are a quantity.


@dataclass(frozen=True)
class Wanted:
    """What the user or the model says about the labels. The data decides the rest."""

    task: LearningTask | None = None
    columns: Sequence[str] = ()  # of a table, by title or by number
    names: Sequence[str] = ()  # the model's labels
    outputs: int | None = None  # how many values the model gives, if its head is to be used
    needs_task: bool = True  # If not, as in calibrating, labels that are in doubt do no harm.


ANY_LABELS = Wanted(needs_task=False)


def infer_task(
    labels: Sequence[Label], title: str, wanted: Wanted, notes: list[str]
) -> LearningTask:
    """Of one column. A reading that is open to doubt gets a note, and a toss-up an error."""
    if wanted.task:
        return wanted.task
    cells = Counter(map(str, labels))
    if separator := list_separator(cells, title):
        notes.append(
            f"each sample has several labels, between {separator!r} (see --task classification)"
        )
        return "multilabel"
    wholes = [whole_number(cell) for cell in cells]
    if None not in wholes:
        return _task_of_whole_numbers(cells, title, wanted, notes)
    quantities = [cell for cell in cells if numbers.looks_like_a_quantity(cell)]
    has_fractions = any(whole_number(cell) is None for cell in quantities)
    is_scattered = _is_scattered(len(cells), cells.total())
    are_mostly_quantities = 2 * len(quantities) > len(cells) and is_scattered
    are_all_numbers = has_fractions and all(map(numbers.is_number, cells))
    return "regression" if are_mostly_quantities or are_all_numbers else "classification"


def _task_of_whole_numbers(
    cells: Counter[str], title: str, wanted: Wanted, notes: list[str]
) -> LearningTask:
    values = {int(float(cell)) for cell in cells}
    if wanted.outputs:  # One score tells two classes apart, and no more.
        return "regression" if wanted.outputs == 1 and len(values) > 2 else "classification"
    span = f"the labels are {len(values)} whole numbers from {min(values)} to {max(values)}"
    are_numbered, is_scattered = (
        are_class_numbers(values),
        _is_scattered(len(values), cells.total()),
    )
    if is_scattered and not are_numbered:
        notes.append(f"{span}, which are taken for a quantity (see --task classification)")
        return "regression"
    is_headed_so = as_title(title) in CLASS_TITLES
    if not wanted.needs_task:
        return "classification"
    are_few = len(values) <= _FEW_CLASSES and (are_numbered or max(cells.values()) > 1)
    if len(values) <= 2 or are_few or is_headed_so or (are_numbered and min(cells.values()) > 1):
        if len(values) > 2:
            notes.append(f"{span}, which are taken for classes (see --task regression)")
        return "classification"
    raise InputError(
        f"{span}, which could be classes or a quantity: "
        "add --task classification or --task regression"
    )


def _is_scattered(distinct: int, count: int) -> bool:
    return distinct > _FEW_CLASSES and _LEAST_CLASS_SIZE * distinct > count


def is_quantity(distinct: np.ndarray) -> bool:
    """Of one column among several, which cannot all be the class."""
    is_wide = len(distinct) > _FEW_CLASSES and not are_class_numbers(distinct.tolist())
    return is_wide or bool((distinct % 1).any())


def are_class_numbers(values: Collection[float]) -> bool:
    """Whether distinct values count from 0 or 1 with no gap, or are -1 and 1."""
    ordered = sorted(values)
    counts = [list(range(first, first + len(ordered))) for first in (-1, 0, 1)]
    return len(ordered) > 1 and ordered in (*counts, [-1, 1])


def list_separator(cells: Collection[str], title: str) -> str | None:
    """What stands between the labels in these distinct cells, if they are lists.

    Names hold commas and spaces too, so those need more evidence than a semicolon does.
    """
    cells = [cell for cell in cells if cell]
    if cells and all(map(_BRACKETED.fullmatch, cells)):
        return ","
    if all(map(numbers.is_number, cells)) and as_title(title) not in _LIST_TITLES:
        return None  # with decimal commas
    for separator in (mark for mark in ";|, " if any(mark in cell for cell in cells)):
        lists = [split_labels(cell, separator) for cell in cells]
        uses = Counter(label for labels in lists for label in labels)
        if separator in ";|":
            is_list = max(uses.values(), default=0) > 1
        else:
            combinations = len(uses) * (1 if separator == "," else 2)
            has_many = len(cells) > combinations and len(set(map(len, lists))) > 1
            is_list = has_many or uses.keys() <= set(cells)
        if is_list:
            return separator
    return None


def split_labels(cell: str, separator: str | None) -> list[str]:
    """Also of a list as Python or JSON writes it."""
    if is_bracketed := _BRACKETED.fullmatch(cell):
        cell = cell[1:-1]
    parts = cell.split(separator) if separator else [cell]
    labels = (part.strip(" '\"" if is_bracketed else None) for part in parts)
    return [label for label in labels if label]


def label_lists(cells: Sequence[str], title: str) -> list[list[str]]:
    """Of a column that is known to have several labels for a sample."""
    distinct = set(cells)
    marks = (mark for mark in ";|," if any(mark in cell for cell in distinct))
    separator = next(marks, None) or list_separator(distinct, title)
    if not separator and all(cell.replace(" ", "").isdecimal() for cell in distinct if cell):
        separator = " "
    return [split_labels(cell, separator) for cell in cells]


def target_names(targets: Sequence[Label], task: LearningTask) -> list[str]:
    """A quantity whose column has no title has its position in place of one."""
    if task == "regression":
        return [x if isinstance(x, str) else f"value {x}" for x in targets]
    return list(map(str, targets))


def task_of_columns(values: np.ndarray, wanted: Wanted) -> LearningTask:
    """Of [sample, column]. One-hot rows are classes."""
    are_flags = bool(np.isin(values, (0, 1)).all())
    is_one_hot = are_flags and bool((values.sum(1) == 1).all())
    if wanted.task == "classification" and not is_one_hot:
        raise InputError("classes are whole numbers, names or one-hot rows, and its labels are not")
    if wanted.task == "multilabel" and not are_flags:
        raise InputError("a column for each label must hold only 0 and 1")
    shown: LearningTask = "multilabel" if are_flags else "regression"
    return wanted.task or ("classification" if is_one_hot else shown)

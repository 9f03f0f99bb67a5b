"""Which of a model's classes each label of a dataset means."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping

from qrt.errors import InputError
from qrt.io.examples import Dataset
from qrt.io.labels import is_background
from qrt.io.sources import some_of
from qrt.io.tables import whole_number
from qrt.io.targets import Label

_SHOWN_NAMES = 12
_WORDNET_ID = re.compile(r"^(n\d{8})\s")


def class_numbers(
    dataset: Dataset, labels: Mapping[int, str], count: int, notes: list[str]
) -> dict[Label, int]:
    """For a model of `count` classes, whose `labels` may be empty.

    Text is looked up among the labels first, and is otherwise a class number. Names for a model
    without labels are numbered in sorted order, as Keras and torchvision number folders.
    """
    classes = dataset.classes
    by_name = numbers_by_name(classes, labels)
    if len(by_name) == len(classes) and max(by_name.values()) < count:
        return by_name
    numerals = {x: n for x in dataset.all_classes if (n := whole_number(str(x))) is not None}
    if len(numerals) == len(dataset.all_classes):
        by_number = _by_number(set(numerals.values()), labels, count)
        return {label: by_number[numerals[label]] for label in classes}
    unknown = [label for label in classes if by_name.get(label, count) >= count]
    if count == 2 and labels.keys() == {1}:  # one score: the class that it does not name is 0
        others = set(dataset.all_classes) - set(numbers_by_name(dataset.all_classes, labels))
        if len(others) == 1 < len(dataset.all_classes):
            return by_name | dict.fromkeys(unknown, 0)
    if not labels and len(ordered := dataset.all_classes) == count:
        notes.append(f"the model has no labels, so its classes are taken to be {_some(ordered)}")
        numbers = {label: number for number, label in enumerate(ordered)}
        return {label: numbers[label] for label in classes}
    known = _some(labels.values()) if labels else f"{count} classes without names"
    raise InputError(
        "the data's classes do not match the model's labels. Rename them, or give --labels\n"
        f"  in the data only: {_some(unknown)}\n"
        f"  the data:  {_some(classes)}\n"
        f"  the model: {known}"
    )


def _by_number(numbers: set[int], labels: Mapping[int, str], count: int) -> dict[int, int]:
    """`numbers` are those of all splits, since one may lack the class that shows a shift."""
    low, high = min(numbers), max(numbers)
    # A model that was trained on the numbers 1 to 5, say, has them as its labels. Where those are
    # "0", "1", "10", "2", they are Keras's folders, and the data has class numbers.
    numerals = {whole_number(name): at for at, name in labels.items() if at < count}
    if numbers <= numerals.keys() and numerals.keys() != set(range(count)):
        return {number: numerals[number] for number in numbers}
    if low < 0 or high >= count:
        is_from_one = low >= 1 and high == count
        advice = "subtract 1 from each" if is_from_one else "label the data with the model's names"
        raise InputError(
            f"the data's classes go from {low} to {high}, "
            f"but the model's go from 0 to {count - 1}: {advice}"
        )
    if is_background(labels.get(0, "")) and count > 2 and numbers == set(range(count - 1)):
        raise InputError(
            f"the data has {count - 1} classes, from 0, but the model's class 0 is {labels[0]!r}, "
            f"and {count - 1} more follow: add 1 to each, or label the data with names"
        )
    return {number: number for number in numbers}


def numbers_by_name(classes: Iterable[Label], labels: Mapping[int, str]) -> dict[Label, int]:
    """A name matches exactly, or else loosely, or else as one of "n02123045 tabby, tabby cat"."""
    exact, loose, synonyms = (defaultdict[str, list[int]](list) for _ in range(3))
    for number, label in labels.items():
        exact[label].append(number)
        loose[_loosely(label)].append(number)
        listed = _WORDNET_ID.sub(r"\1,", label.removeprefix(f"{number} "))  # as in "0 cat"
        for synonym in set(map(_loosely, listed.split(","))):
            synonyms[synonym].append(number)
    found: dict[Label, int] = {}
    for name in (name for name in classes if isinstance(name, str)):
        numbers = exact[name] or loose[_loosely(name)] or synonyms[_loosely(name)]
        if len(numbers) > 1:
            raise InputError(
                f"{name!r} could be the model's class {' or '.join(map(str, numbers))}: "
                "label the data with class numbers, or give --labels that tell them apart"
            )
        if numbers:
            found[name] = numbers[0]
    return found


def _loosely(name: str) -> str:
    """Folders have underscores for spaces, and macOS stores their accents decomposed."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


def _some(names: Iterable[Label]) -> str:
    return some_of(list(map(repr, names)), _SHOWN_NAMES)

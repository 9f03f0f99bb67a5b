"""Which of a model's classes each label of a dataset means."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping

from qrt.errors import InputError
from qrt.io.datasets import Dataset, Label

_SHOWN_NAMES = 12


def class_numbers(
    dataset: Dataset, labels: Mapping[int, str], count: int, notes: list[str]
) -> dict[Label, int]:
    """For a model of `count` classes, whose `labels` may be empty.

    Text is looked up among the labels first, and is otherwise a class number. Names for a model
    without labels are numbered in sorted order, as Keras and torchvision number folders.
    """
    classes = dataset.classes
    by_name = _by_name(classes, labels)
    if len(by_name) == len(classes) and max(by_name.values()) < count:
        return by_name
    if all(re.fullmatch(r"-?\d+(\.0*)?", str(label)) for label in classes):
        numbers = {label: int(str(label).partition(".")[0]) for label in classes}
        low, high = min(numbers.values()), max(numbers.values())
        if low < 0 or high >= count:
            # A model that was trained on the numbers 1 to 5, say, has them as its labels.
            by_numeral = _by_name(map(str, classes), labels)
            if len(by_numeral) == len(classes) and max(by_numeral.values()) < count:
                return {label: by_numeral[str(label)] for label in classes}
            raise InputError(
                f"the data's classes go from {low} to {high}, "
                f"but the model's go from 0 to {count - 1}"
            )
        return numbers
    if not labels and len(classes) == count:
        notes.append(f"the model has no labels, so its classes are taken to be {_some(classes)}")
        return {label: number for number, label in enumerate(classes)}
    unknown = [label for label in classes if by_name.get(label, count) >= count]
    known = _some(labels.values()) if labels else f"{count} classes without names"
    raise InputError(
        "the data's classes do not match the model's labels. Rename them, or give --labels\n"
        f"  in the data only: {_some(unknown)}\n"
        f"  the data:  {_some(classes)}\n"
        f"  the model: {known}"
    )


def _by_name(classes: Iterable[Label], labels: Mapping[int, str]) -> dict[Label, int]:
    """A name matches exactly, or else loosely, or else as one of "tabby, tabby cat"."""
    exact, loose, synonyms = (defaultdict[str, list[int]](list) for _ in range(3))
    for number, label in labels.items():
        exact[label].append(number)
        loose[_loosely(label)].append(number)
        for synonym in set(map(_loosely, label.split(","))):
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
    listed = list(map(repr, names))
    more = f" and {len(listed) - _SHOWN_NAMES} more" if len(listed) > _SHOWN_NAMES else ""
    return ", ".join(listed[:_SHOWN_NAMES]) + more

"""Labelled data in an .npz."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from qrt.errors import InputError
from qrt.io.examples import Example, Parts, labelled_example
from qrt.io.label_columns import LABEL_TITLES
from qrt.io.rows import ArrayOnDisk, open_arrays, read_row
from qrt.io.splits import Split, split_of
from qrt.io.tables import as_title
from qrt.io.targets import Label, Values

_CLASS_LIST_NAMES = ("classes", "class_names", "label_names", "target_names")


def read_labelled_arrays(path: Path) -> tuple[Parts, Sequence[Label]]:
    arrays = open_arrays(path)
    if isinstance(arrays, ArrayOnDisk):
        raise InputError("it holds one array: write it with numpy.savez(file, x=..., y=...)")
    listed = next((arrays.pop(name) for name in _CLASS_LIST_NAMES if name in arrays), None)
    names = (
        [] if listed is None else list(map(str, _labels_of(listed.whole(), "the list of classes")))
    )
    by_split: dict[Split | None, dict[str, ArrayOnDisk]] = defaultdict(dict)
    for name, array in arrays.items():
        by_split[split_of(name)][name] = array
    labelled = {x: part for x, part in by_split.items() if x and label_candidates(part)}
    is_whole = not labelled or len(by_split) == 1  # x_test and y_test that were saved apart
    parts: Parts = {None: _examples_in(path, arrays, names)} if is_whole else {}
    parts = parts or {split: _examples_in(path, part, names) for split, part in labelled.items()}
    widths = {len(part[0].values) for part in parts.values()}
    if len(widths) > 1:
        raise InputError("the labels of its splits differ in shape")
    width = widths.pop() or 1
    return parts, names if len(names) == width else [""] * width


def _examples_in(path: Path, arrays: dict[str, ArrayOnDisk], names: Sequence[str]) -> list[Example]:
    key = _label_array(arrays)
    labels = _labels_of(arrays.pop(key).whole(), key)
    if len(names) > 1 and isinstance(labels[0], int):
        by_number: dict[Label | Values, str] = dict(enumerate(names))
        if unnamed := [label for label in labels if label not in by_number]:
            raise InputError(f"it names {len(names)} classes, but {key!r} has {unnamed[0]}")
        labels = [by_number[label] for label in labels]
    for name, array in arrays.items():
        if array.shape[:1] != (len(labels),):
            raise InputError(
                f"it has {len(labels)} labels, but {name!r} has shape {list(array.shape)}"
            )
    return [
        labelled_example(f"{path}[{at}]", label, partial(read_row, path, arrays, at))
        for at, label in enumerate(labels)
    ]


def label_candidates(arrays: Mapping[str, ArrayOnDisk]) -> list[str]:
    """Those that are named as labels are, or else the second of `numpy.savez(file, x, y)`."""
    by_name = [name for name in arrays if as_title(name) in LABEL_TITLES]
    by_word = [name for name in arrays if set(name.lower().split("_")) & set(LABEL_TITLES)]
    by_place = ["arr_1"] if set(arrays) == {"arr_0", "arr_1"} else []
    return by_name or by_word or by_place


def _label_array(arrays: Mapping[str, ArrayOnDisk]) -> str:
    found = label_candidates(arrays)
    if len(found) != 1 or len(arrays) < 2:
        raise InputError(
            f"it holds {', '.join(arrays) or 'nothing'}: it must have the samples as x, "
            "or under the inputs' names, and the labels as y"
        )
    return found[0]


def _labels_of(array: np.ndarray, name: str) -> Sequence[Label | Values]:
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim == 1 and array.size and array.dtype.kind in "SU":
        return [x.decode(errors="replace") if isinstance(x, bytes) else x for x in array.tolist()]
    if (
        array.ndim in (1, 2)
        and array.size
        and array.dtype.kind in "biuf"
        and np.isfinite(array).all()
    ):
        if array.ndim == 2:
            return list(map(tuple, array.astype(float).tolist()))
        return [int(x) if x % 1 == 0 else str(x) for x in array.tolist()]
    raise InputError(
        f"{name!r} is {array.dtype}{list(array.shape)}, "
        "but each sample's label is a name, a finite number or a row of those numbers"
    )

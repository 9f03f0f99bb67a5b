"""Labelled data: a folder for each class, a CSV of files and labels, or an .npz."""

from __future__ import annotations

import csv
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from qrt.errors import InputError, naming
from qrt.io import sources
from qrt.io.files import File, Row, decode
from qrt.io.rows import ArrayOnDisk, open_arrays, read_row

Label = int | str  # a class number, or the text that the data has

_LABEL_NAMES = ("label", "labels", "y", "target", "targets", "class", "category", "class_name")
_CLASS_LIST_NAMES = ("classes", "class_names", "label_names", "target_names")
_DELIMITERS = ",;\t| "
_SNIFFED_BYTES = 4096


@dataclass(frozen=True, eq=False)
class Example:
    name: str
    label: Label
    content: Path | Callable[[], Row]

    def read(self) -> list[tuple[int, File | Row]]:
        """What `read_sample` takes."""
        content = self.content
        return [(0, File(content) if isinstance(content, Path) else content())]


@dataclass(frozen=True, eq=False)
class Dataset:
    path: Path
    examples: Sequence[Example]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def classes(self) -> list[Label]:
        """The distinct labels, sorted."""
        return sorted({example.label for example in self.examples})

    @property
    def files(self) -> list[Path]:
        """Those that no output may replace."""
        return [self.path, *(x.content for x in self.examples if isinstance(x.content, Path))]


def read_dataset(path: Path, split: str = "test") -> Dataset:
    """Lists the examples, without opening their files. `split` picks x_test and y_test, say, from
    an .npz that has several."""
    suffix = path.suffix.lower()
    if path.is_dir():
        return _from_folder(path)
    path.stat()  # so that a missing file is reported as that, whatever its suffix
    with naming(path):
        if suffix == ".npz":
            return _from_arrays(path, split)
        if suffix in sources.TABLE_SUFFIXES:
            return _from_table(path, path.read_bytes())
        raise InputError(
            "labelled data is a folder with a folder for each class, "
            "a .csv of files and labels, or an .npz"
        )


def is_labelled(path: Path, inputs: int) -> bool:
    """Whether a file is labelled data, and not plain values for a model with that many inputs."""
    suffix = path.suffix.lower()
    if suffix == ".npz":
        arrays = open_arrays(path)
        return isinstance(arrays, dict) and len(arrays) > inputs and bool(_label_candidates(arrays))
    if suffix in sources.TABLE_SUFFIXES:
        with path.open("rb") as file:
            start = file.read(_SNIFFED_BYTES).replace(b"\0", b"").lower()  # UTF-16 has zeros
        rows = [line for line in start.splitlines() if not line.startswith(b"#")]
        return any(name.encode() in row for name in sources.SUFFIXES for row in rows)
    return False


def _from_folder(path: Path) -> Dataset:
    examples: list[Example] = []
    left_out: list[Path] = []
    warnings = []
    for entry in sources.visible(path):
        if not entry.is_dir():
            left_out.append(entry)
        elif files := sources.walk(entry, left_out):
            examples += [Example(str(file), entry.name, file) for file in files]
        else:
            warnings.append(f"{entry} has no file that qrt reads, so it is not a class")
    if not examples:
        tables = [file for file in left_out if file.suffix.lower() == ".csv"]
        advice = f"if {tables[0]} lists its labels, name that" if tables else "make one for each"
        raise InputError(f"{path} has no folder with the files of a class: {advice}")
    return Dataset(path, examples, warnings=warnings + sources.about_left_out(left_out))


def _from_table(path: Path, data: bytes) -> Dataset:
    warnings: list[str] = []
    header, rows = _table_rows(decode(data, warnings))
    named = {at: sum(_is_file_name(cells[at]) for _, cells in rows) for at in range(len(header))}
    file_column = max(named, key=named.__getitem__)
    label_column = _label_column(header, [cells for _, cells in rows], file_column)
    # Windows writes its own separator, and accepts the other.
    names = [cells[file_column].replace("\\", "/") for _, cells in rows]
    folder = next((f for f in (path.parent, Path()) if any((f / n).exists() for n in names)), None)
    if folder is None:
        raise InputError(f"none of its files, such as {names[0]}, is in {path.resolve().parent}")
    examples = []
    for (line, cells), name in zip(rows, names):
        if not (name and cells[label_column]):
            raise InputError(f"line {line} has no {'label' if name else 'file'}")
        examples.append(Example(str(folder / name), cells[label_column], folder / name))
    notes = [f"the labels are column {label_column + 1} of {path}"] if len(header) > 2 else []
    return Dataset(path, examples, notes, [f"{path}: {warning}" for warning in warnings])


def _table_rows(text: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header, blank if there is none, and the numbered rows below it."""
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text, None), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise InputError(f"line {reader.line_num}: {error}") from error
        rows = [(line, cells) for line, cells in rows if any(cells) and cells[0][:2] != "# "]
        listing = [len(cells) > 1 and any(map(_is_file_name, cells)) for _, cells in rows]
        if sum(listing) > sum(any(map(_is_file_name, cells)) for _, cells in rows) / 2:
            first = listing.index(True)
            above = rows[first - 1][1] if first else []
            width = max(len(cells) for _, cells in rows[first:])
            padded = [(line, cells + [""] * (width - len(cells))) for line, cells in rows[first:]]
            return (above + [""] * width)[:width], padded
    raise InputError("it must have a file's name, with its suffix, and a label on each line")


def _is_file_name(cell: str) -> bool:
    return cell.lower().endswith(sources.SUFFIXES)


def _label_column(header: list[str], rows: list[list[str]], file_column: int) -> int:
    titles = [title.lower().replace(" ", "_") for title in header]
    columns = {at: cells for at, cells in enumerate(zip(*rows)) if at != file_column and any(cells)}
    for name in _LABEL_NAMES:
        if name in titles and titles.index(name) in columns:
            return titles.index(name)
    # Neither pandas's row numbers before the file, nor a count of the classes, is the label.
    row_numbers = tuple(map(str, range(len(rows))))
    left = [at for at, cells in columns.items() if at > file_column or cells != row_numbers]
    varying = [at for at in left if len(set(columns[at])) > 1] or list(columns)[-1:]
    if not varying:
        raise InputError("it has files, but no labels")
    if len(varying) > 1:
        numbers = " or ".join(str(at + 1) for at in varying)
        raise InputError(f"the labels could be column {numbers}: head the right one with 'label'")
    return varying[0]


def _from_arrays(path: Path, split: str) -> Dataset:
    arrays = open_arrays(path)
    if isinstance(arrays, ArrayOnDisk):
        raise InputError("it holds one array: write it with numpy.savez(file, x=..., y=...)")
    class_list = next((arrays.pop(name) for name in _CLASS_LIST_NAMES if name in arrays), None)
    notes = []
    in_split = {name: name.lower().split("_") for name in arrays}
    in_split = {name: words for name, words in in_split.items() if split in words}
    if 1 < len(in_split) < len(arrays):
        notes.append(f"of {path}, {' and '.join(in_split)} are used")
        arrays = {name: arrays[name] for name in in_split}
    key = _label_array(arrays)
    labels = _labels_of(arrays.pop(key).whole(), key)
    if class_list is not None and isinstance(labels[0], int):
        names = dict(enumerate(_labels_of(class_list.whole(), "the list of classes")))
        if unnamed := set(labels) - set(names):
            raise InputError(f"it names {len(names)} classes, but {key!r} has {min(unnamed)}")
        labels = [str(names[int(label)]) for label in labels]
    for name, array in arrays.items():
        if array.shape[:1] != (len(labels),):
            raise InputError(
                f"it has {len(labels)} labels, but {name!r} has shape {list(array.shape)}"
            )
    examples = [
        Example(f"{path}[{at}]", label, partial(read_row, path, arrays, at))
        for at, label in enumerate(labels)
    ]
    return Dataset(path, examples, notes)


def _label_candidates(arrays: Mapping[str, ArrayOnDisk]) -> list[str]:
    """Those that are named as labels are, or else the second of `numpy.savez(file, x, y)`."""
    by_name = [name for name in arrays if name.lower() in _LABEL_NAMES]
    by_word = [name for name in arrays if set(name.lower().split("_")) & set(_LABEL_NAMES)]
    by_place = ["arr_1"] if set(arrays) == {"arr_0", "arr_1"} else []
    return by_name or by_word or by_place


def _label_array(arrays: Mapping[str, ArrayOnDisk]) -> str:
    found = _label_candidates(arrays)
    if len(found) != 1 or len(arrays) < 2:
        raise InputError(
            f"it holds {', '.join(arrays) or 'nothing'}: it must have the samples as x, "
            "or under the inputs' names, and the labels as y"
        )
    return found[0]


def _labels_of(array: np.ndarray, name: str) -> list[Label]:
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and array.dtype.kind in "biuf" and ((array != 0).sum(1) == 1).all():
        array = (array != 0).argmax(1)  # one-hot rows
    if array.ndim == 1 and array.size:
        if array.dtype.kind in "SU":
            return [
                x.decode(errors="replace") if isinstance(x, bytes) else x for x in array.tolist()
            ]
        if array.dtype.kind in "biuf" and np.isfinite(array).all() and (array % 1 == 0).all():
            return [int(x) for x in array.tolist()]
    raise InputError(
        f"{name!r} is {array.dtype}{list(array.shape)}, "
        "but labels are whole numbers, names or one-hot rows"
    )

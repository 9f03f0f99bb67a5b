"""Labelled data: a folder for each class, a CSV of files and labels, or an .npz."""

from __future__ import annotations

import csv
import io
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from qrt.errors import InputError, naming
from qrt.io import sources
from qrt.io.files import File, Row, decode
from qrt.io.rows import ArrayOnDisk, open_arrays, read_row
from qrt.io.splits import Split, split_folders, split_of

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
    examples: Sequence[Example]  # of the split that was asked for, or all if there are no splits
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    validation: Sequence[Example] = ()  # beside a train split, if the data has such a split
    unused: Sequence[Example] = ()  # of the other splits

    @property
    def classes(self) -> list[Label]:
        """The distinct labels of `examples` and `validation`, sorted."""
        return sorted({example.label for example in (*self.examples, *self.validation)})

    @property
    def files(self) -> list[Path]:
        """Those that no output may replace."""
        every = (*self.examples, *self.validation, *self.unused)
        return [self.path, *(x.content for x in every if isinstance(x.content, Path))]


Parts = dict[Split | None, list[Example]]  # data without splits has the one key None


def read_dataset(path: Path, split: Literal["train", "test"] = "test") -> Dataset:
    """Lists the examples, without opening their files."""
    suffix = path.suffix.lower()
    notes: list[str] = []
    warnings: list[str] = []
    path.stat()  # so that a missing file is reported as that, whatever its suffix
    with naming(path):
        if path.is_dir():
            parts = _from_folder(path, warnings)
        elif suffix == ".npz":
            parts = _from_arrays(path)
        elif suffix in sources.TABLE_SUFFIXES:
            parts = _from_table(path, notes)
        else:
            raise InputError(
                "labelled data is a folder with a folder for each class, "
                "a .csv of files and labels, or an .npz"
            )
        if None in parts:
            return Dataset(path, parts[None], notes, warnings)
        chosen = _choose_split(parts, split)
    examples = parts.pop(chosen)
    validation = parts.pop("validation", []) if split == "train" else []
    notes.append(f"of {path}, the {chosen} split is used")
    unused = [example for part in parts.values() for example in part]
    return Dataset(path, examples, notes, warnings, validation, unused)


def _choose_split(parts: Parts, wanted: Split) -> Split:
    """Where the test split is missing or has no labels, the validation split is scored."""
    choices: list[Split] = [wanted, "validation"] if wanted == "test" else [wanted]
    if chosen := next((split for split in choices if parts.get(split)), None):
        return chosen
    others = " or ".join(str(split) for split in parts if parts[split])
    raise InputError(
        f"it has no labelled {wanted} split: to use the {others} split instead, "
        "name that folder, or save its samples apart and without the split's name"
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


def _from_folder(path: Path, warnings: list[str]) -> Parts:
    """A folder for each class, within the splits' folders or around them."""
    parts: Parts = defaultdict(list)
    left_out: list[Path] = []
    splits = split_folders(path)
    if splits:
        left_out += [entry for entry in sources.visible(path) if entry not in splits]
    for root in splits or [path]:
        for entry in sources.visible(root / root.name if _is_doubled(root) else root):
            if not entry.is_dir():
                left_out.append(entry)
                continue
            inner = {} if splits else split_folders(entry)
            for folder in inner or [entry]:
                files = sources.walk(folder, left_out)
                examples = [Example(str(file), entry.name, file) for file in files]
                parts[splits.get(root) or inner.get(folder)] += examples
                if not files:
                    warnings.append(f"{folder} has no file that qrt reads")
    parts = {split: examples for split, examples in parts.items() if examples}
    if not parts:
        tables = [file for file in left_out if file.suffix.lower() == ".csv"]
        advice = f"if {tables[0]} lists its labels, name that" if tables else "make one for each"
        holder = "its splits have" if splits else "it has"
        raise InputError(f"{holder} no folder with the files of a class: {advice}")
    if None in parts and len(parts) > 1:
        raise InputError(
            f"some classes have folders for splits, but {parts[None][0].label!r} has none: "
            "split all classes, or none"
        )
    warnings += sources.about_left_out(left_out)
    return parts


def _is_doubled(folder: Path) -> bool:
    """Unpacking train.zip into a folder of its name gives train/train."""
    return sources.folders_in(folder) == [folder / folder.name]


def _from_table(path: Path, notes: list[str]) -> Parts:
    header, rows = _table_rows(decode(path.read_bytes()))
    at_split = next((at for at, title in enumerate(header) if title.lower() == "split"), None)
    splits = [None if at_split is None else split_of(cells.pop(at_split)) for _, cells in rows]
    header = [title for at, title in enumerate(header) if at != at_split]
    named = {at: sum(_is_file_name(cells[at]) for _, cells in rows) for at in range(len(header))}
    file_column = max(named, key=named.__getitem__)
    label_column = _label_column(header, [cells for _, cells in rows], file_column)
    # Windows writes its own separator, and accepts the other.
    names = [cells[file_column].replace("\\", "/") for _, cells in rows]
    folder = next((f for f in (path.parent, Path()) if any((f / n).exists() for n in names)), None)
    if folder is None:
        raise InputError(f"none of its files, such as {names[0]}, is in {path.resolve().parent}")
    parts: Parts = defaultdict(list)
    for (line, cells), name, split in zip(rows, names, splits):
        if not (name and cells[label_column]):
            raise InputError(f"line {line} has no {'label' if name else 'file'}")
        parts[split].append(Example(str(folder / name), cells[label_column], folder / name))
    notes += [f"the labels are column {label_column + 1} of {path}"] if len(header) > 2 else []
    return parts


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


def _from_arrays(path: Path) -> Parts:
    arrays = open_arrays(path)
    if isinstance(arrays, ArrayOnDisk):
        raise InputError("it holds one array: write it with numpy.savez(file, x=..., y=...)")
    class_list = next((arrays.pop(name) for name in _CLASS_LIST_NAMES if name in arrays), None)
    by_split: dict[Split | None, dict[str, ArrayOnDisk]] = defaultdict(dict)
    for name, array in arrays.items():
        by_split[split_of(name)][name] = array
    labelled = {x: part for x, part in by_split.items() if x and _label_candidates(part)}
    if not labelled or len(by_split) == 1:  # x_test and y_test that were saved apart are no split
        return {None: _examples_in(path, arrays, class_list)}
    return {split: _examples_in(path, part, class_list) for split, part in labelled.items()}


def _examples_in(
    path: Path, arrays: dict[str, ArrayOnDisk], class_list: ArrayOnDisk | None
) -> list[Example]:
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
    return [
        Example(f"{path}[{at}]", label, partial(read_row, path, arrays, at))
        for at, label in enumerate(labels)
    ]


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

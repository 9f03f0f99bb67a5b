"""Labelled data: a folder for each class, a CSV of files and labels, or an .npz.

Text may also have a file for each class, or stand in the table itself.
"""

from __future__ import annotations

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import numpy as np

from qrt.errors import InputError, naming
from qrt.io import sources, text_tables
from qrt.io.files import File, Line, Row
from qrt.io.label_columns import LABEL_TITLES
from qrt.io.manifests import is_manifest, read_manifest
from qrt.io.rows import ArrayOnDisk, open_arrays, read_row
from qrt.io.splits import Split, split_folders, split_of, splits_among
from qrt.io.tables import as_title, whole_number
from qrt.io.text_files import read_texts

Label = int | str  # a class number, or the text that the data has
IsText = Callable[[Path], bool]  # whether the model takes that file as text

_CLASS_LIST_NAMES = ("classes", "class_names", "label_names", "target_names")
_NO_CLASS_NAMES = ("readme", "license", "licence", "labels", "classes", "vocab", "tokenizer")
_LONGEST_SYMBOL = 2  # in these, case matters: a and A, Co and CO
_ANNOTATED_PARTS = {"images", "labels", "annotations", "masks"}


@dataclass(frozen=True, eq=False)
class Example:
    name: str
    label: Label
    content: Path | Line | Callable[[], Row]

    def read(self) -> list[tuple[int, File | Row | Line]]:
        """What `read_steps` takes."""
        content = self.content
        if isinstance(content, Line):
            return [(0, content)]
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

    @cached_property
    def all_classes(self) -> list[Label]:
        """Of every split."""
        return sorted({*self.classes, *(example.label for example in self.unused)})

    @property
    def files(self) -> list[Path]:
        """Those that no output may replace."""
        every = (*self.examples, *self.validation, *self.unused)
        contents = (x.content.path if isinstance(x.content, Line) else x.content for x in every)
        return [self.path, *dict.fromkeys(x for x in contents if isinstance(x, Path))]


Parts = dict[Split | None, list[Example]]  # data without splits has the one key None


def read_dataset(
    path: Path, split: Literal["train", "test"] = "test", is_text: IsText | None = None
) -> Dataset:
    """Lists the examples, without opening their files, unless those are text."""
    suffix = path.suffix.lower()
    notes: list[str] = []
    warnings: list[str] = []
    path.stat()  # so that a missing file is reported as that, whatever its suffix
    with naming(path):
        if path.is_dir():
            parts = _from_folder(path, warnings, is_text)
        elif is_text and is_text(path) and not is_manifest(path):
            parts = _from_text_table(path, notes)
        elif suffix == ".npz":
            parts = _from_arrays(path)
        elif suffix in sources.TABLE_SUFFIXES:
            parts = _from_manifest(path, notes)
        else:
            raise InputError(
                "labelled data is a folder with a folder for each class, "
                "a .csv of files and labels, or an .npz"
            )
        if is_text:
            parts = {x: _line_by_line(part, is_text) for x, part in parts.items()}
        parts = _spelled_alike(parts, notes)
        if None in parts:
            return Dataset(path, parts[None], notes, warnings)
        chosen = _choose_split(parts, split)
    examples = parts.pop(chosen)
    validation = parts.pop("validation", []) if split == "train" else []
    notes.append(f"of {path}, the {chosen} split is used")
    unused = [example for part in parts.values() for example in part]
    return Dataset(path, examples, notes, warnings, validation, unused)


def _spelled_alike(parts: Parts, notes: list[str]) -> Parts:
    """dog, Dog and "dog." are one class, under its commonest spelling."""
    uses = Counter(example.label for part in parts.values() for example in part)
    commonest: dict[Label, Label] = {}
    ranked = sorted(uses, key=lambda label: (-uses[label], label != _plainly(label)))
    usual = {x: commonest.setdefault(_plainly(x), x) for x in ranked}
    notes += [f"{x!r} is taken for the class {usual[x]!r}" for x in usual if usual[x] != x]
    return {
        split: [x if usual[x.label] == x.label else replace(x, label=usual[x.label]) for x in part]
        for split, part in parts.items()
    }


def _plainly(label: Label) -> Label:
    name = unicodedata.normalize("NFC", str(label))
    if (number := whole_number(name)) is not None and not re.match(r"0\d", name):  # not 007
        return number
    is_word = len(name) > _LONGEST_SYMBOL
    return unicodedata.normalize("NFKC", name).casefold().removesuffix(".") if is_word else name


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
    return suffix in sources.TABLE_SUFFIXES and is_manifest(path)


def _from_folder(path: Path, warnings: list[str], is_text: IsText | None) -> Parts:
    """A folder for each class, within the splits' folders or around them."""
    parts: Parts = defaultdict(list)
    left_out: list[Path] = []
    splits = split_folders(path)
    if splits:
        left_out += [entry for entry in sources.visible(path) if entry not in splits]
    for root in splits or [path]:
        entries = sources.visible(root / root.name if _is_doubled(root) else root)
        class_files = _text_classes(entries, is_text) if is_text else set()
        for entry in entries:
            if entry in class_files:
                parts[splits.get(root)].append(Example(str(entry), entry.stem, entry))
                continue
            if not entry.is_dir():
                left_out.append(entry)
                continue
            inner = {} if splits else split_folders(entry)
            for folder in inner or [entry]:
                files = _class_files(folder, left_out, warnings)
                examples = [Example(str(file), entry.name, file) for file in files]
                parts[splits.get(root) or inner.get(folder)] += examples
    parts = {split: examples for split, examples in parts.items() if examples}
    if not parts:
        tables = [file for file in left_out if text_tables.is_table(file)]
        advice = f"if {tables[0]} lists its labels, name that" if tables else "make one for each"
        holder = "its splits have" if splits else "it has"
        raise InputError(f"{holder} no folder with the files of a class: {advice}")
    if None in parts and len(parts) > 1:
        raise InputError(
            f"some classes have folders for splits, but {parts[None][0].label!r} has none: "
            "split all classes, or none"
        )
    classes = {str(example.label).lower() for part in parts.values() for example in part}
    if "images" in classes and classes <= _ANNOTATED_PARTS:
        raise InputError(
            f"{' and '.join(sorted(classes))} are no classes, but the layout of a detector's data: "
            "make a folder for each class, or list the files and their labels in a .csv"
        )
    warnings += sources.about_left_out(left_out)
    return parts


def _text_classes(entries: Sequence[Path], is_text: IsText) -> set[Path]:
    """Where no folders are classes, files such as positive.txt and negative.txt are."""
    named = (x for x in entries if x.stem.lower() not in _NO_CLASS_NAMES)
    files = {x for x in named if x.suffix.lower() == ".txt" and is_text(x)}
    if any(entry.is_dir() for entry in entries) or splits_among(x.stem for x in files):
        return set()
    return files


def _line_by_line(examples: Sequence[Example], is_text: IsText) -> list[Example]:
    """Each text in a class's file is an example."""
    found = []
    for example in examples:
        if not (isinstance(path := example.content, Path) and path.is_file() and is_text(path)):
            found.append(example)
            continue
        with naming(path):
            found += (_text_example(x, example.label) for x in read_texts(File(path)) if x.text)
    return found


def _text_example(line: Line, label: Label) -> Example:
    return Example(f"{line.path}:{line.number}", label, line)


def _from_text_table(path: Path, notes: list[str]) -> Parts:
    parts: Parts = defaultdict(list)
    for line, label, split in text_tables.labelled_texts(File(path), notes):
        parts[split].append(_text_example(line, label))
    return parts


def _class_files(folder: Path, left_out: list[Path], warnings: list[str]) -> list[Path]:
    unread: list[Path] = []
    files = sources.walk(folder, unread)
    if unread and not files:
        raise InputError(
            f"{folder} has no file that qrt reads, only such as {unread[0].name}: "
            "convert them, or move the folder out if it is no class"
        )
    if not files:
        warnings.append(f"{folder} is empty, so it is not a class")
    left_out += unread
    return files


def _is_doubled(folder: Path) -> bool:
    """Unpacking train.zip into a folder of its name gives train/train."""
    return sources.folders_in(folder) == [folder / folder.name]


def _from_manifest(path: Path, notes: list[str]) -> Parts:
    parts: Parts = defaultdict(list)
    for file, label, split in read_manifest(path, notes):
        parts[split].append(Example(str(file), label, file))
    return parts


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
    by_name = [name for name in arrays if as_title(name) in LABEL_TITLES]
    by_word = [name for name in arrays if set(name.lower().split("_")) & set(LABEL_TITLES)]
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

"""Labelled data: a folder for each class, a table of files or of features, or an .npz.

Text may also have a file for each class, or stand in the table itself.
"""

from __future__ import annotations

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import numpy as np

from qrt.errors import InputError, naming
from qrt.format.metadata import Columns, LearningTask
from qrt.io import label_columns, numbers, sources, targets, text_tables
from qrt.io.files import File, Line, Row
from qrt.io.label_columns import LABEL_TITLES, Labelling
from qrt.io.manifests import is_manifest, read_manifest, starts_with_numbers
from qrt.io.rows import ArrayOnDisk, open_arrays, read_row
from qrt.io.sample_tables import SampleTable
from qrt.io.samples import Port
from qrt.io.splits import Split, split_folders, split_of, splits_among
from qrt.io.tables import as_title, whole_number
from qrt.io.targets import ANY_LABELS, Label, Values, Wanted
from qrt.io.text_files import read_texts

Content = Path | Line | Callable[[], Row]
IsText = Callable[[Path], bool]  # whether the model takes that file as text

_CLASS_LIST_NAMES = ("classes", "class_names", "label_names", "target_names")
_NO_CLASS_NAMES = ("readme", "license", "licence", "labels", "classes", "vocab", "tokenizer")
_LONGEST_SYMBOL = 2  # in these, case matters: a and A, Co and CO
_ANNOTATED_PARTS = {"images", "labels", "annotations", "masks"}


@dataclass(frozen=True, eq=False)
class Example:
    name: str
    label: Label  # empty where it has `values`
    content: Content
    values: Values = ()  # one for each of the dataset's `targets`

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
    task: LearningTask = "classification"
    targets: Sequence[Label] = ()  # the names of the quantities, or of the labels of "multilabel"
    has_label_lists: bool = False  # and not a column for each of the targets
    columns: Columns | None = None  # of the features, if it is a table of them

    @property
    def classes(self) -> list[Label]:
        """The distinct labels of `examples` and `validation`, sorted. Or else the `targets`."""
        if self.targets:
            return list(self.targets)
        return sorted({example.label for example in (*self.examples, *self.validation)})

    @cached_property
    def all_classes(self) -> list[Label]:
        """Of every split."""
        if self.targets:
            return self.classes
        return sorted({*self.classes, *(example.label for example in self.unused)})

    @property
    def files(self) -> list[Path]:
        """Those that no output may replace."""
        every = (*self.examples, *self.validation, *self.unused)
        contents = (x.content.path if isinstance(x.content, Line) else x.content for x in every)
        return [self.path, *dict.fromkeys(x for x in contents if isinstance(x, Path))]


Parts = dict[Split | None, list[Example]]  # data without splits has the one key None


def read_dataset(
    path: Path,
    split: Literal["train", "test"] = "test",
    is_text: IsText | None = None,
    wanted: Wanted = Wanted(),  # noqa: B008, as it is frozen
    ports: Sequence[Port] = (),
) -> Dataset:
    """Lists the examples, without opening their files, unless those are text.

    A table of features needs the model's `ports`.
    """
    suffix = path.suffix.lower()
    notes: list[str] = []
    warnings: list[str] = []
    titles: Sequence[Label] = [""]
    columns = None
    path.stat()  # so that a missing file is reported as that, whatever its suffix
    with naming(path):
        if wanted.columns and (path.is_dir() or suffix == ".npz"):
            raise InputError("it is no table, so it has no columns: leave out --target")
        if path.is_dir():
            parts = _from_folder(path, warnings, is_text)
            wanted = replace(wanted, task=wanted.task or "classification")
        elif is_text and is_text(path) and not is_manifest(path):
            lines, labelling = text_tables.labelled_texts(File(path), wanted, notes)
            parts, titles = _from_rows(labelling, [(f"{path}:{x.number}", x) for x in lines])
        elif suffix == ".npz":
            parts, titles = _from_arrays(path)
        elif suffix in sources.TABLE_SUFFIXES and ports and _has_features(path):
            table = _sample_table(path, ports, wanted)
            parts, titles = _from_samples(path, table, wanted, notes)
            columns = table.columns
        elif suffix in sources.TABLE_SUFFIXES:
            files, labelling = read_manifest(path, wanted, notes)
            parts, titles = _from_rows(labelling, [(str(file), file) for file in files])
        else:
            raise InputError(
                "labelled data is a folder with a folder for each class, "
                "a .csv of files or features with their labels, or an .npz"
            )
        if is_text:
            parts = {x: _line_by_line(part, is_text) for x, part in parts.items()}
        every = [example for part in parts.values() for example in part]
        task, names, settled = _settled(every, titles, wanted, notes)
        in_order = iter(settled)
        parts = {x: [next(in_order) for _ in part] for x, part in parts.items()}
        chosen = None if None in parts else _choose_split(parts, split)
    examples = parts.pop(chosen)
    validation = parts.pop("validation", []) if split == "train" else []
    if chosen:
        notes.append(f"of {path}, the {chosen} split is used")
    unused = [example for part in parts.values() for example in part]
    has_lists = task == "multilabel" and not every[0].values
    about = task, names, has_lists, columns
    return Dataset(path, examples, notes, warnings, validation, unused, *about)


def _settled(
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
            lines = (line for line in read_texts(File(path)) if line.text)
            found += (replace(example, name=f"{path}:{x.number}", content=x) for x in lines)
    return found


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


def _example(name: str, label: Label | Values, content: Content) -> Example:
    if isinstance(label, tuple):
        return Example(name, "", content, label)
    return Example(name, label, content)


def _from_rows(
    labelling: Labelling, samples: Sequence[tuple[str, Content]]
) -> tuple[Parts, Sequence[Label]]:
    """Of each row, `samples` has the name and the content."""
    parts: Parts = defaultdict(list)
    for (name, content), (_, label, split) in zip(samples, labelling.rows):
        parts[split].append(_example(name, label, content))
    return parts, labelling.titles


def _from_samples(
    path: Path, table: SampleTable, wanted: Wanted, notes: list[str]
) -> tuple[Parts, Sequence[Label]]:
    if not table.has_a_whole_row:
        table.samples()  # which names the first gap, once
    table.targets = label_columns.labels_among(table.table, table.targets, wanted)
    notes += (f"{path}: {note}" for note in table.notes(with_targets=True))
    labelling = label_columns.read_labels(table.table, table.targets, table.splits, wanted)
    samples = dict(zip((row.line for row in table.table.rows), _rows_of(path, table)))
    return _from_rows(labelling, [samples[one.row.line] for one in labelling.rows])


def feature_rows(path: Path, ports: Sequence[Port]) -> Dataset | None:
    """The train split without labels, if it is a table with a sample in each row beside others."""
    if path.suffix.lower() not in sources.TABLE_SUFFIXES or not path.is_file() or ports[0].text:
        return None
    try:
        table = _sample_table(path, ports, ANY_LABELS)
    except InputError:  # Reading it as plain numbers reports that.
        return None
    if not table.has_more_than_numbers:
        return None
    notes = [f"{path}: {note}" for note in table.notes(with_targets=False)]
    split = "train" if "train" in table.splits else table.splits[0]
    if split:
        notes.append(f"of {path}, the {split} split is used")
    rows = (row for row, own in zip(_rows_of(path, table), table.splits) if own == split)
    return Dataset(path, [Example(name, "", content) for name, content in rows], notes)


def _has_features(path: Path) -> bool:
    return not is_manifest(path) and starts_with_numbers(path)


def _sample_table(path: Path, ports: Sequence[Port], wanted: Wanted) -> SampleTable:
    if len(ports) != 1:
        raise InputError(f"a table feeds one input, and the model has {len(ports)}: use an .npz")
    return SampleTable(path.read_bytes(), ports[0], wanted)


def _rows_of(path: Path, table: SampleTable) -> list[tuple[str, Content]]:
    """A row with a gap fails when it is read, as a damaged file does."""

    def read(name: str, at: int) -> Row:
        with naming(name):
            return Row(Path(name), {"": table.sample(at)})

    names = (f"{path}:{row.line}" for row in table.table.rows)
    return [(name, partial(read, name, at)) for at, name in enumerate(names)]


def _from_arrays(path: Path) -> tuple[Parts, Sequence[Label]]:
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
    labelled = {x: part for x, part in by_split.items() if x and _label_candidates(part)}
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
        _example(f"{path}[{at}]", label, partial(read_row, path, arrays, at))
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

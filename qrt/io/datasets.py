"""Labelled data: a folder for each class, a table of files or of features, or an .npz.

Text may also have a file for each class, or stand in the table itself.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from qrt.errors import InputError, naming
from qrt.io import label_columns, sources, text_tables
from qrt.io.class_folders import read_class_folders
from qrt.io.examples import Content, Dataset, Example, IsText, Parts, labelled_example
from qrt.io.files import File, Row
from qrt.io.label_columns import Labelling
from qrt.io.label_settling import settle_labels
from qrt.io.labelled_arrays import label_candidates, read_labelled_arrays
from qrt.io.manifests import is_manifest, read_manifest, starts_with_numbers
from qrt.io.rows import open_arrays
from qrt.io.sample_tables import SampleTable
from qrt.io.samples import Port
from qrt.io.splits import Split
from qrt.io.targets import ANY_LABELS, Label, Wanted
from qrt.io.text_files import read_texts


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
            parts = read_class_folders(path, warnings, is_text)
            wanted = replace(wanted, task=wanted.task or "classification")
        elif is_text and is_text(path) and not is_manifest(path):
            lines, labelling = text_tables.labelled_texts(File(path), wanted, notes)
            parts, titles = _from_rows(labelling, [(f"{path}:{x.number}", x) for x in lines])
        elif suffix == ".npz":
            parts, titles = read_labelled_arrays(path)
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
        task, names, settled = settle_labels(every, titles, wanted, notes)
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
        return isinstance(arrays, dict) and len(arrays) > inputs and bool(label_candidates(arrays))
    return suffix in sources.TABLE_SUFFIXES and is_manifest(path)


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


def _from_rows(
    labelling: Labelling, samples: Sequence[tuple[str, Content]]
) -> tuple[Parts, Sequence[Label]]:
    """Of each row, `samples` has the name and the content."""
    parts: Parts = defaultdict(list)
    for (name, content), (_, label, split) in zip(samples, labelling.rows):
        parts[split].append(labelled_example(name, label, content))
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

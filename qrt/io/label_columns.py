"""Which columns of a table have the labels and the splits, whatever its samples are."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from qrt.errors import InputError
from qrt.io import numbers
from qrt.io.sources import is_input, some_of
from qrt.io.splits import Split, split_of, splits_among
from qrt.io.tables import MISSING, Table, TableRow, as_title, title_words
from qrt.io.targets import Values, Wanted, is_quantity, list_separator

LABEL_TITLES = ("label", "labels", "y", "target", "targets", "class", "category", "classname")

_SPLIT_TITLES = ("split", "subset", "partition")
_ID_TITLES = ("index", "idx", "unnamed0", "row", "rownames", "no", "nr")
# Columns of true and false, with the split that each value stands for.
_FLAGS: dict[str, tuple[Split, Split]] = {
    **dict.fromkeys(("istrain", "istraining", "train"), ("test", "train")),
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("train", "validation")),
    **dict.fromkeys(("istest", "test"), ("train", "test")),
}
_TRUTHS = {"false": 0, "0": 0, "no": 0, "true": 1, "1": 1, "yes": 1}
_SAMPLED_ROWS = 50


class Labelled(NamedTuple):
    row: TableRow
    label: str | Values  # the cell of one column, or the numbers of several
    split: Split | None


class Labelling(NamedTuple):
    titles: list[str]  # of the labels' columns, and empty where one has none
    rows: list[Labelled]


def labelled_rows(
    table: Table,
    at_sample: int,
    path: Path,
    wanted: Wanted,
    notes: list[str],
    titles: Sequence[str] = LABEL_TITLES,
    names: Sequence[str] = (),
) -> Labelling:
    """Of a table whose samples are in one column. `names` are those of the rows' files, if any."""
    columns = [table.column(at) for at in range(table.width)]
    at_split, splits = find_splits(table, columns, names)
    table.refuse_long_rows()
    others = [at for at in range(table.width) if at not in (at_sample, at_split)]
    found = named_columns(table, others, wanted, titles)
    found = labels_among(table, found or _varying(table, columns, others, at_sample), wanted)
    if table.width > 2 and not (wanted.columns or are_titled(table, found, titles)):
        notes.append(f"the labels are column {some_of([str(at + 1) for at in found])} of {path}")
    if not list_separator(set(columns[found[0]]), table.title(found[0])):
        numeric = [at for at in found if all(map(numbers.is_number, filter(None, columns[at])))]
        numbers.refuse_ambiguous_commas(table, numeric)
    return read_labels(table, found, splits, wanted)


def read_labels(
    table: Table, places: Sequence[int], splits: Sequence[Split | None], wanted: Wanted
) -> Labelling:
    """From those columns. A split that has no labels, as a contest's, is left out."""
    titles = [table.title(at) for at in places]
    columns = [_label_cells(table, at) for at in places]
    cells = list(zip(*columns))
    labels: Sequence[str | Values] = columns[0]
    if len(columns) > 1:
        labels = list(map(tuple, np.transpose(list(map(_numbers, columns))).tolist()))
    is_list = wanted.task == "multilabel" or (
        not wanted.task and list_separator(set(columns[0]), titles[0])
    )
    may_be_empty = len(columns) == 1 and is_list
    labelled = {split for split, own in zip(splits, cells) if any(own)}
    rows = []
    for row, own, label, split in zip(table.rows, cells, labels, splits):
        if labelled and split not in labelled:
            continue
        if not (all(own) or may_be_empty):
            raise InputError(f"line {row.line} has no label: fill it in, or remove the line")
        if not isinstance(label, str) and not np.isfinite(label).all():
            cell = own[np.isfinite(label).argmin()]
            raise InputError(f"line {row.line}: {cell!r} is not a plain number, such as -1234.5")
        rows.append(Labelled(row, label, split))
    return Labelling(titles, rows)


def _label_cells(table: Table, at: int) -> list[str]:
    """Empty where one is missing. R writes NA there, but beside a code such as EU it is a label."""
    cells = table.column(at)
    distinct = set(cells)
    missing = set(filter(MISSING.fullmatch, distinct))
    if not any(len(x) == 2 and x.isalpha() and x.isupper() for x in distinct - {"NA"}):
        missing.add("NA")
    return ["" if cell in missing else cell for cell in cells]


def _numbers(cells: Sequence[str]) -> np.ndarray:
    return numbers.column_values([str(_TRUTHS.get(cell.lower(), cell)) for cell in cells])


def named_columns(
    table: Table, among: Sequence[int], wanted: Wanted, titles: Sequence[str] = LABEL_TITLES
) -> list[int]:
    """Those that --target names, or that are headed as the model's outputs or as labels are."""
    if wanted.columns:
        return [_column_called(name, table, among) for name in wanted.columns]

    def headed(titles: Sequence[str]) -> list[int]:
        return [at for at in table.headed(map(as_title, titles)) if at in among]

    outputs = headed(wanted.names)
    if len(set(outputs)) < len(wanted.names):
        outputs = []
    if outputs and wanted.task in ("regression", "multilabel"):
        return outputs
    if headed(["x"]):  # Then y is a coordinate.
        titles = [title for title in titles if title != "y"]
    prefixed = [at for at in among if title_words(table.title(at))[:1] in (["label"], ["target"])]
    filled = [at for at in headed(titles) if any(table.column(at))]
    return filled[:1] or headed(titles)[:1] or outputs or (prefixed if len(prefixed) > 1 else [])


def _column_called(name: str, table: Table, among: Sequence[int]) -> int:
    exact = [at for at in among if table.title(at) == name]
    by_number = [int(name) - 1] if name.isdecimal() else []
    for at in (*exact, *table.headed([as_title(name)]), *by_number):
        if at in among:
            return at
    choices = some_of([table.name_of(at) for at in among])
    raise InputError(f"--target {name} is none of the columns that could have labels: {choices}")


def are_titled(table: Table, places: Sequence[int], titles: Sequence[str] = LABEL_TITLES) -> bool:
    return set(places) <= set(table.headed(titles))


def is_id(table: Table, at: int) -> bool:
    """By its title. That of pandas's index is empty."""
    title = table.title(at)
    if at == 0 and table.header and as_title(title) in ("", *_ID_TITLES):
        return title != "NO"  # nitric oxide
    return title_words(title)[-1:] == ["id"] or as_title(title) == "index"


def labels_among(table: Table, places: Sequence[int], wanted: Wanted) -> list[int]:
    """One column, or several that all hold quantities or all hold flags."""
    if not places:
        raise InputError("it has no labels: add a column headed 'label', or give --target")
    if len(places) == 1 or wanted.columns:
        return list(places)
    cells = {at: set(_label_cells(table, at)) - {""} for at in places}
    values = [_numbers(list(own)) for own in cells.values()]
    are_flags = all(np.isin(own, (0, 1)).all() for own in values)
    are_numbers = not any(np.isnan(own).any() for own in values)
    if are_flags or (
        are_numbers and (wanted.task == "regression" or all(map(is_quantity, values)))
    ):
        return list(places)
    if len(known := [at for at in places if cells[at] <= set(wanted.names)]) == 1:
        return known
    if not wanted.needs_task:
        return list(places[-1:])
    raise InputError(
        f"the labels could be column {' or '.join(str(at + 1) for at in places)}: "
        "head the right one with 'label', or name each with --target"
    )


def find_splits(
    table: Table, columns: list[list[str]], names: Sequence[str] = ()
) -> tuple[int | None, list[Split | None]]:
    """The column that gives each row's split, if one does and not the files' folders."""
    others = [at for at in range(table.width) if at not in table.headed(LABEL_TITLES)[:1]]
    by_values = [at for at in others if len(others) > 1 and _are_splits(columns[at], table)]
    if found := [at for at in table.headed(_SPLIT_TITLES) if at in others] or by_values:
        for (line, _), cell in zip(table.rows, columns[found[0]]):
            if split_of(cell) is None:
                raise InputError(f"line {line}: the split {cell!r} must be train, val or test")
        return found[0], list(map(split_of, columns[found[0]]))
    for title, meanings in _FLAGS.items():
        for at in (at for at in table.headed([title]) if at in others):
            # Among a flag for each label, "train" is a vehicle.
            is_label = not title.startswith("is") and sum(map(_are_flags, columns)) > 2
            if _are_flags(columns[at]) and not is_label:
                return at, [meanings[_TRUTHS[cell.lower()]] for cell in columns[at]]
    for folders in zip(*(PurePosixPath(name).parent.parts for name in names)):
        if len(by_folder := splits_among(set(folders))) == len(set(folders)):
            return None, [by_folder[folder] for folder in folders]
    return None, [None] * len(table.rows)


def _are_flags(cells: list[str]) -> bool:
    return all(cell.lower() in _TRUTHS for cell in cells)


def _are_splits(cells: list[str], table: Table) -> bool:
    """In a table of two columns, train and test are the labels."""
    if not any(map(split_of, cells[:_SAMPLED_ROWS])):
        return False
    named = [cell for cell in cells if not is_input(cell) and split_of(cell)]
    is_mostly = 2 * len(named) > len(cells) and len(set(map(split_of, named))) > 1
    return table.width > 2 and (is_mostly or len(named) == len(cells))


def _varying(
    table: Table, columns: list[list[str]], among: Sequence[int], at_sample: int
) -> list[int]:
    """Neither ids, nor row numbers before the sample, nor a count of the classes, are labels."""
    left = [at for at in among if any(columns[at])]
    row_numbers = [[str(first + at) for at in range(len(table.rows))] for first in (0, 1)]
    unnumbered = [at for at in left if at > at_sample or columns[at] not in row_numbers]
    varying = [at for at in unnumbered if len(set(columns[at])) > 1]
    return [at for at in varying if not is_id(table, at)] or varying or left[-1:]

"""Which columns of a table have the labels and the splits, whatever its samples are."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from qrt.errors import InputError
from qrt.io.sources import is_input
from qrt.io.splits import Split, split_of, splits_among
from qrt.io.tables import MISSING, Table, TableRow

LABEL_TITLES = ("label", "labels", "y", "target", "targets", "class", "category", "classname")

_SPLIT_TITLES = ("split", "subset", "partition")
# Columns of true and false, with the split that each value stands for.
_FLAGS: dict[str, tuple[Split, Split]] = {
    **dict.fromkeys(("istrain", "istraining", "train"), ("test", "train")),
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("train", "validation")),
    **dict.fromkeys(("istest", "test"), ("train", "test")),
}
_TRUTHS = {"false": 0, "0": 0, "no": 0, "true": 1, "1": 1, "yes": 1}


def labelled_rows(
    table: Table,
    at_sample: int,
    path: Path,
    notes: list[str],
    titles: Sequence[str] = LABEL_TITLES,
    names: Sequence[str] = (),
) -> list[tuple[TableRow, str, Split | None]]:
    """Each row, label and split. A split that has no labels, as a contest's, is left out.

    `names` are those of the rows' files, if the samples are files.
    """
    columns = [table.column(at) for at in range(table.width)]
    at_split, splits = _splits(table, columns, names)
    at_label = _label_column(table, columns, at_sample, at_split, titles)
    if table.width > 2 and at_label not in table.headed(titles):
        notes.append(f"the labels are column {at_label + 1} of {path}")
    labels = ["" if MISSING.fullmatch(label) else label for label in columns[at_label]]
    labelled = {split for split, label in zip(splits, labels) if label}
    entries = []
    for row, label, split in zip(table.rows, labels, splits):
        if label:
            entries.append((row, label, split))
        elif split in labelled or not labelled:
            raise InputError(f"line {row.line} has no label: fill it in, or remove the line")
    return entries


def _splits(
    table: Table, columns: list[list[str]], names: Sequence[str]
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
            if all(cell.lower() in _TRUTHS for cell in columns[at]):
                return at, [meanings[_TRUTHS[cell.lower()]] for cell in columns[at]]
    for folders in zip(*(PurePosixPath(name).parent.parts for name in names)):
        if len(by_folder := splits_among(set(folders))) == len(set(folders)):
            return None, [by_folder[folder] for folder in folders]
    return None, [None] * len(table.rows)


def _are_splits(cells: list[str], table: Table) -> bool:
    """In a table of two columns, train and test are the labels."""
    named = [cell for cell in cells if not is_input(cell) and split_of(cell)]
    is_mostly = 2 * len(named) > len(cells) and len(set(map(split_of, named))) > 1
    return table.width > 2 and (is_mostly or len(named) == len(cells))


def _label_column(
    table: Table,
    columns: list[list[str]],
    at_sample: int,
    at_split: int | None,
    titles: Sequence[str],
) -> int:
    table.refuse_long_rows()
    left = [
        at for at, cells in enumerate(columns) if at not in (at_sample, at_split) and any(cells)
    ]
    if headed := [at for at in table.headed(titles) if at not in (at_sample, at_split)]:
        left = [at for at in headed if at in left][:1]
    # Neither row numbers before the sample, nor a count of the classes, is the label.
    count = len(table.rows)
    row_numbers = [[str(first + at) for at in range(count)] for first in (0, 1)]
    unnumbered = [at for at in left if at > at_sample or columns[at] not in row_numbers]
    varying = [at for at in unnumbered if len(set(columns[at])) > 1] or left[-1:]
    if not varying:
        raise InputError("it has no labels: add a column headed 'label'")
    if len(varying) > 1:
        numbers = " or ".join(str(at + 1) for at in varying)
        raise InputError(f"the labels could be column {numbers}: head the right one with 'label'")
    return varying[0]

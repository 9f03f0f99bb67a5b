"""Tables of files or other samples, with their labels and perhaps their splits."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from qrt.errors import InputError
from qrt.io.files import decode
from qrt.io.sources import is_input
from qrt.io.splits import Split, split_of, splits_among
from qrt.io.tables import MISSING, Table, TableRow, read_table

LABEL_TITLES = ("label", "labels", "y", "target", "targets", "class", "category", "classname")

_SAMPLED_BYTES = 2**16  # less than the longest cell that `csv` takes, which a stray quote opens
_SPLIT_TITLES = ("split", "subset", "partition")
# Columns of true and false, with the split that each value stands for.
_FLAGS: dict[str, tuple[Split, Split]] = {
    **dict.fromkeys(("istrain", "istraining", "train"), ("test", "train")),
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("train", "validation")),
    **dict.fromkeys(("istest", "test"), ("train", "test")),
}
_TRUTHS = {"false": 0, "0": 0, "no": 0, "true": 1, "1": 1, "yes": 1}


def is_manifest(path: Path) -> bool:
    with path.open("rb") as file:
        table = read_table(decode(file.read(_SAMPLED_BYTES), errors="replace"), _lists_a_file)
    return 2 * sum(_lists_a_file(cells) for _, cells in table.rows) > len(table.rows)


def read_manifest(path: Path, notes: list[str]) -> list[tuple[Path, str, Split | None]]:
    """Each file, label and split."""
    table = read_table(decode(path.read_bytes()), _lists_a_file)
    if not table.rows:
        raise InputError(
            "it must have a file's name, with its suffix, and a label on each line. "
            "A table of texts and labels needs --tokenizer"
        )
    at_file = max(range(table.width), key=lambda at: sum(map(is_input, table.column(at))))
    names = [name.replace("\\", "/") for name in table.column(at_file)]  # Windows accepts both
    for (line, _), name in zip(table.rows, names):
        if not is_input(name):
            raise InputError(f"line {line} has no file that qrt reads: mend or remove the line")
    labelled = labelled_rows(table, at_file, path, notes, names=names)
    folder = next((f for f in (path.parent, Path()) if any((f / n).is_file() for n in names)), None)
    if folder is None:
        raise InputError(f"none of its files, such as {names[0]}, is in {path.resolve().parent}")
    by_line = {row.line: name for row, name in zip(table.rows, names)}
    return [(folder / by_line[row.line], label, split) for row, label, split in labelled]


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


def _lists_a_file(cells: list[str]) -> bool:
    return any(map(is_input, cells))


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

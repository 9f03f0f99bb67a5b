"""Tables of files, with their labels and perhaps their splits."""

from __future__ import annotations

from pathlib import Path

from qrt.errors import InputError
from qrt.io.files import decode
from qrt.io.label_columns import Labelling, labelled_rows
from qrt.io.numbers import has_values
from qrt.io.sources import is_input
from qrt.io.tables import IsData, Table, read_table
from qrt.io.targets import Wanted

_SAMPLED_BYTES = 2**16  # less than the longest cell that `csv` takes, which a stray quote opens


def is_manifest(path: Path) -> bool:
    table = _first_rows(path, _lists_a_file)
    return 2 * sum(_lists_a_file(cells) for _, cells in table.rows) > len(table.rows)


def starts_with_numbers(path: Path) -> bool:
    return bool(_first_rows(path, has_values).rows)


def _first_rows(path: Path, is_data: IsData) -> Table:
    with path.open("rb") as file:
        return read_table(decode(file.read(_SAMPLED_BYTES), errors="replace"), is_data)


def read_manifest(path: Path, wanted: Wanted, notes: list[str]) -> tuple[list[Path], Labelling]:
    """The file of each row that has a label."""
    table = read_table(decode(path.read_bytes()), _lists_a_file)
    if not table.rows:
        raise InputError(
            "it must have a file's name, with its suffix, and a label on each line, or else "
            "numbers and a label. A table of texts and labels needs --tokenizer"
        )
    at_file = max(range(table.width), key=lambda at: sum(map(is_input, table.column(at))))
    names = [name.replace("\\", "/") for name in table.column(at_file)]  # Windows accepts both
    for (line, _), name in zip(table.rows, names):
        if not is_input(name):
            raise InputError(f"line {line} has no file that qrt reads: mend or remove the line")
    labelled = labelled_rows(table, at_file, path, wanted, notes, names=names)
    folder = next((f for f in (path.parent, Path()) if any((f / n).is_file() for n in names)), None)
    if folder is None:
        raise InputError(f"none of its files, such as {names[0]}, is in {path.resolve().parent}")
    by_line = {row.line: name for row, name in zip(table.rows, names)}
    return [folder / by_line[one.row.line] for one in labelled.rows], labelled


def _lists_a_file(cells: list[str]) -> bool:
    return any(map(is_input, cells))

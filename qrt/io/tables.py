"""Numbers written as text: CSV and its relatives, and JSON."""

from __future__ import annotations

import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable

import numpy as np

from qrt.errors import InputError
from qrt.io.files import decode

Rows = list[tuple[int, list[str]]]  # the cells of each line that has any, with the line's number

_COMMENT = re.compile(r"(^|\s)#\s.*")  # not a spreadsheet's #DIV/0! or ####
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_SURELY_DECIMAL = re.compile(r"-0,\d+|.*,0\d+")  # nobody writes the whole numbers -0 or 05
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_MISSING = re.compile(r"(?i)N/?A|NULL|NONE|\?|#N/A|#[A-Z/0]+[!?]")  # the last is a spreadsheet's
_MISTYPED = re.compile(r"[-+($€£ ]*\d[\d.,' ]*[-)%$€£ ]*")
_BOOLEANS = {"true": 1, "false": 0}


def parse_table(
    data: bytes,
    fits: Callable[[np.ndarray], bool] = lambda _: True,
    warnings: list[str] | None = None,
) -> np.ndarray:
    """A matrix. Blank rows, `#` comments, and titles and headers above the numbers are skipped.

    A line such as 1,5 is two numbers or one. If the file does not show which, `fits` is asked.
    """
    warnings = [] if warnings is None else warnings
    text = unicodedata.normalize("NFKC", decode(data)).replace("\N{MINUS SIGN}", "-")
    lines = [_COMMENT.sub("", line).strip(" \n") for line in io.StringIO(text, newline=None)]
    # A title or a header may hold any punctuation, so the last line of numbers decides.
    last = next((line for line in reversed(lines) if re.search(r"\d", line)), "")
    delimiter = next((mark for mark in ";\t|," if mark in last.strip()), " ")
    header, rows = _header_and_rows(lines, delimiter)
    column = [(line, [lines[line - 1]]) for line, _ in rows]
    if delimiter == "," and len(header) != 2 and all(_is_number(cell) for _, (cell,) in column):
        rows = _column_or_pairs(column, rows, len(header) == 1, fits, warnings)
    table = _matrix(rows)
    if table.shape[1] == 1 and (gap := _first_gap(rows, text)):
        warnings.append(
            f"line {gap} is blank: if a value is missing there, those below it moved up"
        )
    if min(table.shape) > 1 and (table[0] == np.arange(table.shape[1])).all():
        warnings.append(
            "the first row counts from 0, as pandas heads its columns, but is read as data: "
            "if it is a header, remove it"
        )
    return table


def _first_gap(rows: Rows, text: str) -> int | None:
    """A blank line in one column is an empty cell, unless all values are spaced alike."""
    numbers = [line for line, _ in rows]
    if len(set(np.diff(numbers).tolist())) < 2:
        return None
    lines = list(io.StringIO(text, newline=None))
    return next((n for n in range(numbers[0], numbers[-1]) if not lines[n - 1].strip()), None)


def _column_or_pairs(
    column: Rows,
    pairs: Rows,
    has_title: bool,
    fits: Callable[[np.ndarray], bool],
    warnings: list[str],
) -> Rows:
    """For lines that could each be one number with a decimal comma."""
    lines = [cell for _, (cell,) in column]
    column_fits, pairs_fit = (fits(np.empty((len(lines), width))) for width in (1, 2))
    if not column_fits:
        return pairs
    is_shown = has_title or any("," not in x or _SURELY_DECIMAL.fullmatch(x) for x in lines)
    if is_shown or not pairs_fit:
        return column
    warnings.append(
        f"line {column[0][0]}: {lines[0]!r} is read as two numbers: if the comma marks "
        "decimals, write a point instead, and if it does not, head the two columns with names"
    )
    return pairs


def _matrix(rows: Rows) -> np.ndarray:
    _refuse_ambiguous_commas(rows)
    width = len(rows[0][1])
    matrix = []
    for line, cells in rows:
        try:
            matrix.append([_number(cell) for cell in cells])
        except ValueError:
            column, cell = next((at, c) for at, c in enumerate(cells, 1) if not _is_number(c))
            raise InputError(
                f"line {line}, column {column}: {cell!r} is not a plain number, such as -1234.5"
            ) from None
        if len(cells) != width:
            raise InputError(
                f"line {line} has {len(cells)} values, but line {rows[0][0]} has {width}"
            )
    return np.array(matrix)


def parse_json(
    data: bytes, warnings: list[str] | None = None
) -> np.ndarray | dict[str, np.ndarray]:
    """Nested lists, or an object that has them under the inputs' names."""
    try:
        value = json.loads(decode(data, warnings), object_pairs_hook=_unique)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"it is not JSON: {error}") from error
    if isinstance(value, dict):
        return {name: _array(item) for name, item in value.items()}
    return _array(value)


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(dict(pairs)) != len(pairs):
        raise InputError("an object has the same key twice")
    return dict(pairs)


def _array(value: object) -> np.ndarray:
    try:
        array = np.array(value)
    except ValueError as error:
        raise InputError("its lists differ in length, so they make no array") from error
    if array.dtype == object:
        raise InputError("its lists must hold only numbers or only strings, and no null")
    return array


def _header_and_rows(lines: list[str], delimiter: str) -> tuple[list[str], Rows]:
    rows = _rows(lines, delimiter)
    header: list[str] = []
    while rows and _is_header(rows[0][1]):
        _, header = rows.pop(0)
    if not rows:
        raise InputError("there are no numbers in it")
    return header, rows


def _is_header(cells: list[str]) -> bool:
    """A first value that is missing or mistyped is an error, and must not pass for a title."""
    if len(cells) == 1 and _MISTYPED.fullmatch(cells[0]):
        return False
    return not any(_is_number(cell) or _MISSING.fullmatch(cell) for cell in cells)


def _rows(lines: list[str], delimiter: str) -> Rows:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append((reader.line_num, cells))
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: {error}") from error
    return rows


def _refuse_ambiguous_commas(rows: Rows) -> None:
    """1,234 is a fraction only in a file whose other numbers show that commas are decimal."""
    cells = [(line, cell) for line, row in rows for cell in row]
    commas = [(line, cell) for line, cell in cells if _DECIMAL_COMMA.fullmatch(cell)]
    if commas and (
        all(_THOUSANDS.fullmatch(cell) for _, cell in commas) or any("." in c for _, c in cells)
    ):
        line, cell = commas[0]
        raise InputError(
            f"line {line}: the comma in {cell!r} could mark decimals or thousands: "
            "write numbers with a decimal point, and without grouping"
        )


def _number(cell: str) -> int | float:
    if cell.lower() in _BOOLEANS:
        return _BOOLEANS[cell.lower()]
    if re.fullmatch(r"[-+]?\d{1,18}", cell):
        return int(cell)  # float64 would round a large identifier
    return float(cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell)


def _is_number(cell: str) -> bool:
    try:
        _number(cell)
    except ValueError:
        return False
    return True

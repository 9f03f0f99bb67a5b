"""Numbers written as text: a table, or JSON."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from qrt.errors import InputError
from qrt.io.files import decode
from qrt.io.tables import MISSING, Table, TableRow, lines_of, read_table

Fits = Callable[[np.ndarray], bool]  # whether the input takes an array of that shape

_COMMENT = re.compile(r"(?m) #[ \t][^\r\n]*")  # after a line's values
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_SURELY_DECIMAL = re.compile(r"-0,\d+|.*,0\d+")  # nobody writes the whole numbers -0 or 05
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_MISTYPED = re.compile(r"(?i)[-+($€£ ]*\d[\d.]*([,' ]\d{3})*([.,]\d+)?[-)%$€£ ]*|NA|NONE|\?")
# A value with words or signs around it: about 1.5, <0.1, 1.5 kg, l.5. Or a word in place of one.
_NEARLY_A_VALUE = re.compile(
    r"(?i)((about|around|approx\w*|ca|circa|roughly|over|under)\.? ?|[<>=~\u2248\u00b1+-]+ ?)?\d.*"
    r"|[lo]\.\d+|[-\u2013\u2014]|tbd|missing|unknown|n\.a\.|error"
)
_QUANTITY = re.compile(r"[-+($€£ ]*\d[\d.,' ]*([eE][-+]?\d+)? ?[^\d\s]{0,4}")
_BOOLEANS = {"true": 1, "false": 0}
_LONGEST_CHANCE_COUNT = 3  # a row of data may well be 0,1,2


def parse_table(data: bytes, fits: Fits = lambda _: True) -> np.ndarray:
    """A matrix. Where the text can be read in two ways, only `fits` may choose between them."""
    # Words are only skipped here, so it does not matter which encoding they have.
    text = _COMMENT.sub("", _plain(decode(data, errors="replace")).replace("\t# ", " # "))
    table = read_table(text, has_values)
    if not table.rows:
        raise InputError("there are no numbers in it")
    rows = _without_words(_without_row_numbers(table), fits)
    if _has_decimal_commas(table, fits):
        rows = [TableRow(line, [",".join(cells)]) for line, cells in rows]
    matrix = _matrix(rows)
    if matrix.shape[1] == 1:
        _refuse_doubtful_title(table, fits)
        _refuse_gaps(table, text, fits)
    elif not table.above and _starts_with_column_numbers(matrix, fits):
        return matrix[1:]
    return matrix


def has_values(cells: list[str]) -> bool:
    """A first value that is missing or mistyped is an error, and must not pass for a title."""
    is_mistyped = all(_MISTYPED.fullmatch(cell) for cell in cells)
    return is_mistyped or any(is_number(cell) or MISSING.fullmatch(cell) for cell in cells)


def _without_row_numbers(table: Table) -> list[TableRow]:
    """pandas writes them in a first column that has no title."""
    rows, header = table.rows, table.above[-1].cells if table.above else []
    if len(header) == table.width and not header[0] and all(x.cells[0].isdecimal() for x in rows):
        return [TableRow(line, cells[1:]) for line, cells in rows]
    if table.delimiter != " " and len(header) > table.width > 1:
        raise InputError(f"the column {header[table.width]!r} has no values: fill it, or remove it")
    return rows


def _without_words(rows: list[TableRow], fits: Fits) -> list[TableRow]:
    """Columns of remarks or dates are left out, if the input has no room for them."""
    width = len(rows[0].cells)
    if all(map(is_number, rows[0].cells)) or any(len(cells) != width for _, cells in rows):
        return rows
    kept = [at for at in range(width) if any(has_values([cells[at]]) for _, cells in rows)]
    has_gaps = not all(cell for _, cells in rows for cell in cells)
    if has_gaps or fits(np.empty((len(rows), width))) or not fits(np.empty((len(rows), len(kept)))):
        return rows
    return [TableRow(line, [cells[at] for at in kept]) for line, cells in rows]


def _has_decimal_commas(table: Table, fits: Fits) -> bool:
    """Whether lines such as 1,5 are one number each."""
    lines = [",".join(cells) for _, cells in table.rows]
    titles = len(table.above[-1].cells) if table.above else 0
    if table.delimiter != "," or table.width != 2 or titles == 2 or not all(map(is_number, lines)):
        return False
    column_fits, pairs_fit = (fits(np.empty((len(lines), width))) for width in (1, 2))
    is_shown = titles == 1 or any("," not in x or _SURELY_DECIMAL.fullmatch(x) for x in lines)
    if column_fits and pairs_fit and not is_shown:
        raise InputError(
            f"line {table.rows[0].line}: {lines[0]!r} could be one number or two: if the comma "
            "marks decimals, write a point instead, and if not, head the two columns with names"
        )
    return column_fits


def _refuse_doubtful_title(table: Table, fits: Fits) -> None:
    """The line just above a column may be its first value, if the input has room for one more."""
    if not table.above or not fits(np.empty((len(table.rows) + 1, 1))):
        return
    line, cells = table.above[-1]
    text = table.delimiter.join(cells)
    if line + 1 == table.rows[0].line and _NEARLY_A_VALUE.fullmatch(text):
        raise InputError(
            f"line {line}: {text!r} could be a value or a title: "
            "write it as a plain number, such as -1234.5, or remove the line"
        )


def _refuse_gaps(table: Table, text: str, fits: Fits) -> None:
    """A blank line in one column is an empty cell, unless all values are spaced alike.

    Programs write a lone empty cell as "", which shows it at the column's ends too.
    """
    lines, _ = lines_of(text)
    filled = [row.line for row in table.rows]
    below_header = range(table.above[-1].line + 1 if table.above else 1, len(lines) + 1)
    gaps = {n for n in below_header if lines[n - 1].strip() == '""'}
    if len(set(np.diff(filled).tolist())) > 1:
        gaps |= {n for n in range(filled[0], filled[-1]) if not lines[n - 1].strip(' \t\n,;"')}
    if gaps and fits(np.empty((len(filled) + len(gaps), 1))):
        raise InputError(f"line {min(gaps)} is blank: fill in its value, or remove the line")


def _starts_with_column_numbers(matrix: np.ndarray, fits: Fits) -> bool:
    """pandas heads columns that have no names with 0,1,2."""
    counts = matrix == np.arange(matrix.size).reshape(matrix.shape)
    if len(matrix) < 2 or not counts[0].all() or counts[1].all() or not fits(matrix[1:]):
        return False
    has_fractions = (matrix % 1 != 0).any()
    if not fits(matrix) or (has_fractions and matrix.shape[1] > _LONGEST_CHANCE_COUNT):
        return True
    raise InputError(
        "the first row counts from 0, so it could be data or pandas's header: "
        "if it is a header, remove it, and if not, head the columns with names"
    )


def _matrix(rows: list[TableRow]) -> np.ndarray:
    _refuse_ambiguous_commas([(line, cell) for line, row in rows for cell in row])
    width = len(rows[0].cells)
    matrix = []
    for line, cells in rows:
        try:
            matrix.append([_number(cell) for cell in cells])
        except ValueError:
            column, cell = next((at, c) for at, c in enumerate(cells, 1) if not is_number(c))
            raise InputError(
                f"line {line}, column {column}: {cell!r} is not a plain number, such as -1234.5"
            ) from None
        if len(cells) != width:
            raise InputError(
                f"line {line} has {len(cells)} values, but line {rows[0].line} has {width}"
            )
    return np.array(matrix)


def column_values(cells: Sequence[str]) -> np.ndarray:
    """With NaN for each cell that is no number."""
    try:
        return np.array(cells, float)
    except ValueError:
        plain = {cell: _plain(cell) for cell in set(cells)}
        known = {cell: _number(text) for cell, text in plain.items() if is_number(text)}
        return np.array([known.get(cell, np.nan) for cell in cells], float)


def _plain(text: str) -> str:
    """With ASCII's digits, signs and spaces."""
    return unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")


def looks_like_a_quantity(cell: str) -> bool:
    """Even with a unit, a currency or grouped digits."""
    return bool(_QUANTITY.fullmatch(_plain(cell)))


def refuse_ambiguous_commas(table: Table, columns: Sequence[int]) -> None:
    """In those columns."""
    if any("," in "".join(cells) for _, cells in table.rows):
        lines = [row.line for row in table.rows]
        _refuse_ambiguous_commas([x for at in columns for x in zip(lines, table.column(at))])


def _refuse_ambiguous_commas(cells: list[tuple[int, str]]) -> None:
    """1,234 is a fraction only in a file whose other numbers show that commas are decimal."""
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


def is_number(cell: str) -> bool:
    try:
        _number(cell)
    except ValueError:
        return False
    return True


def parse_json(data: bytes) -> np.ndarray | dict[str, np.ndarray]:
    """Nested lists, or an object that has them under the inputs' names."""
    try:
        value = json.loads(decode(data), object_pairs_hook=_unique)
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

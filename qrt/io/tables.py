"""CSV and its relatives, as people and spreadsheets save them."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from qrt.errors import InputError

IsData = Callable[[list[str]], bool]  # whether a row's cells are data, and not a title or a header

# What programs and spreadsheets write where there is no value, such as #DIV/0!
MISSING = re.compile(r"(?i)N/A|NULL|NAN|#N/A|#[A-Z/0]+[!?]|###+")

_DELIMITERS = ";\t|, "  # of two that serve equally well, the first is taken
_DECLARATION = re.compile(r'(?i)"?sep=(.)"?[,;]*\s*$')  # Excel's first line
_NUMBER = re.compile(r"-?\d{1,15}(\.\d*)?([eE]\+\d\d)?")
_SAMPLED_LINES = 50


class TableRow(NamedTuple):
    line: int
    cells: list[str]  # without the empty ones at the end


@dataclass(frozen=True)
class Table:
    delimiter: str
    above: list[TableRow]  # titles, then any header and its row of units
    rows: list[TableRow]
    usual_width: int

    @property
    def header(self) -> list[str]:
        """The longest row above, if it has a cell for each column."""
        longest = max((cells for _, cells in reversed(self.above)), key=len, default=[])
        return longest if len(longest) >= self.usual_width else []

    @cached_property
    def width(self) -> int:
        return max((len(row.cells) for row in self.rows), default=0)

    def column(self, at: int) -> list[str]:
        return [cells[at] if at < len(cells) else "" for _, cells in self.rows]

    def headed(self, titles: Iterable[str]) -> list[int]:
        """The columns that have these titles, in the titles' order."""
        return [found[title] for title in titles for found in self._places if title in found]

    @cached_property
    def _places(self) -> list[dict[str, int]]:
        """Of the titles in each header, from the last up."""
        headers = [cells for _, cells in reversed(self.above) if len(cells) >= self.usual_width]
        return [{as_title(cell): at for at, cell in enumerate(cells)} for cells in headers]

    def title(self, at: int) -> str:
        """From the first header, since a second has the units."""
        headers = (cells for _, cells in self.above if len(cells) >= self.usual_width)
        header = max(headers, key=len, default=[])
        return header[at] if at < len(header) else ""

    def name_of(self, at: int) -> str:
        """For a message: a column's title, or else its number."""
        return repr(self.title(at)) if self.title(at) else str(at + 1)

    def refuse_long_rows(self) -> None:
        """A cell that holds the delimiter, and lacks quotes, moves those after it."""
        width = len(self.header)
        for line, cells in self.rows if width else ():
            if len(cells) > width:
                raise InputError(
                    f"line {line} has {len(cells)} cells, but the header has {width}: "
                    f"put quotes around a name that holds {self.delimiter!r}"
                )


def as_title(cell: str) -> str:
    """Class Name, class_name and className are one title."""
    return re.sub(r"[\W_]", "", cell).lower()


def title_words(cell: str) -> list[str]:
    """Of Sample ID, sample_id or sampleId."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", cell)]


def whole_number(cell: str) -> int | None:
    """A spreadsheet may write 12 as 12.0 or 1.2E+01."""
    is_whole = _NUMBER.fullmatch(cell) and float(cell).is_integer()
    return int(float(cell)) if is_whole else None


def is_remark(line: str) -> bool:
    """A comment, or the fence around pasted text."""
    return line.lstrip().startswith(("# ", "#\t", "```"))


def lines_of(text: str) -> tuple[list[str], str | None]:
    """With their ends, and the delimiter if a line declares it. That line is then the first."""
    lines = list(io.StringIO(text.replace("\0", ""), newline=None))
    return lines, declared_delimiter(lines[0]) if lines else None


def declared_delimiter(first_line: str) -> str | None:
    declared = _DECLARATION.match(first_line)
    return declared[1] if declared else None


def read_table(text: str, is_data: IsData) -> Table:
    """Without blank rows and comments. It has no rows if none is data."""
    lines, delimiter = lines_of(text)
    if delimiter:
        lines[0] = ""
    else:
        sample = [line for line in lines if line.strip(_DELIMITERS + "\n")][-_SAMPLED_LINES:]
        delimiter = max(_DELIMITERS, key=lambda mark: _regularity(sample, mark, is_data))
    rows = _rows(lines, delimiter)
    width, _ = usual_width(rows[-_SAMPLED_LINES:], is_data)
    full = (at for at, (_, cells) in enumerate(rows) if len(cells) >= width and is_data(cells))
    start = next(full, len(rows))
    # A short row that only looks like data, such as "Exported,2024", has a header below it.
    while start and is_data(rows[start - 1].cells):
        start -= 1
    if len(rows) > 1 and rows[0].cells == ["", *map(str, range(width - 1))]:
        start = 1  # how pandas heads its row numbers and columns that have no names
    return Table(delimiter, rows[:start], rows[start:], width)


def _regularity(lines: list[str], delimiter: str, is_data: IsData) -> tuple[int, bool]:
    try:
        width, count = usual_width(_rows(lines, delimiter), is_data)
    except InputError:  # with the wrong delimiter, a long line is too long for one cell
        return 0, False
    return count, width > 1


def usual_width(rows: list[TableRow], is_data: IsData = bool) -> tuple[int, int]:
    """And how many rows of data have it."""
    widths = Counter(len(cells) for _, cells in reversed(rows) if is_data(cells))
    return widths.most_common(1)[0] if widths else (0, 0)


def _rows(lines: list[str], delimiter: str) -> list[TableRow]:
    return list(split_rows(("" if is_remark(line) else line for line in lines), delimiter))


def split_rows(lines: Iterable[str], delimiter: str, **dialect: Any) -> Iterator[TableRow]:
    """Those that are not blank."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, **dialect)
    first = 1  # A cell in quotes may run over several lines.
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield TableRow(first, cells)
            first = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {first}: {error}: check the quotes there") from error

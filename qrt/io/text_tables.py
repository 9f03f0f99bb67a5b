"""Tables with a column of text, perhaps beside labels: CSV and its relatives, or JSON lines.

Prose holds any delimiter, stray quotes and lines that look like comments, so these tables are
not guessed at as freely as those of numbers or of files.
"""

from __future__ import annotations

import contextlib
import csv
import itertools
import json
import statistics
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from qrt.errors import InputError
from qrt.io.files import File, Line, read_lines
from qrt.io.label_columns import LABEL_TITLES, Labelling, labelled_rows
from qrt.io.numbers import is_number
from qrt.io.tables import Table, TableRow, as_title, declared_delimiter, split_rows, usual_width
from qrt.io.targets import Wanted

_TEXT_TITLES = (
    *("text", "texts", "sentence", "sentences", "review", "comment", "message", "tweet"),
    *("content", "body", "document", "utterance", "question", "query"),
)
_LABEL_TITLES = (*LABEL_TITLES, "sentiment", "intent", "topic", "emotion")
_JSON_SUFFIXES = (".jsonl", ".ndjson")
_DELIMITERS = "\t;|,"  # of two that serve equally well, the first is taken
_SAMPLED_ROWS = 200
_PROSE_WORDS = 3  # on average. Names, dates and labels have fewer.


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", *_JSON_SUFFIXES)


def texts(file: File) -> Iterator[Line]:
    """A row at a time, once the first rows have shown which column has them."""
    table, rest = _open(file)
    at = _text_column(table)
    others = [table.column(other) for other in range(table.width) if other != at]
    if not table.header and not all(map(_is_numbers_or_classes, others)):
        raise InputError(
            f"each {table.delimiter!r} could end a text or be a part of it: head the column of "
            "texts with 'text', or name a file of plain lines .txt"
        )
    for line, cells in itertools.chain(table.rows, rest):
        yield Line(file.path, line, cells[at] if at < len(cells) else "")


def labelled_texts(file: File, wanted: Wanted, notes: list[str]) -> tuple[list[Line], Labelling]:
    """Each text that is not empty, and has a label."""
    table, rest = _open(file)
    at = _text_column(table)
    if table.usual_width < 2:
        raise InputError("it must have a text and its label on each line, with a tab or a comma")
    rows = [row for row in itertools.chain(table.rows, rest) if any(row.cells[at : at + 1])]
    labelled = labelled_rows(replace(table, rows=rows), at, file.path, wanted, notes, _LABEL_TITLES)
    return [Line(file.path, row.line, row.cells[at]) for row, _, _ in labelled.rows], labelled


def _open(file: File) -> tuple[Table, Iterator[TableRow]]:
    """A table of its first rows, and the other rows."""
    delimiter, rows = _rows(file)
    head = list(itertools.islice(rows, _SAMPLED_ROWS))
    if not head:
        raise InputError("the file has no text")
    is_one_column = [as_title(cell) for cell in head[0].cells] in (["text"], ["sentence"])
    width = 1 if is_one_column else _width(head)[0]
    start = _first_of_data(head, width)
    if start == len(head):
        raise InputError("the file has a header, but no text")
    table = Table(delimiter, head[:start], head[start:], width)
    most = max(width, len(table.header))
    checked = _without_spills(itertools.chain(table.rows, rows), most, delimiter)
    return replace(table, rows=list(itertools.islice(checked, len(table.rows)))), checked


def _rows(file: File) -> tuple[str, Iterator[TableRow]]:
    """The delimiter, if it has one, and the rows that are not blank."""
    with contextlib.closing(read_lines(file)) as lines:
        head = list(itertools.islice(lines, _SAMPLED_ROWS))
    if file.path.suffix.lower() in _JSON_SUFFIXES:
        return "", _json_rows(file)
    declared = declared_delimiter(head[0]) if head else None
    delimiter = declared or _delimiter(head)

    def rows(quoting: int) -> Iterator[TableRow]:
        lines = read_lines(file)
        after = itertools.chain([""], itertools.islice(lines, 1, None)) if declared else lines
        return split_rows(after, delimiter, quoting=quoting, strict=True)

    if delimiter == "\t":  # Text between tabs needs no quotes, so any that it has may be its own.
        try:
            deque(rows(csv.QUOTE_MINIMAL), maxlen=0)
        except InputError:
            return delimiter, rows(csv.QUOTE_NONE)
    return delimiter, rows(csv.QUOTE_MINIMAL)


def _delimiter(lines: list[str]) -> str:
    """The one that gives most rows the same columns. A comma, if there is only one column."""

    def regularity(delimiter: str) -> float:
        quoting = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
        rows = list(split_rows(lines, delimiter, quoting=quoting))
        width, count = _width(rows)
        return count / len(rows) if width > 1 else 0

    shares = {delimiter: regularity(delimiter) for delimiter in _DELIMITERS}
    return max(shares, key=shares.__getitem__) if any(shares.values()) else ","


def _width(rows: list[TableRow]) -> tuple[int, int]:
    """As `usual_width`. Where most texts have an empty list of labels, the header shows it."""
    width, count = usual_width(rows)
    top = rows[0].cells if rows else []
    is_header = " " not in "".join(top) and any(as_title(cell) in _TEXT_TITLES for cell in top)
    return len(top) if width == 1 and is_header else width, count


def _first_of_data(rows: list[TableRow], width: int) -> int:
    """Past any titles, and a header: of known words, or any words above classes or numbers."""
    first = next(at for at, (_, cells) in enumerate(rows) if len(cells) >= width)
    top, later = rows[first].cells, rows[first + 1 :]
    columns = [{"".join(cells[at : at + 1]) for _, cells in later} for at in range(len(top))]
    if any(cell and cell in column for cell, column in zip(top, columns)):
        return 0
    is_known = any(as_title(cell) in (*_TEXT_TITLES, *_LABEL_TITLES) for cell in top)
    has_classes = any(0 < 2 * len(column) <= len(later) for column in columns)
    has_numbers = any(
        column and all(map(is_number, column)) and not is_number(cell)
        for cell, column in zip(top, columns)
    )
    is_plain = (has_classes or has_numbers) and " " not in "".join(top)
    return first + 1 if is_known or is_plain else 0


def _is_numbers_or_classes(cells: list[str]) -> bool:
    return 2 * len(set(cells)) <= len(cells) or not any(map(str.isalpha, "".join(cells)))


def _without_spills(rows: Iterable[TableRow], width: int, delimiter: str) -> Iterator[TableRow]:
    for row in rows:
        if delimiter and len(row.cells) > width:
            raise InputError(
                f"line {row.line} has {len(row.cells)} cells, and others have {width}: put quotes "
                f"around a text that holds {delimiter!r}, or name a file of plain lines .txt"
            )
        yield row


def _text_column(table: Table) -> int:
    """The one that is headed as text is, or else the only one with prose, or else the longest."""
    if headed := table.headed(["text"]):
        return headed[0]
    left = [at for at in range(table.width) if at not in table.headed(_LABEL_TITLES)[:1]]
    lengths = {at: statistics.fmean(map(len, table.column(at))) for at in left or [0]}
    words = {at: statistics.fmean(len(x.split()) for x in table.column(at)) for at in lengths}
    found = table.headed(_TEXT_TITLES) or [at for at in words if words[at] >= _PROSE_WORDS]
    if len(found) > 1:
        numbers = " or ".join(str(at + 1) for at in sorted(found))
        raise InputError(
            f"the text could be column {numbers}: head the right one with 'text', "
            "or name a file of plain lines .txt"
        )
    return found[0] if found else max(lengths, key=lengths.__getitem__)


def _json_rows(file: File) -> Iterator[TableRow]:
    """The first object's keys are the header."""
    keys: list[str] = []
    for number, line in enumerate(read_lines(file), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"line {number} is not JSON: {error}") from error
        record = record if isinstance(record, dict) else {"text": record}
        if not keys:
            keys = list(record)
            yield TableRow(0, keys)
        values = map(record.get, keys)
        yield TableRow(number, ["" if x is None else str(x).strip() for x in values])

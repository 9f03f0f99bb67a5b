"""The texts in a user's file: its lines, or a column of its table."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from qrt.io import sources, text_tables
from qrt.io.files import File, Line, read_lines
from qrt.io.tables import is_remark

_SAMPLED_LINES = 50
_CELL = re.compile(r'[^\s,;|"]+')
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")


def may_be_text(path: Path) -> bool:
    """Text has many suffixes, such as .en or none, so it is whatever is no other input."""
    return path.suffix.lower() in sources.TABLE_SUFFIXES or not sources.is_input(path.name)


def holds_numbers(file: File) -> bool:
    """Whether it starts as a table of token ids does, with few words for a title and a header."""
    with contextlib.closing(read_lines(file)) as lines:
        head = list(itertools.islice(filter(str.strip, lines), _SAMPLED_LINES))
    numbers = words = 0
    for cells in (_CELL.findall(line) for line in head if not is_remark(line)):
        count = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
        if count > 2 * (len(cells) - count):
            numbers += count
        else:
            words += len(cells)
    return 2 * numbers > words


def read_texts(file: File) -> Iterator[Line]:
    """An empty one keeps its place, so that results line up with the file, unless it is last."""
    waiting: list[Line] = []
    for line in text_tables.texts(file) if text_tables.is_table(file.path) else _lines(file):
        waiting.append(line)
        if line.text:
            yield from waiting
            waiting.clear()


def _lines(file: File) -> Iterator[Line]:
    return (Line(file.path, n, text.strip()) for n, text in enumerate(read_lines(file), 1))

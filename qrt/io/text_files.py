"""The texts in a user's file: its lines, or a column of its table."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from qrt.io import sources, text_tables
from qrt.io.files import File, Line, read_lines

_SAMPLED_LINES = 50


def may_be_text(path: Path) -> bool:
    """Text has many suffixes, such as .en or none, so it is whatever is no other input."""
    return path.suffix.lower() in sources.TABLE_SUFFIXES or not sources.is_input(path.name)


def holds_numbers(file: File) -> bool:
    """Whether most of its first lines have no letter, as those of token ids."""
    with contextlib.closing(read_lines(file)) as lines:
        head = list(itertools.islice(filter(str.strip, lines), _SAMPLED_LINES))
    return 2 * sum(any(map(str.isalpha, line)) for line in head) < len(head)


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

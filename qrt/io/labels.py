"""Label files."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterable

from qrt.errors import InputError
from qrt.io.files import decode

# "7 cat", "7: cat", "7,cat" or "7<tab>cat"
_INDEXED = re.compile(r"(\d{1,9})(?:\s*[:,;]\s*|\s+)(.+)")
_INDEX = re.compile(r"\d{1,9}")
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_NAME_TITLES = ("display_name", "label", "name", "class_name")


def parse_labels(
    data: bytes, warnings: list[str] | None = None, *, may_be_indexed: bool = True
) -> dict[int, str]:
    """One label a line, counted from 0. A user's own file may also start each line with an index,
    be a table of indices and names under a header, or be JSON."""
    text = decode(data, warnings).rstrip()
    lines = [line.strip() for line in re.split(r"\r\n?|\n", text)]
    if not any(lines):
        raise InputError("there are no labels in it")
    if may_be_indexed and (pairs := _from_json(text) or _from_table(lines) or _from_indexed(lines)):
        return _by_index(pairs)
    # A blank line is a class without a name: dropping it would shift all that follow.
    return {index: _unquoted(line) for index, line in enumerate(lines) if line}


def _from_json(text: str) -> list[tuple[int, str]]:
    """["cat"], {"0": "cat"}, or as Keras writes them: {"cat": 0} and {"0": ["n0212", "cat"]}."""
    try:
        value = json.loads(text) if text.lstrip()[0] in "[{" else None
    except (ValueError, RecursionError):
        value = None  # a first label such as [PAD]
    if value is None:
        return []
    pairs = []
    for entry in enumerate(value) if isinstance(value, list) else value.items():
        match entry:
            case (index, str(name) | [*_, str(name)]) if _INDEX.fullmatch(str(index)):
                pairs.append((int(index), name))
            case (str(name), int(index)) if index >= 0:
                pairs.append((index, name))
            case _:
                raise InputError('as JSON, labels are ["cat", ...] or {"0": "cat", ...}')
    return pairs


def _from_table(lines: list[str]) -> list[tuple[int, str]]:
    """A header over rows that start with an index, as in YAMNet's `index,mid,display_name`."""
    delimiter = next((mark for mark in "\t;," if mark in lines[0]), ",")
    try:
        header, *rows = csv.reader(filter(None, lines), delimiter=delimiter, skipinitialspace=True)
    except csv.Error:
        return []
    is_table = len(header) > 1 and not any(map(_INDEX.fullmatch, header))
    if not is_table or not all(len(x) == len(header) and _INDEX.fullmatch(x[0]) for x in rows):
        return []
    titles = [title.strip().lower() for title in header]
    column = next((titles.index(title) for title in _NAME_TITLES if title in titles[1:]), -1)
    return [(int(row[0]), row[column].strip()) for row in rows]


def _from_indexed(lines: list[str]) -> list[tuple[int, str]]:
    filled = list(filter(None, lines))
    pairs = [(int(x[1]), _unquoted(x[2])) for x in map(_INDEXED.fullmatch, filled) if x]
    # Numbers that do not start at the first class are part of the names, as in "30 km/h".
    return pairs if len(pairs) == len(filled) and min(pairs)[0] <= 1 else []


def _by_index(pairs: Iterable[tuple[int, str]]) -> dict[int, str]:
    labels: dict[int, str] = {}
    for index, name in pairs:
        if labels.setdefault(index, name) != name:
            raise InputError(f"class {index} has two names: give each its own index")
    return labels


def _unquoted(name: str) -> str:
    """A spreadsheet quotes a name that has a comma."""
    match = _QUOTED.fullmatch(name)
    return match[1].replace('""', '"') if match else name

"""Label files, and whether they name a model's classes."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path

from qrt.errors import InputError, OptionError, naming
from qrt.io.files import decode
from qrt.io.label_formats import INDEX_TITLES, NAME_TITLES, Pairs, from_structured
from qrt.io.tables import Table, as_title, is_remark, lines_of, read_table, whole_number

Names = dict[int, str]

# "7: cat", "7. cat", "7,cat", "7<tab>cat" or, which may as well be a name, "7 cat"
_INDEX_FIRST = re.compile(r"(?P<index>\d{1,9})(?P<mark>\s*[:,;=]\s*|[.)]\s+|\s+)(?P<name>.+)")
_INDEX_LAST = re.compile(r"(?P<name>.*?[^\s:=])(?P<mark>\s*[:=]\s*|\s+)(?P<index>\d{1,9})")
_QUOTED = re.compile(r""""((?:[^"]|"")*)"|'([^']+)'""")
_TITLES = {*NAME_TITLES, *INDEX_TITLES}
_MAY_BE_NAMES = "label", "name", "class", "category"  # of the titles
_BACKGROUND = re.compile(r"(?i)_*(background|bg|dummy|unlabell?ed|n/a|\?\?\?)_*")


class LabelFile(dict[int, str]):
    """Names by class number. A file can have other readings, which a model's class count picks."""

    def __init__(self, source: str, readings: Sequence[Names]) -> None:
        super().__init__(readings[0])
        self.source = source
        self.readings = readings


def read_labels(path: Path) -> LabelFile:
    with naming(path):
        return LabelFile(str(path), _readings(decode(path.read_bytes())))


def embedded_labels(name: str, data: bytes) -> LabelFile:
    """In a model's own file, a line's number is its class, whatever the line says."""
    # Nobody can save it again, so bytes that are not UTF-8 are shown as such.
    lines, _ = lines_of(decode(data, errors="backslashreplace"))
    return LabelFile(f"the model's {name}", _as_list([line.strip() for line in lines]))


def class_count(labels: Mapping[int, str]) -> int:
    return max(labels, default=-1) + 1


def readings_of(labels: Mapping[int, str]) -> Sequence[Mapping[int, str]]:
    return labels.readings if isinstance(labels, LabelFile) else [labels]


def is_background(name: str) -> bool:
    return bool(_BACKGROUND.fullmatch(name))


def fit_labels(labels: Mapping[int, str], count: int) -> Mapping[int, str]:
    """The names of a model's `count` classes. Any other number would name some wrongly."""
    for reading in readings_of(labels):
        if class_count(reading) in (0, count):
            return reading
    source = labels.source if isinstance(labels, LabelFile) else "the model's list of labels"
    labels = min(readings_of(labels), key=lambda reading: abs(class_count(reading) - count))
    first, last = min(labels), max(labels)
    numbers = f", numbered {first} to {last}" if len(labels) != last + 1 else ""
    if len(labels) == count:
        advice = "if they are in the model's order, number them from 0"
    elif last == count and 0 in labels:
        advice = f"remove the extra one, which may be the first, {labels[0]!r}"
    elif last + 2 == count:
        advice = "add the missing one, which may be a background class ahead of the first"
    else:
        advice = "list exactly this model's classes"
    raise OptionError(
        f"the model has {count} classes, but {source} has {len(labels)} names{numbers}: "
        f"{advice}, and give that file as --labels"
    )


def labels_without_background(labels: Mapping[int, str], count: int) -> Mapping[int, str]:
    """Label maps keep class 0 for the background, which a detector leaves out of its numbers."""
    for reading in readings_of(labels):
        if class_count(reading) == count + 1 and (0 not in reading or is_background(reading[0])):
            return {index - 1: name for index, name in reading.items() if index}
    return fit_labels(labels, count)


def _readings(text: str) -> list[Names]:
    """The likeliest first."""
    text = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")
    lines, delimiter = lines_of(text)
    if pairs := from_structured("".join(x for x in lines if not is_remark(x))) or _from_table(text):
        return [_by_index(pairs)]
    lines = [line.strip() for line in lines[1 if delimiter else 0 :]]
    if all(line[-1] in ",;" for line in lines if line):  # an empty second column
        lines = [line.rstrip(",;") for line in lines]
    return _as_numbered_lines(lines) or _as_list(lines)


def _as_list(lines: list[str]) -> list[Names]:
    """A blank line is a class without a name, unless the count shows that it is none."""
    if not any(lines):
        raise InputError("there are no labels in it")
    filled = list(filter(None, lines))
    lists = [lines, filled, [line for line in filled if not is_remark(line)]]
    # Text that a blank line sets off from the names is a title or a remark.
    paragraphs = sorted((list(x) for is_filled, x in groupby(lines, bool) if is_filled), key=len)
    if 2 * len(paragraphs[-1]) > len(filled):
        lists.append(paragraphs[-1])
    if headers := [at for at, line in enumerate(filled) if as_title(line) in NAME_TITLES]:
        lists.append(filled[headers[0] + 1 :])
        if headers == [0] and filled[1:] and as_title(filled[0]) not in _MAY_BE_NAMES:
            return _as_list(lines[lines.index(filled[0]) + 1 :])
    if len(filled) == 1:
        lists += [[name.strip() for name in filled[0].split(mark)] for mark in ";\t,"]
    readings = [{at: _unquoted(x) for at, x in enumerate(names) if x} for names in lists]
    return list(filter(None, readings))


def _as_numbered_lines(lines: list[str]) -> list[Names]:
    """No reading, if the numbers are part of the names, as in "30 km/h" or "class 1"."""
    filled = [(n, x) for n, x in enumerate(lines, 1) if x and not is_remark(x)]
    for pattern in _INDEX_FIRST, _INDEX_LAST:
        found = {n: match for n, line in filled if (match := pattern.fullmatch(line))}
        pairs = [(int(match["index"]), _unquoted(match["name"])) for match in found.values()]
        indices = [index for index, _ in pairs]
        are_units = 2 * len({name.removesuffix("s") for _, name in pairs}) <= len(pairs)
        if 2 * len(found) <= len(filled) or are_units:
            continue
        is_marked = all(x["mark"] != " " and not x["name"][0].isdigit() for x in found.values())
        is_whole = len(found) == len(filled)
        may_start_at_one = pattern is _INDEX_FIRST and is_whole
        if is_marked or (_is_numbering(indices) and (may_start_at_one or 0 in indices)):
            first = min(found)  # what stands above it is a title
            if stray := [n for n, _ in filled if n > first and n not in found]:
                raise InputError(f"line {stray[0]} has no class number, though others have one")
            if (mark := found[first]["mark"].strip()) and first > 1:
                _refuse_lost_class(first - 1, lines[first - 2].split(mark), indices)
            return [_by_index(pairs)]
        if may_start_at_one and min(indices) <= 1 and len(set(indices)) == len(indices):
            return [_by_index(pairs), *_as_list(lines)]  # few of many classes, or "0 to 9"
    return []


def _is_numbering(indices: Sequence[int]) -> bool:
    """From 0 or 1, and with no more gaps than COCO's ids have."""
    return min(indices) <= 1 and max(indices) < 1.5 * len(indices)


def _from_table(text: str) -> Pairs | None:
    """None unless the lines have columns, of which one has numbers or is headed as names."""
    table = read_table(text, lambda cells: len(cells) > 1 and any(map(_is_index, cells)))
    if not table.rows:
        table = read_table(text, lambda x: len(x) > 1 and _TITLES.isdisjoint(map(as_title, x)))
    if table.delimiter == " " or not table.rows:
        return None
    columns = map(table.column, range(table.width))
    numeric = [at for at, x in enumerate(columns) if 2 * sum(map(_is_index, x)) > len(x)]
    if not table.headed(NAME_TITLES) and not (numeric and _is_regular(table)):
        return None
    table.refuse_long_rows()
    at_index = _index_column(table, numeric)
    names = table.column(_name_column(table, numeric, at_index))
    if not any(names):
        raise InputError("its column of names is empty")
    indices = range(len(names)) if at_index is None else _indices(table, at_index)
    if table.above:
        _refuse_lost_class(*table.above[-1], indices)
    return [(index, name) for index, name in zip(indices, names) if name]


def _refuse_lost_class(line: int, cells: list[str], indices: Sequence[int]) -> None:
    """What stands above the classes may be the only one that is missing, with a mistyped number."""
    missing = set(range(len(indices) + 1)) - set(indices)
    is_header = not _TITLES.isdisjoint(map(as_title, cells))
    if len(cells) > 1 and max(indices) == len(indices) and not is_header:
        raise InputError(
            f"line {line} could be a header, or class {min(missing)} without its number: "
            "give it that number, or remove the line"
        )


def _is_index(cell: str) -> bool:
    return whole_number(cell) is not None and not cell.startswith("-")


def _is_regular(table: Table) -> bool:
    """Names with commas, as in "0,tench, Tinca tinca", are not columns."""
    is_even = all(len(cells) == table.width for _, cells in table.rows)
    return is_even and len(table.rows) >= len(table.above)


def _indices(table: Table, at: int) -> list[int]:
    for (line, _), cell in zip(table.rows, table.column(at)):
        if not _is_index(cell):
            raise InputError(f"line {line}: {cell!r} is no class number: mend or remove the line")
    return [int(float(cell)) for cell in table.column(at)]


def _index_column(table: Table, numeric: list[int]) -> int | None:
    """None if the classes are in the order of the rows."""
    if headed := [at for at in table.headed(INDEX_TITLES) if at in numeric]:
        return headed[0]
    found = {}
    for at in numeric:
        numbers = tuple(int(float(cell)) for cell in table.column(at) if _is_index(cell))
        is_leading = at == 0 and not table.above
        if len(set(numbers)) == len(numbers) and (is_leading or _is_numbering(numbers)):
            found[numbers] = at
    if len(found) > 1:
        columns = " or ".join(str(at + 1) for at in found.values())
        raise InputError(f"the class numbers could be column {columns}: head one with 'index'")
    return next(iter(found.values()), None)


def _name_column(table: Table, numeric: list[int], at_index: int | None) -> int:
    named = table.headed(NAME_TITLES)
    others = [at for at in range(table.width) if at != at_index and any(table.column(at))]
    texts = [at for at in others if at not in numeric]
    if headed := [at for at in named if at not in numeric] or ([] if texts else named):
        return headed[0]
    found = texts or ([] if table.above else others)
    if len(found) != 1:
        raise InputError("it is not clear which column has the names: head it with 'name'")
    return found[0]


def _by_index(pairs: Iterable[tuple[int, str]]) -> Names:
    labels: Names = {}
    for index, name in pairs:
        if labels.setdefault(index, name) != name:
            raise InputError(f"class {index} has two names: give each its own index")
    return labels


def _unquoted(name: str) -> str:
    """A spreadsheet quotes a name that has a comma."""
    match = _QUOTED.fullmatch(name)
    return (match[2] or match[1].replace('""', '"')) if match else name

"""Tables with a sample in each row: which columns are features, and which are labels."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qrt.errors import InputError
from qrt.format.metadata import Columns
from qrt.io import label_columns, numbers
from qrt.io.files import decode
from qrt.io.samples import Port, Sample
from qrt.io.sources import some_of
from qrt.io.tables import MISSING, Table, TableRow, as_title, read_table, title_words
from qrt.io.targets import ANY_LABELS, Wanted, are_class_numbers

_TIME_WORDS = {"time", "timestamp", "date", "datetime", "epoch", "millis"}
_TOTALS = ("total", "totals", "grandtotal", "sum", "mean", "average")
_DATE = re.compile(r"\d+([-/.])\w+\1\d+|\d+:\d\d")
_DELIMITER = re.compile(r"[;\t|]")
_UNDECODED = "\N{REPLACEMENT CHARACTER}"


class UnclearColumns(InputError):
    """The table has titles, but they do not show which columns are the features."""


class SampleTable:
    """`features` and `targets` are places among its columns. It may have no targets."""

    def __init__(self, data: bytes, port: Port, wanted: Wanted) -> None:
        # A title in another encoding does no harm, unless it becomes a label.
        table = _with_header(read_table(decode(data, errors="replace"), _is_data))
        if not table.rows:
            raise InputError("there are no numbers in it")
        table.refuse_long_rows()
        self._totals = _totals(table)
        table = replace(table, rows=table.rows[: len(table.rows) - len(self._totals)])
        self.table, self._port, self._wanted = table, port, wanted
        self._cells = [table.column(at) for at in range(table.width)]
        self._values = [numbers.column_values(cells) for cells in self._cells]
        at_split, self.splits = label_columns.find_splits(table, self._cells)
        filled = [at for at, cells in enumerate(self._cells) if at != at_split and any(cells)]
        self.features, self.targets = self._choose(filled)
        self._others = sorted(set(filled) - set(self.features))
        numeric = [*self.features, *filter(self._is_numeric, self.targets)]
        numbers.refuse_ambiguous_commas(table, numeric)
        self._matrix = np.stack([self._values[at] for at in self.features], axis=1)

    def sample(self, row: int) -> np.ndarray:
        if not np.isfinite(self._matrix[row]).all():
            raise InputError(self._fault(row))
        return self._matrix[row]

    def samples(self) -> np.ndarray:
        """[row, feature], with no row left out: a batch's results go by their places."""
        if gaps := np.flatnonzero(~np.isfinite(self._matrix).all(axis=1)).tolist():
            first, *others = (str(self.table.rows[row].line) for row in gaps)
            likewise = f". Likewise line {some_of(others)}" if others else ""
            raise InputError(f"line {first}, {self._fault(gaps[0])}{likewise}")
        return self._matrix

    @property
    def has_a_whole_row(self) -> bool:
        return bool(np.isfinite(self._matrix).all(axis=1).any())

    @property
    def has_more_than_numbers(self) -> bool:
        """Other columns, or titles that give the features' order."""
        return bool(self._others or (self.table.header and self._as_trained()))

    @property
    def columns(self) -> Columns:
        """For a model to find its features in another table."""
        titles = [self.table.title(at) for at in self.features]
        are_distinct = len({"", *map(as_title, titles)}) > len(titles)
        if are_distinct and _UNDECODED not in "".join(titles):
            return tuple(titles)
        places = set(self.features)
        return tuple("" if at in places else None for at in range(self.table.width))

    def notes(self, *, with_targets: bool) -> list[str]:
        """On the choices that the titles do not make plain."""
        notes = [f"line {row.line} is no sample, and is left out" for row in self._totals]
        is_plain = self._wanted.columns or label_columns.are_titled(self.table, self.targets)
        if with_targets and not is_plain:
            notes.append(f"the labels are column {self._names(self.targets)} (see --target)")
        if left_out := [at for at in self._others if not (with_targets and at in self.targets)]:
            notes.append(f"column {self._names(left_out)} is no feature, and is left out")
        return notes

    def _fault(self, row: int) -> str:
        at = self.features[np.isfinite(self._matrix[row]).argmin()]
        cell, name = self._cells[at][row], self.table.name_of(at)
        fault = f"has {cell!r}, which is not a plain number" if cell else "is empty"
        return f"column {name} {fault}: fill in its value, or remove the line"

    def _choose(self, filled: list[int]) -> tuple[list[int], list[int]]:
        table = self.table
        features = self._as_trained()
        others = sorted(set(filled) - set(features))
        targets = label_columns.named_columns(table, others, self._wanted)
        left = [at for at in others if at not in targets and not label_columns.is_id(table, at)]
        numeric = list(filter(self._is_numeric, left))
        words = list(filter(self._may_be_labels, sorted(set(left) - set(numeric))))
        count = 0 if features else self._feature_count(numeric)
        if len(numeric) > count:
            # A titled column beside words may be the target, as a price is beside a city.
            has_labels = bool(targets or (words and not table.header))
            numeric = [at for at in numeric if not self._is_index(at, has_labels)]
        if not targets and len(numeric) > count:
            targets = self._numeric_targets(numeric, len(numeric) - count, words)
            numeric = [at for at in numeric if at not in targets]
        elif not targets:
            targets = words
        if not features and (len(numeric) != count or not numeric):
            beside = f" beside the labels in column {self._names(targets)}" if targets else ""
            tensor = self._port.tensor
            raise InputError(
                f"input {tensor.name!r} takes {count} values, but it has {len(numeric)} columns "
                f"of numbers{beside}: {self._names(numeric) or 'none'}"
            )
        return features or numeric, targets

    def _as_trained(self) -> list[int]:
        """The features of a model that was trained on a table, if this one is headed likewise."""
        trained, table = self._port.columns, self.table
        if not any(trained):
            places = [at for at, title in enumerate(trained) if title is not None]
            is_alike = len(trained) == table.width and all(map(self._is_numeric, places))
            titled = label_columns.named_columns(table, range(table.width), self._wanted)
            return places if is_alike and set(places).isdisjoint(titled) else []
        found = {title: table.headed([as_title(title)])[:1] for title in filter(None, trained)}
        absent = [repr(title) for title, places in found.items() if not places]
        if 0 < len(absent) < len(found):
            raise UnclearColumns(
                f"it has no column {some_of(absent)}, which the model was trained on: "
                "add it, or head it so"
            )
        return [at for places in found.values() for at in places]

    def _feature_count(self, numeric: Sequence[int]) -> int:
        tensor = self._port.tensor
        return len(numeric) if -1 in (tensor.shape_signature or ())[1:] else tensor.size

    def _numeric_targets(self, numeric: list[int], count: int, words: list[int]) -> list[int]:
        """Of `count` more columns than the model has features: class numbers at just one end.

        Nothing tells a quantity from a feature, and tables have their targets first or last.
        """
        first, last = numeric[:count], numeric[-count:]
        if first == last:  # The features are known by their titles.
            return sorted([*last, *words])
        if self._wanted.task != "regression" and not words:
            is_first, is_last = (all(map(self._has_classes, end)) for end in (first, last))
            if is_last and not is_first:
                return last
            if is_first and not is_last and not self.table.header:
                return first
        titles = "'target'" if count == 1 else "'target 1', 'target 2' and so on"
        option = " or name them with --target" if self._wanted.needs_task else ""
        # Without titles it may be plain numbers of the wrong shape, which their reader reports.
        raise (UnclearColumns if self.table.header else InputError)(
            f"input {self._port.tensor.name!r} takes {len(numeric) - count} values, but it has "
            f"{len(numeric)} columns of numbers, and its labels could be in column "
            f"{self._names(sorted({*first, *last, *words}))}: head them {titles}{option}, "
            "and remove any other column that is no feature"
        )

    def _is_numeric(self, at: int) -> bool:
        """Also with 1 250 or 45%, so that no other column takes a feature's place unnoticed."""
        cells = self._cells[at]
        if 2 * np.count_nonzero(~np.isnan(self._values[at])) > len(cells):
            return True
        filled = [cell for cell in cells if cell and not MISSING.fullmatch(cell)]
        return 2 * sum(numbers.has_values([x]) and not _DATE.match(x) for x in filled) > len(filled)

    def _has_classes(self, at: int) -> bool:
        values = self._values[at]
        distinct = np.unique(values[~np.isnan(values)]).tolist()
        return are_class_numbers(distinct) and len(distinct) < len(values)

    def _may_be_labels(self, at: int) -> bool:
        """Of a column of text. Names and dates are not."""
        cells = self._cells[at]
        is_date = all(_DATE.match(cell) for cell in cells if cell)
        repeats = len(set(cells)) < len(cells) or len(cells) < 3
        return repeats and not is_date and not self._is_time(at)

    def _is_time(self, at: int) -> bool:
        return not _TIME_WORDS.isdisjoint(title_words(self.table.title(at)))

    def _is_index(self, at: int, has_labels: bool) -> bool:
        """Times that rise, or row numbers. Beside known labels, those may be in any order."""
        values = self._values[at]
        if self._is_time(at):
            return bool((np.diff(values) >= 0).all())
        is_distinct = at == 0 and len(np.unique(values)) == len(values) > 2
        if not is_distinct or not (np.isfinite(values).all() and (values % 1 == 0).all()):
            return False
        is_rising = not self.table.header and bool((np.diff(values) > 0).all())
        return has_labels or is_rising or float(np.ptp(values)) == len(values) - 1

    def _names(self, places: Sequence[int]) -> str:
        return some_of([self.table.name_of(at) for at in places])


def features(data: bytes, port: Port, sample: Sample) -> np.ndarray | None:
    """[row, feature], if it is clear which columns those are, and the table is not just numbers."""
    try:
        table = SampleTable(data, port, ANY_LABELS)
    except UnclearColumns:
        raise
    except InputError:
        return None
    if not table.has_more_than_numbers:
        return None
    for note in table.notes(with_targets=False):
        sample.assume(note)
    return table.samples()


def _is_data(cells: list[str]) -> bool:
    """Cutting 1,5;2,5;3 at its commas gives a number too, but more cells that hold a delimiter."""
    miscut = sum(map(bool, map(_DELIMITER.search, cells)))
    return numbers.has_values(cells) and (
        not miscut or miscut <= sum(map(numbers.is_number, cells))
    )


def _totals(table: Table) -> list[TableRow]:
    """The rows that a spreadsheet has below its data."""
    firsts = Counter(map(as_title, table.column(0)))
    titles = {title for title in _TOTALS if firsts[title] == 1}
    below = itertools.takewhile(lambda x: as_title(x.cells[0]) in titles, table.rows[:0:-1])
    return list(below)[::-1]


def _with_header(table: Table) -> Table:
    """Titles may be numbers, such as wavelengths, or the 0,1,2 of pandas."""
    if table.header or len(table.rows) < 2:
        return table
    top, rest = table.rows[0], replace(table, rows=table.rows[1:])
    titles = [cell for cell in top.cells if cell]
    counts = [list(map(str, range(len(titles) - spare))) for spare in (0, 1)]
    is_counted = len(titles) > 2 and (titles == counts[0] or titles[:-1] == counts[1])
    is_titled = any(
        as_title(cell) in label_columns.LABEL_TITLES and cell not in rest.column(at)
        for at, cell in enumerate(top.cells)
    )
    has_fractions = not all(cell.isdecimal() for cell in rest.rows[0].cells[: len(titles) - 1])
    is_header = is_titled or (is_counted and has_fractions)
    return replace(rest, above=[*table.above, top]) if is_header else table

"""Labelled data as it has been read, whatever its format."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from qrt.format.metadata import Columns, LearningTask
from qrt.io.files import File, Line, Row
from qrt.io.splits import Split
from qrt.io.targets import Label, Values

Content = Path | Line | Callable[[], Row]
IsText = Callable[[Path], bool]  # whether the model takes that file as text


@dataclass(frozen=True, eq=False)
class Example:
    name: str
    label: Label  # empty where it has `values`
    content: Content
    values: Values = ()  # one for each of the dataset's `targets`

    def read(self) -> list[tuple[int, File | Row | Line]]:
        """What `read_steps` takes."""
        content = self.content
        if isinstance(content, Line):
            return [(0, content)]
        return [(0, File(content) if isinstance(content, Path) else content())]


@dataclass(frozen=True, eq=False)
class Dataset:
    path: Path
    examples: Sequence[Example]  # of the split that was asked for, or all if there are no splits
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    validation: Sequence[Example] = ()  # beside a train split, if the data has such a split
    unused: Sequence[Example] = ()  # of the other splits
    task: LearningTask = "classification"
    targets: Sequence[Label] = ()  # the names of the quantities, or of the labels of "multilabel"
    has_label_lists: bool = False  # and not a column for each of the targets
    columns: Columns | None = None  # of the features, if it is a table of them

    @property
    def classes(self) -> list[Label]:
        """The distinct labels of `examples` and `validation`, sorted. Or else the `targets`."""
        if self.targets:
            return list(self.targets)
        return sorted({example.label for example in (*self.examples, *self.validation)})

    @cached_property
    def all_classes(self) -> list[Label]:
        """Of every split."""
        if self.targets:
            return self.classes
        return sorted({*self.classes, *(example.label for example in self.unused)})

    @property
    def files(self) -> list[Path]:
        """Those that no output may replace."""
        every = (*self.examples, *self.validation, *self.unused)
        contents = (x.content.path if isinstance(x.content, Line) else x.content for x in every)
        return [self.path, *dict.fromkeys(x for x in contents if isinstance(x, Path))]


Parts = dict[Split | None, list[Example]]  # data without splits has the one key None


def labelled_example(name: str, label: Label | Values, content: Content) -> Example:
    if isinstance(label, tuple):
        return Example(name, "", content, label)
    return Example(name, label, content)

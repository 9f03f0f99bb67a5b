"""The parts of a dataset that are for training, for validation and for testing."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from qrt.io import sources
from qrt.io.tables import title_words

Split = Literal["train", "validation", "test"]

_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing", "evaluation", "holdout"), "test"),
}


def split_of(name: str) -> Split | None:
    """The split that a name such as Training, x_test, val2017 or PublicTest speaks of."""
    named = {_WORDS[word] for word in _words(name) if word in _WORDS}
    return named.pop() if len(named) == 1 else None


def splits_among(names: Iterable[str]) -> dict[str, Split]:
    """The names of two or more splits, which differ in nothing but that word.

    So seg_train and seg_test are splits, and "bullet train" and "test tube" are not.
    """
    by_rest: dict[tuple[str, ...], dict[str, Split]] = defaultdict(dict)
    for name in names:
        if split := split_of(name):
            by_rest[tuple(word for word in _words(name) if word not in _WORDS)][name] = split
    return next((found for found in by_rest.values() if len(set(found.values())) > 1), {})


def split_folders(path: Path) -> dict[Path, Split]:
    """The folders in `path` that are splits. Beside others, those with only files are classes."""
    folders = sources.folders_in(path)
    splits = {path / name: split for name, split in splits_among(x.name for x in folders).items()}
    has_classes = any(map(sources.folders_in, splits or folders))
    if len(folders) == 1 and has_classes and (split := _WORDS.get(folders[0].name.lower())):
        return {folders[0]: split}
    return splits if has_classes or len(splits) == len(folders) else {}


def training_folders(path: Path, notes: list[str]) -> list[Path]:
    """Of a folder of splits, with or without labels, the training split. Or else `path` itself."""
    found = [x for x, split in split_folders(path).items() if split == "train"]
    if found:
        notes.append(f"of {path}, the train split is used")
    return found or [path]


def _words(name: str) -> list[str]:
    return [re.sub("(?<=.)set$", "", word) for word in title_words(name)]  # as in trainset

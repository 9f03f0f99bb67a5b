"""Labelled data in a folder for each class. Text may have a file for each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from qrt.errors import InputError
from qrt.io import sources, text_tables
from qrt.io.examples import Example, IsText, Parts
from qrt.io.splits import split_folders, splits_among

_NO_CLASS_NAMES = ("readme", "license", "licence", "labels", "classes", "vocab", "tokenizer")
_ANNOTATED_PARTS = {"images", "labels", "annotations", "masks"}


def read_class_folders(path: Path, warnings: list[str], is_text: IsText | None) -> Parts:
    """A folder for each class, within the splits' folders or around them."""
    parts: Parts = defaultdict(list)
    left_out: list[Path] = []
    splits = split_folders(path)
    if splits:
        left_out += [entry for entry in sources.visible(path) if entry not in splits]
    for root in splits or [path]:
        entries = sources.visible(root / root.name if _is_doubled(root) else root)
        class_files = _text_classes(entries, is_text) if is_text else set()
        for entry in entries:
            if entry in class_files:
                parts[splits.get(root)].append(Example(str(entry), entry.stem, entry))
                continue
            if not entry.is_dir():
                left_out.append(entry)
                continue
            inner = {} if splits else split_folders(entry)
            for folder in inner or [entry]:
                files = _class_files(folder, left_out, warnings)
                examples = [Example(str(file), entry.name, file) for file in files]
                parts[splits.get(root) or inner.get(folder)] += examples
    parts = {split: examples for split, examples in parts.items() if examples}
    if not parts:
        tables = [file for file in left_out if text_tables.is_table(file)]
        advice = f"if {tables[0]} lists its labels, name that" if tables else "make one for each"
        holder = "its splits have" if splits else "it has"
        raise InputError(f"{holder} no folder with the files of a class: {advice}")
    if None in parts and len(parts) > 1:
        raise InputError(
            f"some classes have folders for splits, but {parts[None][0].label!r} has none: "
            "split all classes, or none"
        )
    classes = {str(example.label).lower() for part in parts.values() for example in part}
    if "images" in classes and classes <= _ANNOTATED_PARTS:
        raise InputError(
            f"{' and '.join(sorted(classes))} are no classes, but the layout of a detector's data: "
            "make a folder for each class, or list the files and their labels in a .csv"
        )
    warnings += sources.about_left_out(left_out)
    return parts


def _text_classes(entries: Sequence[Path], is_text: IsText) -> set[Path]:
    """Where no folders are classes, files such as positive.txt and negative.txt are."""
    named = (x for x in entries if x.stem.lower() not in _NO_CLASS_NAMES)
    files = {x for x in named if x.suffix.lower() == ".txt" and is_text(x)}
    if any(entry.is_dir() for entry in entries) or splits_among(x.stem for x in files):
        return set()
    return files


def _class_files(folder: Path, left_out: list[Path], warnings: list[str]) -> list[Path]:
    unread: list[Path] = []
    files = sources.walk(folder, unread)
    if unread and not files:
        raise InputError(
            f"{folder} has no file that qrt reads, only such as {unread[0].name}: "
            "convert them, or move the folder out if it is no class"
        )
    if not files:
        warnings.append(f"{folder} is empty, so it is not a class")
    left_out += unread
    return files


def _is_doubled(folder: Path) -> bool:
    """Unpacking train.zip into a folder of its name gives train/train."""
    return sources.folders_in(folder) == [folder / folder.name]

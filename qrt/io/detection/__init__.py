"""A detector's data: pictures and the boxes of their objects, in COCO's or YOLO's layout."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Literal

from qrt.errors import InputError, naming
from qrt.io.detection import coco, yolo
from qrt.io.detection.annotations import DetectionData, Readers
from qrt.io.splits import Split

SUFFIXES = (".json", *yolo.YAML_SUFFIXES)

_IN_PLACE_OF: dict[str, list[Split | None]] = {
    "train": ["train", None, "validation", "test"],
    "test": ["test", "validation", None],
}


def is_detection_data(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in yolo.YAML_SUFFIXES or coco.is_file(path)
    with naming(path):
        return bool(_readers(path))


def read_detection_data(path: Path, split: Literal["train", "test"] = "test") -> DetectionData:
    """Lists the pictures, without opening them. A split that is to be scored must have objects."""
    path.stat()  # so that a missing file is reported as that, whatever its suffix
    with naming(path):
        readers = _readers(path)
        for choice in (choice for choice in _IN_PLACE_OF[split] if choice in readers):
            data = readers[choice]()
            if split == "train" or data.used:
                if choice:
                    data.notes.insert(0, f"of {path}, the {choice} split is used")
                return data
        raise InputError(_why_not(path, readers))


def _readers(path: Path) -> Readers:
    if path.is_dir():
        return coco.folder_readers(path) or yolo.folder_readers(path)
    if path.suffix.lower() in yolo.YAML_SUFFIXES:
        return yolo.yaml_readers(path)
    return {None: partial(coco.read, path)} if path.suffix.lower() == ".json" else {}


def _why_not(path: Path, readers: Readers) -> str:
    if "train" in readers:
        return (
            "it has no labelled test or validation split, or its pictures are not where it says: "
            "to score the train split instead, name its folder or its JSON"
        )
    if readers:
        return (
            "none of its pictures has an object. COCO lists those under 'annotations', and YOLO "
            "has labels/NAME.txt for images/NAME.jpg"
        )
    if path.suffix.lower() in yolo.YAML_SUFFIXES:
        return (
            "the pictures that it lists under 'train', 'val' or 'test' are not there: "
            f"give their folders from {path.absolute().parent}"
        )
    return (
        "a detector's data is a COCO JSON, a data.yaml, or a folder that has one of those, "
        "or images/ and labels/"
    )

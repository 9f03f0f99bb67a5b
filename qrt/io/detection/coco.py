"""COCO's JSON, in the folders that COCO, Roboflow, CVAT and others put it in."""

from __future__ import annotations

import json
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from qrt.errors import InputError, naming
from qrt.io import sources
from qrt.io.detection.annotations import (
    Annotation,
    DetectionData,
    Picture,
    Readers,
    Size,
    plain_name,
)
from qrt.io.files import decode
from qrt.io.labels import is_background
from qrt.io.splits import Split, split_of
from qrt.io.tables import whole_number

_KEY = re.compile(r'"(images|annotations)"\s*:\s*\[')  # YOLO folders may list "categories" too
_SNIFFED_BYTES = 1 << 16
_MOST_SNIFFED = 32  # a folder with more JSON files holds samples
_MOST_PROBED = 200  # pictures, to find the folder that has them
_PICTURE_FOLDERS = ("images", "data", "JPEGImages")


def is_file(path: Path) -> bool:
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_KEY.search(decode(file.read(_SNIFFED_BYTES), errors="ignore")))


def _files_in(folder: Path) -> list[Path]:
    """In the folder itself, in its annotations/, or in the folders of its splits."""
    inner = [x for x in sources.folders_in(folder) if x.name == "annotations" or split_of(x.name)]
    found: list[Path] = []
    for holder in folder, *inner:
        files = [x for x in sources.visible(holder) if x.suffix.lower() == ".json"]
        found += filter(is_file, files[:_MOST_SNIFFED])
    # COCO has captions and keypoints beside these.
    return [file for file in found if file.name.startswith("instances")] or found


def folder_readers(folder: Path) -> Readers:
    by_split: dict[Split | None, list[Path]] = defaultdict(list)
    for file in _files_in(folder):
        split = split_of(file.stem) or split_of(file.parent.relative_to(folder).name)
        by_split[split].append(file)
    return {split: partial(_read_only_one, each) for split, each in by_split.items()}


def _read_only_one(files: Sequence[Path]) -> DetectionData:
    if len(files) > 1:
        raise InputError(f"it has {sources.some_of(list(map(str, files)))}: name one of them")
    with naming(files[0].name):
        return read(files[0])


def read(path: Path) -> DetectionData:
    try:
        content = json.loads(decode(path.read_bytes()))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"it is not JSON: {error}") from error
    if not (isinstance(content, dict) and content.get("images")):
        raise InputError("it lists no 'images', so it is not COCO's JSON of annotations")
    categories = list(_entries(content, "categories", _category))
    images = _by_id(list(_entries(content, "images", _image)), "images")
    objects: dict[object, list[Annotation]] = {key: [] for key in images}
    for image, annotation in _entries(content, "annotations", _annotation):
        if image not in objects:
            raise InputError(f"an annotation is of image {image!r}, which 'images' does not list")
        objects[image].append(annotation)
    names = _names(categories, objects)
    _require_pixels([one for each in objects.values() for one in each])
    # pycocotools breaks ties between scores in the order of the ids, as they are written.
    written = {_id(entry["id"]): entry["id"] for entry in content["images"]}
    are_numbers = all(isinstance(x, (int, float)) for x in written.values())
    order = sorted(images, key=lambda key: written[key] if are_numbers else str(written[key]))
    paths = _located(path, [images[key][0] for key in order])
    pictures = [Picture(file, objects[key], images[key][1]) for key, file in zip(order, paths)]
    return DetectionData(pictures, names, files=[path])


def _entries(content: dict[str, Any], key: str, parse: Callable[[Any], Any]) -> Iterator[Any]:
    entries = content.get(key) or []
    if not isinstance(entries, list):
        raise InputError(f"its {key!r} must be a list")
    for at, entry in enumerate(entries):
        try:
            yield parse(entry)
        except KeyError as error:
            raise InputError(f"{key}[{at}] has no {error}") from error
        except (TypeError, ValueError, AttributeError, OverflowError) as error:
            raise InputError(f"{key}[{at}] is not as COCO has it: {error}") from error


def _id(value: object) -> int | str:
    """Some tools write the same id as a number in one place and as text in another."""
    return int(text) if (text := str(value).removesuffix(".0")).isdecimal() else str(value)


def _category_id(value: object) -> int:
    if (number := whole_number(str(value))) is None:
        raise ValueError(f"a category's id must be a whole number, and not {value!r}")
    return number


def _category(entry: dict[str, Any]) -> tuple[int, tuple[str, object]]:
    name = entry.get("name")
    return _category_id(entry["id"]), (
        "" if name is None else str(name),
        entry.get("supercategory"),
    )


def _image(entry: dict[str, Any]) -> tuple[int | str, tuple[str, Size | None]]:
    size = float(entry.get("width") or 0), float(entry.get("height") or 0)
    return _id(entry["id"]), (entry["file_name"].replace("\\", "/"), size if all(size) else None)


def _annotation(entry: dict[str, Any]) -> tuple[int | str, Annotation]:
    box = [float(value) for value in entry["bbox"]]
    if len(box) != 4 or not all(map(math.isfinite, box)) or min(box[2:]) < 0:
        raise ValueError(f"its bbox must be [left, top, width, height], and is {entry['bbox']}")
    left, top, width, height = box
    area = None if entry.get("area") in (None, "") else float(entry["area"])
    is_crowd = bool(int(entry.get("iscrowd") or 0))
    category = _category_id(entry["category_id"])
    return _id(entry["image_id"]), Annotation(category, left, top, width, height, area, is_crowd)


def _require_pixels(objects: Sequence[Annotation]) -> None:
    if objects and all(max(x.left, x.top, x.width, x.height) <= 1 for x in objects):
        raise InputError(
            "its boxes are fractions of their pictures, where COCO has pixels: "
            "multiply them by the width and the height"
        )


def _by_id(pairs: Sequence[tuple[Any, Any]], what: str) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise InputError(f"two of its {what} have the id {key!r}: give each its own")
    return found


def _names(
    categories: Sequence[tuple[int, tuple[str, object]]], objects: dict[object, list[Annotation]]
) -> dict[int, str | None]:
    """Without a background ahead of the classes, or their parent, which Roboflow lists there."""
    declared = _by_id(categories, "categories")
    used = {one.category for each in objects.values() for one in each}
    if not declared:
        return dict.fromkeys(sorted(used))
    if unknown := used - declared.keys():
        raise InputError(
            f"an annotation has category {min(unknown)}, which 'categories' does not list"
        )
    parents = {plain_name(str(parent)) for name, parent in declared.values() if parent != name}
    first = min(declared)
    others = {plain_name(name) for key, (name, _) in declared.items() if key != first}
    name, _ = declared[first]
    if first not in used and (is_background(name) or plain_name(name) in parents | others):
        del declared[first]
    return {key: declared[key][0] or None for key in sorted(declared)}


def _located(path: Path, names: Sequence[str]) -> list[Path]:
    """In the likeliest folder that has many of them. A name may be another machine's path."""
    folders = list(dict.fromkeys(_picture_folders(path)))
    parts = [PurePosixPath(name).parts for name in names]
    probed = parts[:: math.ceil(len(parts) / _MOST_PROBED)]
    for dropped in range(max(map(len, probed))):
        rests = [each[min(dropped, len(each) - 1) :] for each in probed]
        counts = [sum(os.path.isfile(x.joinpath(*rest)) for rest in rests) for x in folders]
        if max(counts):
            folder = next(x for x, count in zip(folders, counts) if 2 * count > max(counts))
            paths = [folder.joinpath(*each[min(dropped, len(each) - 1) :]) for each in parts]
            _require_own_files(dict(zip(parts, paths)))
            return paths
    raise InputError(
        f"its pictures, such as {names[0]}, are in none of the usual folders: "
        f"put them in {path.parent}, or in {path.parent / 'images'}"
    )


def _require_own_files(paths: dict[tuple[str, ...], Path]) -> None:
    """Without their folders, day/1.jpg and night/1.jpg would be one picture."""
    ((path, uses),) = Counter(paths.values()).most_common(1)
    if uses > 1:
        names = [str(PurePosixPath(*name)) for name in paths if paths[name] == path]
        raise InputError(
            f"{path} could be {' or '.join(names[:2])}: keep the pictures in those folders"
        )


def _picture_folders(path: Path) -> Iterator[Path]:
    """The likeliest first. Another split's folder may have pictures of the same names."""
    own, split = path.parent, split_of(path.stem)
    above = Path(os.path.normpath(own / os.pardir))
    for base in own, above:
        holders = [base, *(base / name for name in _PICTURE_FOLDERS)]
        for folder in (x for holder in holders for x in sources.folders_in(holder)):
            # instances_val2017.json is for val2017/, and val.json may be too.
            is_named = path.stem == folder.name or path.stem.endswith(f"_{folder.name}")
            if is_named or (split and split_of(folder.name) == split):
                yield from (folder, folder / "images")
        yield from holders
    yield Path()

"""YOLO's layout: labels/NAME.txt for each images/NAME.jpg, and perhaps a data.yaml."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from qrt.errors import InputError, naming
from qrt.io import picture_files, sources
from qrt.io.detection.annotations import Annotation, DetectionData, Picture, Readers
from qrt.io.files import File, decode, read_lines
from qrt.io.labels import read_labels
from qrt.io.splits import Split, split_of
from qrt.io.tables import whole_number

YAML_SUFFIXES = (".yaml", ".yml")

_SPLIT_KEYS = "train", "val", "valid", "validation", "test"
_DESCRIPTION = re.compile(r"(^|[\r\n])(names|nc) *:")  # as other YAML files lack
_NAME_FILES = "classes.txt", "obj.names", "_darknet.labels", "labels.txt"
_FOLDERS_ABOVE = 2  # data.yaml lies so far above images/val
_LARGEST_FRACTION = 1.5  # a box may reach over the edge, but pixels are far larger


def folder_readers(path: Path) -> Readers:
    if description := _yaml_in(path):
        return yaml_readers(description)
    folders = _picture_folders(path)
    return {split: partial(_read_folder, each, path) for split, each in folders.items()}


def yaml_readers(path: Path) -> Readers:
    fields = _fields(path)
    readers: Readers = {}
    for key in (key for key in _SPLIT_KEYS if fields.get(key)):
        entries = fields[key] if isinstance(fields[key], list) else [fields[key]]
        places = [_located(path.parent, str(fields.get("path") or ""), str(x)) for x in entries]
        if None not in places:  # Often only one split was downloaded.
            readers[split_of(key)] = partial(_read, list(filter(None, places)), path)
    if not readers:  # as where it has only names
        folders = _picture_folders(path.parent)
        readers = {split: partial(_read, each, path) for split, each in folders.items()}
    return readers


def _fields(path: Path) -> dict[str, Any]:
    import yaml

    try:
        fields = yaml.load(decode(path.read_bytes()).expandtabs(), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path.name} is not YAML: {getattr(error, 'problem', error)}") from error
    return fields if isinstance(fields, dict) else {}


def _yaml_in(folder: Path) -> Path | None:
    files = [x for x in sources.visible(folder) if x.suffix.lower() in YAML_SUFFIXES]
    texts = {x: decode(x.read_bytes(), errors="ignore") for x in files if x.is_file()}
    files = [x for x, text in texts.items() if _DESCRIPTION.search(text)]
    found = [x for x in files if x.stem == "data"] or files
    if len(found) > 1:
        raise InputError(f"it has {sources.some_of(list(map(str, found)))}: name one of them")
    return found[0] if found else None


def _located(base: Path, root: str, entry: str) -> Path | None:
    """A path of data.yaml may be another machine's, and Roboflow's start with a needless "../"."""
    written = PurePosixPath(root.replace("\\", "/"), entry.replace("\\", "/"))
    parts = [part for part in written.parts if part not in ("/", "..")]
    # The split's name has to stay: images/ is no place for valid/images.
    last = max((at for at, part in enumerate(parts) if split_of(part)), default=len(parts) - 1)
    inside = [base.joinpath(*parts[at:]) for at in range(last + 1)]
    is_relative = not (root or written.is_absolute())
    places = [*inside[: 1 if is_relative else 0], base / written, *inside]
    return next(filter(os.path.exists, [*places, Path(written)]), None)


def _picture_folders(path: Path) -> dict[Split | None, list[Path]]:
    """images/val, val/images or images, or pictures with their labels beside them."""
    for holder in path / "images", path:
        splits: dict[Split | None, list[Path]] = {}
        for folder in sources.folders_in(holder):
            pictures = folder / "images" if (folder / "images").is_dir() else folder
            if split := split_of(folder.name):
                splits.setdefault(split, []).append(pictures)
        if any(_has_labels(folder) for each in splits.values() for folder in each):
            return splits
        if _has_labels(holder):
            return {None: [holder]}
    return {}


def _has_labels(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    if (labels := _label_folder(folder)) != folder and labels.is_dir():
        return True
    return any(_is_picture(x) and x.with_suffix(".txt").is_file() for x in folder.iterdir())


def _is_picture(path: Path) -> bool:
    return path.suffix.lower() in picture_files.FORMATS


def _label_folder(folder: Path) -> Path:
    """With labels in place of the last images. Sets may share pictures through a link."""
    for parts in folder.parts, Path(os.path.abspath(folder)).parts:
        if places := [at for at, part in enumerate(parts) if part == "images"]:
            return Path(*parts[: places[-1]], "labels", *parts[places[-1] + 1 :])
    return folder


def _read_folder(folders: Sequence[Path], root: Path) -> DetectionData:
    """The names may be beside the labels or, if one split was named, further up."""
    own = Path(os.path.abspath(root))
    is_part = split_of(own.name) or own.name in ("images", "obj_train_data")
    for folder in own, _label_folder(folders[0]), *own.parents[: _FOLDERS_ABOVE if is_part else 0]:
        files = [_yaml_in(folder), *(folder / x for x in _NAME_FILES)] if folder.is_dir() else []
        if found := next((file for file in files if file and file.is_file()), None):
            return _read(folders, found)
    return _read(folders, None)


def _read(places: Sequence[Path], description: Path | None) -> DetectionData:
    """`places` are folders of pictures, or files that list them."""
    is_yaml = description and description.suffix.lower() in YAML_SUFFIXES
    fields = _fields(description) if description and is_yaml else None
    has_names = fields is None or fields.get("names")
    names = dict(read_labels(description)) if description and has_names else {}
    has_keypoints = "kpt_shape" in (fields or {})
    pictures, label_files = [], []
    for path in (path for place in places for path in _pictures_in(place)):
        choices = _label_folder(path.parent) / f"{path.stem}.txt", path.with_suffix(".txt")
        file = next((file for file in choices if file.is_file()), None)
        objects = _objects(file, names, has_keypoints) if file else []
        pictures.append(Picture(path, objects, in_fractions=True))
        label_files += [file] if file else []
    if not pictures:
        raise InputError(f"{places[0]} has no pictures")
    used = sorted({one.category for picture in pictures for one in picture.objects})
    files = [*label_files, *filter(None, [description]), *places]
    data = DetectionData(pictures, names or dict.fromkeys(used), True, files)
    if bare := len(pictures) - len(label_files):
        data.notes.append(f"{bare} of {len(pictures)} pictures have no label file, so no objects")
    if unused := _without_pictures(label_files, places):
        listed = sources.some_of([file.name for file in unused])
        data.notes.append(f"these label files have no picture, and are left out: {listed}")
    return data


def _without_pictures(label_files: Sequence[Path], places: Sequence[Path]) -> list[Path]:
    """A list of pictures may leave out any on purpose."""
    folders = {_label_folder(place) for place in places if place.is_dir()}.difference(places)
    files = {file for folder in folders for file in folder.glob("[!.]*.txt")}
    return sorted(x for x in files.difference(label_files) if x.name not in _NAME_FILES)


def _pictures_in(place: Path) -> Iterator[Path]:
    if place.is_dir():
        yield from filter(_is_picture, sources.walk(place, []))
        return
    for line in filter(None, map(str.strip, read_lines(File(place)))):
        yield _located(place.parent, "", line) or place.parent / line


def _objects(file: Path, names: Mapping[int, str], has_keypoints: bool) -> list[Annotation]:
    objects = []
    with naming(file):
        for number, line in enumerate(read_lines(File(file)), 1):
            if cells := line.split():
                with naming(f"line {number}"):
                    objects.append(_object(cells, names, has_keypoints))
    return objects


def _object(cells: Sequence[str], names: Mapping[int, str], has_keypoints: bool) -> Annotation:
    """A class, and a box's centre and size or a polygon's corners. A score or keypoints may follow
    a box."""
    category = whole_number(cells[0])
    try:
        values = [float(cell) for cell in cells[1:]]
    except ValueError:
        values = []
    if category is None or category < 0 or len(values) < 4 or not all(map(math.isfinite, values)):
        raise InputError("it must have a class number, and a box's centre, width and height")
    if names and category not in names:
        raise InputError(
            f"it has class {category}, but the names go from {min(names)} to {max(names)}"
        )
    is_box = has_keypoints or len(values) <= 5 or _are_keypoints(values[4:])
    if not is_box and len(values) % 2:
        raise InputError(
            f"its {len(values)} values are neither a box nor a polygon: remove any scores, "
            "or give kpt_shape in data.yaml if they are keypoints"
        )
    if not is_box:
        xs, ys = values[::2], values[1::2]
        box = min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)
    else:
        values = x, y, width, height = values[:4]
        box = x - width / 2, y - height / 2, width, height
    if max(values) > _LARGEST_FRACTION or min(box[2:]) < 0:
        raise InputError(
            "its values must be fractions of the picture: divide pixels by its width and height. "
            "Remove any track ids, and give kpt_shape in data.yaml for keypoints"
        )
    return Annotation(category, *box)


def _are_keypoints(values: Sequence[float]) -> bool:
    """Triples that end in a visibility. An even count is a polygon's, unless it has a 2."""
    visibilities = values[2::3]
    are_triples = len(values) % 3 == 0 and set(visibilities) <= {0, 1, 2}
    return are_triples and (len(values) % 2 == 1 or 2 in visibilities)

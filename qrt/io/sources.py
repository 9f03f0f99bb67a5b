"""Which files make up each run, and which input each one feeds."""

from __future__ import annotations

import glob
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from qrt.errors import InputError
from qrt.graph import Tensor
from qrt.io import arrays, audio, picture_files, video
from qrt.io.files import File
from qrt.io.picture_layout import PictureLayout

if TYPE_CHECKING:
    from qrt.io.text import TextInputs

NUMPY_SUFFIXES = (".npy", ".npz")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
SUFFIXES = (
    *picture_files.FORMATS,
    *audio.SUFFIXES,
    *video.SOUND_SUFFIXES,
    *video.SUFFIXES,
    *NUMPY_SUFFIXES,
    *TABLE_SUFFIXES,
    ".json",
    *arrays.RAW_SUFFIXES,
)

_MOST_LISTED = 6
_DESKTOP_FILES = ("Thumbs.db", "desktop.ini", "__MACOSX")


@dataclass(frozen=True, eq=False)
class AliasedInput(Tensor):
    """An input that also goes by the name that the model's only signature gives it."""

    alias: str = ""


@dataclass(frozen=True)
class Source:
    """The files of one run, each with the position of the input that it feeds."""

    name: str
    files: tuple[tuple[int, Path], ...]
    shared: tuple[tuple[int, Path], ...] = ()  # those of them that NAME=FILE gives to every run

    @property
    def own(self) -> list[Path]:
        """The files that tell this run from the others."""
        return [path for at, path in self.files if (at, path) not in self.shared]

    def read(self) -> list[tuple[int, File]]:
        return [(position, File(path)) for position, path in self.files]


def find_sources(
    arguments: Sequence[str | Path],
    tensors: Sequence[Tensor],
    warnings: list[str] | None = None,
    text: TextInputs | None = None,
    *,
    with_videos: bool = False,
) -> list[Source]:
    """Each argument is a file, a folder or NAME=FILE.

    A named file feeds its input in every run. The others make one run if there is one for each
    input that is left, and otherwise a run each. What is left out of a folder gets a warning.
    A text file feeds several inputs, and so is always on its own. A folder's videos are left out
    unless asked for, since the frames of one would outnumber the pictures beside it.
    """
    named: dict[int, Path] = {}
    paths = []
    for argument in map(str, arguments):
        name, equals, path = argument.partition("=")
        if not equals or os.path.exists(argument):
            paths += _expanded(argument)
        elif named.setdefault(position_of(name, tensors), Path(path)) != Path(path):
            raise InputError(f"input {name!r} is given twice")
    left = [at for at in range(len(tensors)) if at not in named]
    if paths and not left:
        raise InputError(f"the model has no input left for {paths[0]}: it takes {listed(tensors)}")

    def is_text(path: Path) -> bool:
        return text is not None and text.takes(path) and text.position in left

    if not paths or (
        len(paths) == len(left) > 1
        and all(_can_feed(path, tensors[at]) and not is_text(path) for path, at in zip(paths, left))
    ):
        files = tuple(sorted({**named, **dict(zip(left, paths))}.items()))
        shared = tuple(named.items()) if paths else ()
        return [Source(" ".join(str(path) for _, path in files), files, shared)]
    sources = []
    left_out: list[Path] = []
    for file in (file for path in paths for file in _files_in(path, left_out, with_videos)):
        at = next((at for at in left if _can_feed(file, tensors[at])), left[0])
        at = text.position if text and is_text(file) else at
        sources.append(Source(str(file), ((at, file), *named.items()), tuple(named.items())))
    if warnings is not None:
        warnings += about_left_out(left_out)
    return sources


def position_of(name: str, tensors: Sequence[Tensor]) -> int:
    """An input goes by its name, its alias or its position."""
    aliases = [x.alias if isinstance(x, AliasedInput) else None for x in tensors]
    for names in ([x.name for x in tensors], aliases, [*map(str, range(len(tensors)))]):
        if name in names:
            return names.index(name)
    raise InputError(f"the model has no input {name!r}: it takes {listed(tensors)}")


def listed(tensors: Sequence[Tensor]) -> str:
    return some_of([f"{tensor.name!r} {tensor}" for tensor in tensors]) or "none"


def some_of(items: Sequence[str], most: int = _MOST_LISTED) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def _expanded(argument: str) -> list[Path]:
    """Windows's shells leave *.png to the program."""
    matches = [] if os.path.exists(argument) else sorted(glob.glob(argument))
    return [Path(name) for name in matches or [argument]]


def _can_feed(path: Path, tensor: Tensor) -> bool:
    is_picture = path.suffix.lower() in picture_files.FORMATS
    return not path.is_dir() and not (is_picture and PictureLayout.of(tensor) is None)


def _files_in(path: Path, left_out: list[Path], with_videos: bool) -> list[Path]:
    if not path.is_dir():
        return [path]
    others: list[Path] = []
    files = walk(path, others)
    videos = {x for x in others if with_videos and video.is_video(x) and x.is_file()}
    if videos and (video.has_pyav() or not files):  # or else the warning says what they need
        files, others = sorted([*files, *videos]), [x for x in others if x not in videos]
    left_out += others
    if not files:
        read = (x for x in SUFFIXES if with_videos or is_input(x))
        raise InputError(f"{path} has no file that qrt reads: {' '.join(read)}")
    return files


def visible(folder: Path) -> list[Path]:
    """In the order of names. Hidden files, and those that a desktop leaves, are not the user's."""
    return sorted(
        path for path in folder.iterdir() if path.name[0] != "." and path.name not in _DESKTOP_FILES
    )


def folders_in(path: Path) -> list[Path]:
    can_list = path.is_dir() and os.access(path, os.R_OK | os.X_OK)
    return [entry for entry in visible(path) if entry.is_dir()] if can_list else []


def is_input(name: str) -> bool:
    """Whether it may be a sample of a data set. Phones keep videos among their photos."""
    name = name.lower()
    return name.endswith(SUFFIXES) and not name.endswith(video.SUFFIXES)


def walk(folder: Path, left_out: list[Path], above: tuple[Path, ...] = ()) -> list[Path]:
    """The inputs, to any depth. The others are added to `left_out`."""
    files: list[Path] = []
    above = (*above, folder.resolve())
    for path in visible(folder):
        if not path.is_dir():
            # Opening a pipe would wait for ever. A broken link is kept, to be reported.
            is_special = path.exists() and not path.is_file()
            (files if is_input(path.name) and not is_special else left_out).append(path)
        elif not os.access(path, os.R_OK | os.X_OK):
            left_out.append(path)
        elif not any(outer.is_relative_to(path.resolve()) for outer in above):  # a link that loops
            files += walk(path, left_out, above)
    return files


def about_left_out(paths: Sequence[Path]) -> list[str]:
    """One warning that counts them by kind, or none."""
    if not paths:
        return []
    kinds = Counter(
        "closed folder" if path.is_dir() else path.suffix.lower() or "without a suffix"
        for path in paths
    )
    counts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
    lacks_pyav = any(map(video.is_video, paths)) and not video.has_pyav()
    hint = ". For videos, `qrt run` needs PyAV: pip install av" if lacks_pyav else ""
    return [f"left out: {counts}, such as {paths[0]}{hint}"]

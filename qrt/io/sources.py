"""Which files make up each run, and which input each one feeds."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from qrt.errors import InputError
from qrt.graph import Tensor
from qrt.io import arrays, audio, images
from qrt.io.files import File

NUMPY_SUFFIXES = (".npy", ".npz")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
SUFFIXES = (
    *images.FORMATS,
    *audio.SUFFIXES,
    *NUMPY_SUFFIXES,
    *TABLE_SUFFIXES,
    ".json",
    *arrays.RAW_SUFFIXES,
)


@dataclass(frozen=True)
class Source:
    """The files of one run, each with the position of the input that it feeds."""

    name: str
    files: tuple[tuple[int, Path], ...]

    def read(self) -> list[tuple[int, File]]:
        return [(position, File(path, path.read_bytes())) for position, path in self.files]


def find_sources(arguments: Sequence[str | Path], tensors: Sequence[Tensor]) -> list[Source]:
    """Each argument is a file, a folder or NAME=FILE.

    A named file feeds its input in every run. The others make one run if there is one for each
    input that is left, and otherwise a run each.
    """
    named: dict[int, Path] = {}
    paths = []
    for argument in map(str, arguments):
        name, equals, path = argument.partition("=")
        if not equals or os.path.exists(argument):
            paths.append(Path(argument))
        elif named.setdefault(position_of(name, tensors), Path(path)) != Path(path):
            raise InputError(f"input {name!r} is given twice")
    left = [at for at in range(len(tensors)) if at not in named]
    if paths and not left:
        raise InputError(f"the model has no input left for {paths[0]}: it takes {listed(tensors)}")
    if not paths or (
        len(paths) == len(left) > 1
        and all(_can_feed(path, tensors[at]) for path, at in zip(paths, left))
    ):
        files = tuple(sorted({**named, **dict(zip(left, paths))}.items()))
        return [Source(" ".join(str(path) for _, path in files), files)]
    sources = []
    for file in (file for path in paths for file in _files_in(path)):
        at = next((at for at in left if _can_feed(file, tensors[at])), left[0])
        sources.append(Source(str(file), ((at, file), *named.items())))
    return sources


def position_of(name: str, tensors: Sequence[Tensor]) -> int:
    """An input goes by its name or by its position."""
    for names in ([tensor.name for tensor in tensors], [*map(str, range(len(tensors)))]):
        if name in names:
            return names.index(name)
    raise InputError(f"the model has no input {name!r}: it takes {listed(tensors)}")


def listed(tensors: Sequence[Tensor]) -> str:
    return ", ".join(f"{tensor.name!r} {tensor}" for tensor in tensors) or "none"


def _can_feed(path: Path, tensor: Tensor) -> bool:
    is_picture = path.suffix.lower() in images.FORMATS
    return not path.is_dir() and not (is_picture and images.Layout.of(tensor) is None)


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = list(_walk(path))
    if not files:
        raise InputError(f"{path} has no file that qrt reads: {' '.join(SUFFIXES)}")
    return files


def _walk(folder: Path) -> Iterator[Path]:
    """In the order of names. Hidden files are not the user's, and a link to a folder may loop."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from () if path.is_symlink() else _walk(path)
        elif path.suffix.lower() in SUFFIXES:
            yield path

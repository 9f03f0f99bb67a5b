"""The arrays of a .npy or an .npz, read a row at a time, so that a file may exceed memory."""

from __future__ import annotations

import math
import weakref
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np

from qrt.errors import InputError, naming
from qrt.io.arrays import reading_numpy, require_numpy_file
from qrt.io.files import Row
from qrt.limits import limits

_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}
_CHUNK_BYTES = 2**18


class ArrayOnDisk:
    """Rows are best read in order: going back in an archive unpacks it from the start."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        """`stream` holds a .npy of `size` bytes, and is closed when this object goes."""
        weakref.finalize(self, stream.close)
        self._stream, self._size = stream, size
        self._whole: np.ndarray | None = None
        read_header = _HEADER_READERS.get(np.lib.format.read_magic(stream))
        if read_header is None:
            raise InputError("it has named fields, or a version that qrt does not read")
        self.shape, self._is_column_major, self.dtype = read_header(stream)
        self._start = stream.tell()
        if self.dtype.hasobject:
            raise InputError("it holds pickled objects, which are never loaded: save plain arrays")
        if min(self.shape, default=0) < 0 or self._start + self._bytes(self.shape) > size:
            raise InputError(f"it is too short for its shape, {list(self.shape)}")

    @property
    def stand_in(self) -> np.ndarray:
        """An array of this shape that takes no memory, to ask what it fits."""
        return np.broadcast_to(np.False_, self.shape)

    def whole(self) -> np.ndarray:
        if self._whole is None:
            limits.check("archive_bytes", self._size, "an array that is read whole")
            self._whole = self._read(0, self.shape)
        return self._whole

    def row(self, at: int) -> np.ndarray:
        if self._is_column_major:  # so each row is scattered over all of the file
            return self.whole()[at]
        size = self._bytes(self.shape[1:])
        limits.check("tensor_bytes", size, "a sample")
        return self._read(at * size, self.shape[1:])

    def _read(self, offset: int, shape: tuple[int, ...]) -> np.ndarray:
        with reading_numpy():
            if self._stream.tell() != self._start + offset:
                self._stream.seek(self._start + offset)
            values = np.frombuffer(self._stream.read(self._bytes(shape)), self.dtype)
            return values.reshape(shape, order="F" if self._is_column_major else "C")

    def _bytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * self.dtype.itemsize


def open_arrays(path: Path) -> ArrayOnDisk | dict[str, ArrayOnDisk]:
    """As `parse_numpy`, but the values stay in the file."""
    with path.open("rb") as file:
        require_numpy_file(start := file.read(len(np.lib.format.MAGIC_PREFIX)))
    with reading_numpy():
        if start == np.lib.format.MAGIC_PREFIX:
            return ArrayOnDisk(path.open("rb"), path.stat().st_size)
        with zipfile.ZipFile(path) as archive:  # A member that is open outlives its archive.
            return {
                member.filename.removesuffix(".npy"): _open_member(archive, member)
                for member in archive.infolist()
            }


def _open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> ArrayOnDisk:
    # The checksum is tested at the end of a member, by when damaged rows would have been used.
    with archive.open(member) as stream:
        while stream.read(_CHUNK_BYTES):
            pass
    with naming(member.filename):
        return ArrayOnDisk(archive.open(member), member.file_size)


def read_row(path: Path, arrays: Mapping[str, ArrayOnDisk], at: int) -> Row:
    return Row(Path(f"{path}[{at}]"), {name: array.row(at) for name, array in arrays.items()})

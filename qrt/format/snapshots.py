"""A file's content as it was when it was opened, whatever becomes of the file.

A mapping of the user's own file would follow each write to it, and end the process if it shrank.
So a small file is read. A large one is copied to a file that nobody writes to, and that is mapped:
its pages take memory only while they are needed, and processes share them through the cache.
Only a file that nobody can change needs no copy.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import weakref
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

from qrt import cache_folder, on_demand
from qrt.errors import ModelError
from qrt.limits import limits
from qrt.mapping import map_file, release_pages

if TYPE_CHECKING:
    import fcntl

    from qrt import writing
else:
    fcntl, writing = on_demand.Module("fcntl"), on_demand.Module("qrt.writing")

MAPPED_FROM = 4 << 20  # bytes

_CHUNK_BYTES = 256 << 10  # which stay in the processor's cache between being read and being used
_RESIDENT_BYTES = 16 * _CHUNK_BYTES
_SAMPLES, _SAMPLE_BYTES = 64, 512
# The cache also needs room for the packed weights, or each would push the other out at every start.
_CACHE_BYTES_PER_BYTE = 3
_LARGE_TEMPORARY_FILES = "/var/tmp"  # since /tmp is often in memory
_MOUNTS = "/proc/self/mountinfo"
_UNWRITABLE_FILE_SYSTEMS = (b"squashfs", b"erofs", b"cramfs")

_in_use: weakref.WeakValueDictionary[str, mmap.mmap] = weakref.WeakValueDictionary()


def snapshot(file: BinaryIO) -> memoryview:
    """Of a regular file that is not empty. Those of equal content share their memory."""
    before = os.fstat(file.fileno())
    if before.st_size >= MAPPED_FROM and _cannot_change(before):
        return memoryview(map_file(file))
    size, name = before.st_size, _name(file, before.st_size)
    copy = _in_use.get(name)
    if copy is None or not _is_copy(copy, file, size):
        if size >= MAPPED_FROM and is_on_disk(before):
            copy = _in_cache(file, size, name) or _in_temporary_file(file, size)
        else:
            copy = None
        copy = _in_use[name] = copy or _in_memory(file, size)
    after = os.fstat(file.fileno())
    if (len(copy), after.st_size, after.st_mtime_ns) != (size, size, before.st_mtime_ns):
        raise ModelError("the file changed while it was being read: try again once it is written")
    return memoryview(copy).toreadonly()


def is_on_disk(status: os.stat_result) -> bool:
    """A file with no name, as from memfd_create, is how a program passes bytes for a path."""
    return status.st_nlink > 0


def _cannot_change(status: os.stat_result) -> bool:
    """A read-only mount does not show that: the same files may be writable through another."""
    if sys.platform == "linux":
        device = f"{os.major(status.st_dev)}:{os.minor(status.st_dev)}".encode()
        with contextlib.suppress(OSError), open(_MOUNTS, "rb") as mounts:
            for fields in map(bytes.split, mounts):
                if fields[2] == device:
                    return fields[fields.index(b"-") + 1] in _UNWRITABLE_FILE_SYSTEMS
    return False


def _name(file: BinaryIO, size: int) -> str:
    """It only says where to look for a copy, so samples of the content will do."""
    checksum = 0
    for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
        file.seek(start)
        checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
    return f"model-{size}-{checksum:08x}"


def _is_copy(copy: mmap.mmap, file: BinaryIO, size: int) -> bool:
    content, end = memoryview(copy), 0
    for chunk in _chunks(file, size):
        if not chunk.startswith(content[end : end + len(chunk)]):  # `==` is slow on a view.
            return False
        end += len(chunk)
        if end % _RESIDENT_BYTES == 0:
            release_pages(content)
    return end == len(copy) == size


def _in_cache(file: BinaryIO, size: int, name: str) -> mmap.mmap | None:
    def stored() -> mmap.mmap | None:
        with contextlib.suppress(OSError), cache_folder.open_file(name) as cached:
            if os.fstat(cached.fileno()).st_size == size:
                copy = map_file(cached)
                return copy if _is_copy(copy, file, size) else None
        return None

    if size * _CACHE_BYTES_PER_BYTE > limits.value("cache_bytes"):
        return None
    if (copy := stored()) is None:
        cache_folder.write(name, _chunks(file, size), size)
    return copy or stored()


def _in_temporary_file(file: BinaryIO, size: int) -> mmap.mmap | None:
    chosen = os.environ.get("TMPDIR") or _LARGE_TEMPORARY_FILES
    for folder in dict.fromkeys([chosen, _LARGE_TEMPORARY_FILES, None]):
        with contextlib.suppress(OSError), writing.temporary_file(folder) as temporary:
            if _is_in_memory(temporary):
                continue
            temporary.writelines(_chunks(file, size))
            temporary.flush()
            return map_file(temporary) if temporary.tell() == size else None
    return None


def _is_in_memory(file: BinaryIO) -> bool:
    """As on tmpfs, where a copy's pages cannot be dropped. Only such files have seals."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            fcntl.fcntl(file, fcntl.F_GET_SEALS)
            return True
    return False


def _in_memory(file: BinaryIO, size: int) -> mmap.mmap:
    copy = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    file.seek(0)
    file.readinto(copy)  # type: ignore[attr-defined]
    return copy


def _chunks(file: BinaryIO, size: int) -> Iterator[bytes]:
    file.seek(0)
    return (file.read(min(_CHUNK_BYTES, size - at)) for at in range(0, size, _CHUNK_BYTES))

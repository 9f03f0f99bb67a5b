"""Read and write a zip in memory. Nothing is ever extracted to disk."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping

from qrt.errors import ModelError
from qrt.limits import limits

_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    OverflowError,
    RuntimeError,
    ValueError,
)

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # its magic, and the lengths of the two fields after it
_ENCRYPTED = 1  # a bit of a member's flags
_EXTRA_HEADER = struct.Struct("<HH")  # an extra field's id and length
_PADDING_FIELD = 0xD935  # the id that Android's zipalign uses
_ALIGNMENT = 64
_ZIP64_MARGIN = 1.05  # zipfile's, for a member that grows when it is compressed


class Archive(Mapping[str, bytes]):
    """The files of the zip that `content` is, or ends with. Each is unpacked when asked for."""

    def __init__(self, content: memoryview) -> None:
        self._members: dict[str, zipfile.ZipInfo] = {}
        self._content = content
        file = _ViewFile(content)
        try:
            if zipfile.is_zipfile(file):
                self._zip = zipfile.ZipFile(file)
                self._members = {member.filename: member for member in self._zip.infolist()}
        except _DAMAGE as error:
            raise ModelError(f"the zip is damaged: {error}") from error
        self._unpacked_bytes = sum(member.file_size for member in self._members.values())

    def __getitem__(self, name: str) -> bytes:
        member = self._members[name]
        limits.check("archive_bytes", self._unpacked_bytes, "the unpacked zip")
        # zipfile bounds the output of no other method while it unpacks.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ModelError(f"{name!r} in the zip must be stored or deflated: zip it again")
        try:
            with self._zip.open(member) as file:
                return file.read(member.file_size)
        except _DAMAGE as error:
            raise ModelError(f"cannot unpack {name!r} from the zip: {error}") from error

    def view(self, name: str) -> memoryview:
        """A member that is stored as it is stays in place, and its checksum is not read."""
        member = self._members[name]
        if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & _ENCRYPTED:
            return memoryview(self[name])
        rest = self._content[max(member.header_offset, 0) :]
        if len(rest) >= _LOCAL_HEADER.size:
            magic, *lengths = _LOCAL_HEADER.unpack_from(rest)
            data = rest[_LOCAL_HEADER.size + sum(lengths) :][: member.file_size]
            if magic == b"PK\3\4" and len(data) == member.file_size:
                return data
        raise ModelError(f"the zip is damaged: {name!r} is not where its index says")

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)


def write_zip(
    file: io.BytesIO, files: Mapping[str, bytes | memoryview], *, aligned: bool = False
) -> None:
    """With a fixed date, so that the same files give the same bytes.

    Runtimes use the models of a zip in place, and so need them `aligned`.
    """
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in files.items():
            member = zipfile.ZipInfo(name)
            if aligned:
                member.extra = _padding(member, file.tell(), len(content))
            archive.writestr(member, content)


def _padding(member: zipfile.ZipInfo, offset: int, size: int) -> bytes:
    """An extra field that aligns the content of a member whose header starts at `offset`."""
    member.CRC, member.file_size = 0, size
    is_zip64 = size * _ZIP64_MARGIN > zipfile.ZIP64_LIMIT
    spare = -(offset + len(member.FileHeader(is_zip64)) + _EXTRA_HEADER.size) % _ALIGNMENT
    return _EXTRA_HEADER.pack(_PADDING_FIELD, spare) + bytes(spare)


class _ViewFile(io.RawIOBase):
    """Like BytesIO, which would copy the whole model."""

    def __init__(self, content: memoryview) -> None:
        self._content = content
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, len(self._content))[whence]
        if position < 0:
            raise OSError("an offset points before the start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        data = bytes(self._content[self._position :][: size if size >= 0 else None])
        self._position += len(data)
        return data

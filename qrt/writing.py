"""The one way to write a whole file."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


class _Checked(io.BufferedWriter):
    """Given a descriptor, NumPy writes past Python, and loses the error of its last write."""

    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """The file gets all that is written, or stays as it was."""
    target = path.resolve()  # write through a link, not over it
    draft = target.with_name(f".qrt-{os.urandom(6).hex()}.tmp")
    try:
        with _Checked(raw := io.FileIO(draft, "xb")) as file:
            yield file
            file.flush()
            os.fsync(raw.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)

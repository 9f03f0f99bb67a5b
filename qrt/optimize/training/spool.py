"""The features of a data set in a temporary file, so that memory does not grow with the data."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from qrt.errors import InputError
from qrt.optimize.training.learner import Features
from qrt.optimize.training.network import Shapes


class Spool:
    """Numbered slots of one sample each, written and read in any order."""

    def __init__(self, folder: Path) -> None:
        # The system's own folder for temporary files is often in memory.
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._shapes: Shapes | None = None
        self._record = np.dtype([])

    def close(self) -> None:
        self._file.close()

    def write(self, slot: int, sample: Features) -> None:
        if self._shapes is None:
            self._shapes = sample.shapes
            self._record = np.dtype([("", x.dtype, x.shape[1:]) for x in sample.arrays])
        if sample.shapes != self._shapes:
            shapes = ([list(shape) for shape in own] for own in (sample.shapes, self._shapes))
            raise InputError(
                "it has shapes {}, but others have {}: make them alike".format(*shapes)
            )
        self._file.seek(slot * self._record.itemsize)
        self._file.writelines(array.tobytes() for array in sample.arrays)

    def read(self, slots: Iterable[int]) -> Features:
        assert self._shapes is not None and self._record.names
        records = np.frombuffer(b"".join(map(self._bytes_of, slots)), self._record)
        return Features(self._shapes, [records[name] for name in self._record.names])

    def _bytes_of(self, slot: int) -> bytes:
        self._file.seek(int(slot) * self._record.itemsize)
        return self._file.read(self._record.itemsize)

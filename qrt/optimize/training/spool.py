"""The features of a data set in a temporary file, so that memory does not grow with the data."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from qrt.errors import InputError
from qrt.optimize.training.learner import Features
from qrt.optimize.training.network import TrainablePart
from qrt.writing import temporary_file


class UnlikeShapes(InputError):
    """The layers that train are compiled for one shape, and samples give them several."""


class Spool:
    """Rows of one run of the model each, numbered as they are appended, and read in any order."""

    def __init__(self, folder: Path) -> None:
        # The system's own folder for temporary files is often in memory.
        self._file = temporary_file(folder)
        self._part: TrainablePart | None = None
        self._record = np.dtype([])
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def close(self) -> None:
        self._file.close()

    def append(self, run: Features) -> None:
        if self._part is None:
            self._part = run.part
            self._record = np.dtype([("", x.dtype, x.shape[1:]) for x in run.arrays])
        if run.part is not self._part:
            raise UnlikeShapes(
                "its size differs from that of other samples, and the layers that train take one "
                "size: make them alike, or train a new head alone"
            )
        self._file.seek(0, os.SEEK_END)
        self._file.writelines(array.tobytes() for array in run.arrays)
        self._count += 1

    def read(self, rows: Iterable[int]) -> Features:
        assert self._part is not None and self._record.names
        records = np.frombuffer(b"".join(map(self._bytes_of, rows)), self._record)
        return Features(self._part, [records[name] for name in self._record.names])

    def _bytes_of(self, row: int) -> bytes:
        self._file.seek(int(row) * self._record.itemsize)
        return self._file.read(self._record.itemsize)

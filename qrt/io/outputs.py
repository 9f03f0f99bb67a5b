"""Save a model's outputs as .npz, .json, .npy or raw bytes."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from qrt.errors import InputError
from qrt.format import encodings
from qrt.graph import Shape, Tensor
from qrt.io.arrays import RAW_SUFFIXES
from qrt.io.files import to_json
from qrt.io.spool import Spool
from qrt.runtime.values import to_real
from qrt.writing import writing

_FOR_SEVERAL = (".npz", ".json")
_SUFFIXES = (*_FOR_SEVERAL, ".npy", *RAW_SUFFIXES)


class OutputFile:
    """Outputs go by name, or by position where their names do not tell them apart. Those of
    several steps are joined like the samples of a batch, and never held in memory together."""

    def __init__(self, path: Path, tensors: Sequence[Tensor], *, real: bool = False) -> None:
        self._path, self._suffix = path, path.suffix.lower()
        if self._suffix not in _SUFFIXES:
            raise InputError(f"cannot write {path}: name it {', '.join(_SUFFIXES)}, .jsonl or .h")
        if len(tensors) != 1 and self._suffix not in _FOR_SEVERAL:
            raise InputError(
                f"{path} can hold one output, but the model has {len(tensors)}: use .npz"
            )
        names = [tensor.name for tensor in tensors]
        if not all(names) or len(set(names)) < len(names):
            names = [str(position) for position in range(len(names))]
        self._outputs = [_Output(name, tensor, real) for name, tensor in zip(names, tensors)]

    def add_step(self, arrays: Sequence[np.ndarray]) -> None:
        for output, array in zip(self._outputs, arrays):
            output.add(array)

    def save(self) -> None:
        with writing(self._path) as file:
            match self._suffix:
                case ".npz":
                    self._write_npz(file)
                case ".json":
                    self._write_json(file)
                case ".npy":
                    self._outputs[0].write_npy(file)
                case _:
                    self._outputs[0].write_raw(file)

    def _write_npz(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for output in self._outputs:
                with archive.open(f"{output.name}.npy", "w", force_zip64=True) as member:
                    output.write_npy(member)

    def _write_json(self, file: IO[bytes]) -> None:
        file.write(b"{")
        for at, output in enumerate(self._outputs):
            file.write(f"{', ' if at else ''}{to_json(output.name)}: ".encode())
            output.write_json(file)
        file.write(b"}\n")


class _Output:
    """What one output has given in each step."""

    def __init__(self, name: str, tensor: Tensor, real: bool) -> None:
        self.name, self._tensor, self._real = name, tensor, real
        self._steps = Spool[np.ndarray]()
        self._step_shape: Shape = ()
        self._dtypes: set[np.dtype] = set()  # strings have one for each length

    def add(self, array: np.ndarray) -> None:
        if self._steps and array.shape != self._step_shape:
            raise InputError(
                f"output {self.name!r} changes its shape: use -o FILE.jsonl with --values"
            )
        if self._real:
            array = to_real(array, self._tensor)
        if array.dtype == object:  # reading objects back would take pickle
            array = array.astype(bytes)
        self._steps.append(array)
        self._step_shape = array.shape
        self._dtypes.add(array.dtype)

    def write_npy(self, file: IO[bytes]) -> None:
        shape = self._step_shape if len(self._steps) == 1 else (len(self._steps), *self._row_shape)
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for row in self._rows():
            file.write(row.tobytes())

    def write_raw(self, file: IO[bytes]) -> None:
        is_bfloat16 = self._tensor.type == "bfloat16" and not self._real  # which NumPy lacks
        for row in self._rows():
            file.write(encodings.encode(row.ravel(), "bfloat16") if is_bfloat16 else row.tobytes())

    def write_json(self, file: IO[bytes]) -> None:
        if len(self._steps) == 1:
            file.write(to_json(*self._steps).encode())
            return
        for at, row in enumerate(self._rows()):
            file.write(f"{', ' if at else '['}{to_json(row)}".encode())
        file.write(b"]")

    @property
    def _dtype(self) -> np.dtype:
        return np.result_type(*self._dtypes).newbyteorder("<")

    @property
    def _row_shape(self) -> Shape:
        """A step's, without a batch axis of 1."""
        return self._step_shape[1:] if self._step_shape[:1] == (1,) else self._step_shape

    def _rows(self) -> Iterator[np.ndarray]:
        dtype = self._dtype
        return (step.astype(dtype, copy=False).reshape(self._row_shape) for step in self._steps)

"""LiteRT's TensorBuffer, in host memory."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from qrt.errors import InputError
from qrt.interpreter.errors import RunError
from qrt.runtime import copying


class TensorBuffer:
    """A tensor's memory. As in LiteRT, `read` and `write` copy bytes, and convert nothing."""

    def __init__(self, array: np.ndarray, *, borrowed: bool = False) -> None:
        self._memory: np.ndarray | None = array
        self._borrowed = borrowed  # the caller's array, which cannot grow

    @classmethod
    def create_from_host_memory(cls, data_array: np.ndarray) -> TensorBuffer:
        """A flat buffer that shares the array's memory."""
        if not _checked(data_array).flags.c_contiguous:
            raise InputError("the array must be C-contiguous: use numpy.ascontiguousarray")
        return cls(data_array.reshape(-1), borrowed=True)

    def write(self, data_array: np.ndarray) -> None:
        """Copy the array to the buffer's start."""
        if copying.fill((self._array,), (data_array,)):
            return
        data = _bytes_of(np.ascontiguousarray(_checked(data_array)))
        self._start(data.size)[:] = data

    def read(self, num_elements: int, output_dtype: DTypeLike) -> np.ndarray:
        """A flat copy of the buffer's start."""
        try:
            result = _checked(np.empty(num_elements, output_dtype))
        except (TypeError, ValueError) as error:
            raise InputError(f"cannot read {num_elements!r} of {output_dtype!r}") from error
        if not copying.fill((result,), (self._array.ravel(),)):
            _bytes_of(result)[:] = self._start(result.nbytes)
        return result

    def get_tensor_details(self) -> dict[str, Any]:
        return {"dtype": self._array.dtype.name, "shape": list(self._array.shape)}

    def destroy(self) -> None:
        self._memory = None

    @property
    def _array(self) -> np.ndarray:
        if self._memory is None:
            raise RunError("this TensorBuffer has been destroyed")
        return self._memory

    def _store(self, result: np.ndarray) -> None:
        """Take a run's result, whose shape may depend on its data."""
        if result.dtype != self._array.dtype:
            raise RunError(f"an output is {result.dtype}, but its buffer is {self._array.dtype}")
        if self._borrowed:
            self.write(result)
        else:
            self._memory = result

    def _start(self, size: int) -> np.ndarray:
        if size > self._array.nbytes:
            raise RunError(f"{size} bytes do not fit in a buffer of {self._array.nbytes}")
        return _bytes_of(self._array)[:size]


def _checked(array: np.ndarray) -> np.ndarray:
    if not isinstance(array, np.ndarray) or array.dtype.kind in "OSU":
        raise InputError("a TensorBuffer takes a NumPy array of numbers")
    return array


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)

"""Read NumPy's files and raw bytes, and fit any array to a tensor's shape and type."""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import threading
import tokenize
import zipfile
import zlib
from collections.abc import Iterator

import numpy as np

from qrt.errors import Error, InputError
from qrt.format import encodings
from qrt.graph import Shape, Tensor
from qrt.graph.batches import is_for_one_sample
from qrt.limits import limits

RAW_SUFFIXES = (".bin", ".raw")

# NumPy allocates what a header promises before it reads, hence MemoryError.
_NUMPY_FAULTS = (ValueError, EOFError, MemoryError, OverflowError, SyntaxError, tokenize.TokenError)
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, RuntimeError, OSError)
# NumPy reads a header with `ast`, which fails at random if threads share it in Python 3.11.
_parsing = threading.Lock()


def parse_numpy(data: bytes) -> np.ndarray | dict[str, np.ndarray]:
    """A .npy or a .npz. Pickled objects are never loaded."""
    require_numpy_file(data)
    with _parsing, reading_numpy():
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        size = sum(member.file_size for member in loaded.zip.infolist())
        limits.check("archive_bytes", size, "the unpacked archive")
        return {name: np.asarray(loaded[name]) for name in loaded.files}


def require_numpy_file(start: bytes) -> None:
    if not start.startswith((np.lib.format.MAGIC_PREFIX, b"PK")):
        raise InputError("it is not a NumPy file: write it with numpy.save or numpy.savez")


@contextlib.contextmanager
def reading_numpy() -> Iterator[None]:
    """Whatever a damaged file raises becomes an InputError."""
    try:
        yield
    except Error:
        raise
    except (*_NUMPY_FAULTS, *_ZIP_FAULTS) as error:
        raise InputError(f"NumPy cannot read it: {error}") from error


def parse_raw(data: bytes, tensor: Tensor) -> np.ndarray:
    """The tensor's own bytes, little-endian. A string tensor gets the file as one string."""
    if tensor.dtype == object:
        return np.array([data], object)
    width = 2 if tensor.type == "bfloat16" else tensor.dtype.itemsize
    is_free = -1 in (tensor.shape_signature or ())[1:]
    if len(data) % (width if is_free else max(width * tensor.size, 1)):
        raise InputError(f"it has {len(data)} bytes, but {tensor} takes {width * tensor.size}")
    if tensor.type == "bfloat16":
        return encodings.decode(memoryview(data), tensor.type, len(data) // width)
    stored = np.dtype(np.uint8) if tensor.dtype == bool else tensor.dtype.newbyteorder("<")
    return np.frombuffer(data, stored).astype(tensor.dtype)


def as_frames(array: np.ndarray, tensor: Tensor) -> np.ndarray | None:
    """[frames, *tensor.shape], if the array goes on past the tensor along its first axis."""
    if -1 in (tensor.shape_signature or ())[1:] or not 0 < tensor.size < array.size:
        return None
    given, wanted = _squeeze(array.shape), _squeeze(tensor.shape)
    if given[1:] not in ((), (tensor.size,), wanted, wanted[1:]):
        return None
    count = array.size // tensor.size
    return array.ravel()[: count * tensor.size].reshape(count, *tensor.shape)


def fits(array: np.ndarray, tensor: Tensor) -> bool:
    try:
        fit_shape(array, tensor)
    except InputError:
        return False
    return True


def fit_shape(array: np.ndarray, tensor: Tensor) -> np.ndarray:
    """Add axes of size 1 and unflatten, but never read values in another order than they have."""
    declared = tensor.shape_signature or tensor.shape
    batched = (-1, *declared[1:]) if is_for_one_sample(tensor) else declared
    given = array.shape
    padded = [given, (1, *given), (*given, 1), (1, *given, 1), (1, *_squeeze(given))]
    if given[1:2] == (1,) and len(given) == len(declared) + 1:  # whole inputs, by `numpy.stack`
        padded.append((given[0], *given[2:]))
    for pattern, shape in itertools.product((declared, batched), padded):
        if len(shape) == len(pattern) and all(p in (n, -1) for n, p in zip(shape, pattern)):
            return array.reshape(shape)
    squeezed, wanted = _squeeze(given), _squeeze(tensor.shape)
    row_sizes = {math.prod(wanted[axis:]) for axis in range(len(wanted))}
    is_flat, is_table = len(squeezed) < 2, len(squeezed) == 2 and squeezed[1] in row_sizes
    if array.size == tensor.size and (is_flat or is_table or squeezed == wanted):
        return array.reshape(tensor.shape)
    if is_table and is_for_one_sample(tensor) and squeezed[1] == tensor.size:
        return array.reshape(-1, *tensor.shape[1:])  # a sample in each row
    unflattened = (*tensor.shape[:1], *declared[1:])
    if is_flat and unflattened.count(-1) == 1 and array.size % (-math.prod(unflattened) or 1) == 0:
        return array.reshape(unflattened)
    raise InputError(
        f"its shape is {list(given)}, but input {tensor.name!r} takes {tensor.type}{list(declared)}"
    )


def fit_type(array: np.ndarray, tensor: Tensor) -> np.ndarray:
    """Convert where that keeps every value, up to the rounding of floats."""
    kind = tensor.dtype.kind
    if tensor.type == "bfloat16" and array.dtype == np.dtype("V2"):  # as NumPy saves that type
        values = encodings.decode(memoryview(array.tobytes()), tensor.type, array.size)
        array = values.reshape(array.shape)
    if kind == "O" and array.dtype.kind in "OSU":
        return (np.char.encode(array) if array.dtype.kind == "U" else array).astype(object)
    if kind == "O" or array.dtype.kind not in ("biufc" if kind == "c" else "biuf"):
        has = "text" if array.dtype.kind in "SU" else array.dtype
        raise InputError(f"it holds {has}, but input {tensor.name!r} takes {tensor.type}")
    with np.errstate(all="ignore"):
        converted = array.astype(tensor.dtype, order="C", copy=False)
    if kind in "biu" and array.dtype != tensor.dtype and (lost := array[converted != array]).size:
        raise InputError(
            f"it holds {array.dtype} values, such as {lost[0]}, "
            f"but input {tensor.name!r} takes {tensor.type}"
        )
    return converted


def _squeeze(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)

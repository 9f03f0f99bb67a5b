"""The ways in which a buffer stores a constant's values."""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np

from qrt.errors import ModelError
from qrt.format.schema import DTYPES
from qrt.graph import Shape, Sparsity, bit_fields

# The types that are stored narrower than their arrays.
NARROW_BITS = {
    "int2": 2,
    "int4": 4,
    "uint4": 4,
    "float8_e4m3fn": 8,
    "float8_e5m2": 8,
    "bfloat16": 16,
}
PACKED_TYPES = {type for type, bits in NARROW_BITS.items() if bits < 8}


def decode(raw: memoryview, type: str, count: int) -> np.ndarray:
    """`count` values in a row: a view of `raw`, where NumPy has their type."""
    if type == "string":
        return _strings(raw, count)
    dtype = np.dtype(DTYPES[type])
    if dtype.hasobject:
        raise ModelError(f"a {type} cannot be a constant")
    stored = stored_bytes(raw, type, count)
    if type in PACKED_TYPES:
        return bit_fields.unpacked(stored, NARROW_BITS[type], dtype)[:count]
    if type == "bfloat16":
        return (stored.view("<u2").astype("<u4") << 16).view(dtype)
    if type in NARROW_BITS:
        return float8_values(type)[stored]
    if type == "bool" and stored.max(initial=0) > 1:
        return stored != 0
    values = stored.view(dtype)
    return values if values.flags.aligned else values.copy()


def stored_size(type: str, count: int) -> int:
    """The bytes that `count` numbers take in a buffer."""
    bits = NARROW_BITS.get(type, 8 * np.dtype(DTYPES[type]).itemsize)
    return -(-count * bits // 8)


def stored_bytes(raw: memoryview, type: str, count: int) -> np.ndarray:
    """Those of `count` numbers."""
    size = stored_size(type, count)
    if len(raw) < size:
        raise ModelError(f"its values need {size:,} bytes, but its buffer has {len(raw):,}")
    return np.frombuffer(raw[:size], np.uint8)


def encode(values: np.ndarray, type: str) -> bytes | memoryview:
    """The inverse of `decode`, for contiguous values in a row."""
    if type == "string":
        offsets = np.cumsum([4 * (len(values) + 2), *map(len, values)])
        return np.array([len(values), *offsets], "<i4").tobytes() + b"".join(values)
    if type == "bfloat16":
        return (values.view("<u4") >> 16).astype("<u2").tobytes()
    if type.startswith("float8"):
        patterns = float8_values(type).view("<u4")  # as bits, so that NaN and -0.0 are found
        order = np.argsort(patterns, kind="stable").astype(np.uint8)
        return order[np.searchsorted(patterns[order], values.view("<u4"))].tobytes()
    stored = values.view(np.uint8)
    if bits := NARROW_BITS.get(type):
        return bit_fields.packed(np.pad(stored, (0, -len(stored) % (8 // bits))), bits).tobytes()
    return stored.data


def float8_values(type: str) -> np.ndarray:
    """The value of each byte. Both types are a float16 with fewer bits."""
    codes = np.arange(256, dtype=np.uint16)
    if type == "float8_e5m2":
        return (codes << 8).view(np.float16).astype(np.float32)
    halves = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16)
    return np.where(codes & 0x7F == 0x7F, np.float32("nan"), halves.astype(np.float32) * 256)


def _strings(raw: memoryview, count: int) -> np.ndarray:
    """A count, the offset of each string and of the end, then the text."""
    header = decode(raw, "int32", count + 2)
    offsets = header[1:].astype(np.int64)
    if header[0] != count:
        raise ModelError(f"its shape has {count} strings, but its buffer has {header[0]}")
    if (np.diff(offsets, prepend=0, append=len(raw)) < 0).any():
        raise ModelError("its strings lie outside their buffer")
    return np.array([bytes(raw[start:end]) for start, end in pairwise(offsets.tolist())], object)


def sparse_positions(shape: Shape, sparsity: Sparsity, at_most: int) -> np.ndarray:
    """Where each stored value, of `at_most`, belongs in the flattened dense tensor."""
    # A dense level is paid for by the values, or by the segments of a later level.
    at_most += sum(len(level[0]) for level in sparsity.levels if not isinstance(level, int))
    positions = np.zeros(1, np.int64)
    for level, (extent, stride) in zip(sparsity.levels, _sparse_axes(shape, sparsity)):
        if isinstance(level, int):
            if level != extent:
                raise ModelError(f"a dense level of its sparsity has size {level}, not {extent}")
            if not positions.size:
                continue
            if positions.size * extent > at_most:
                raise ModelError("its sparsity describes more values than its buffer has")
            positions = (positions[:, None] + np.arange(extent, dtype=np.int64) * stride).ravel()
            continue
        segments, indices = (array.astype(np.int64) for array in level)
        counts = np.diff(segments)
        if (
            len(segments) != len(positions) + 1
            or (segments[0], segments[-1]) != (0, len(indices))
            or ((counts < 0) | (counts > extent)).any()
            or ((indices < 0) | (indices >= extent)).any()
        ):
            raise ModelError("its sparse indices do not fit its shape")
        positions = np.repeat(positions, counts.astype(np.intp)) + indices * stride
    return positions


def _sparse_axes(shape: Shape, sparsity: Sparsity) -> list[tuple[int, int]]:
    """The extent and dense stride of each level. Axes past the rank run inside a block."""
    order, blocked = sparsity.traversal_order, sparsity.block_map
    rank = len(shape)
    if (
        sorted(order) != list(range(rank + len(blocked)))
        or len(sparsity.levels) != len(order)
        or len(set(blocked) & set(range(rank))) != len(blocked)
    ):
        raise ModelError("its sparsity does not fit its rank")
    axes = [(extent, math.prod(shape[axis + 1 :])) for axis, extent in enumerate(shape)]
    for inner, axis in enumerate(blocked, rank):
        block = sparsity.levels[order.index(inner)]
        extent, stride = axes[axis]
        if not isinstance(block, int) or not 0 < block <= extent or extent % block:
            raise ModelError("its sparse blocks do not divide its shape")
        axes[axis] = extent // block, stride * block
        axes.append((block, stride))
    return [axes[axis] for axis in order]

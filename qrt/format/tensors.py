"""Tensors from their tables: shapes, constant values and quantization, each checked."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from qrt.errors import Error, ModelError, UnsupportedError, naming
from qrt.format.encodings import PACKED_TYPES, decode, sparse_positions, stored_bytes
from qrt.format.files import ModelFile
from qrt.format.flatbuffer import Reader, Record, Tables, union_member
from qrt.format.schema import DTYPES
from qrt.graph import MAX_RANK, OMITTED, Quantization, Shape, Sparsity, Tensor
from qrt.graph.deferred import Deferred, replace_unread
from qrt.limits import limits


class Buffers:
    """A file's buffers, and an account of the memory that decoding them takes."""

    def __init__(self, reader: Reader, root: Record, file: ModelFile) -> None:
        self._reader, self._file = reader, file
        self._records = root["buffers"]
        self._groups = root["external_buffer_groups"]
        self._external = {record["id"]: record for record in root["external_buffers"]}
        self.weights: dict[str, memoryview] = {}  # the groups of external buffers in use
        self._constants: dict[tuple[int, int | None, str, int], np.ndarray] = {}
        self._packed: dict[tuple[int, int | None, str, Shape], Deferred] = {}
        self._expanded_bytes = 0

    def __getitem__(self, index: int) -> memoryview:
        if index >= len(self._records):
            if index == 0:  # by convention the empty one
                return memoryview(b"")
            raise ModelError(f"buffer {index} is not among the file's {len(self._records)}")
        record = self._records[index]
        if record["offset"] > 1:  # past the flatbuffer, whose own offsets end at 2 GiB
            return self._reader.span(record["offset"], record["size"])
        return memoryview(record["data"])

    def of(self, tensor: Record) -> memoryview:
        id = tensor.get("external_buffer")
        if not id:
            return self[tensor["buffer"]]
        record = self._external.get(id)
        if record is None or record["group"] >= len(self._groups):
            raise ModelError("its values are in another file, but the model does not say which")
        if record["packing"] not in ("", "unpacked"):
            raise UnsupportedError(f"its values have the packing {record['packing']!r}")
        group = self._groups[record["group"]]["name"]
        if group not in self.weights:
            self.weights[group] = self._file.weights(group)
            self._reader.allow(len(self.weights[group]))
        raw = self.weights[group][record["offset"] :][: record["length"]]
        if len(raw) < record["length"]:
            raise ModelError(f"{group!r} is cut short, or holds another model's weights")
        return raw

    def values(self, tensor: Record, raw: memoryview, type: str, count: int) -> np.ndarray:
        """Tensors that share a buffer share its decoded values."""
        key = tensor["buffer"], tensor.get("external_buffer"), type, count
        if key not in self._constants:
            values = decode(raw, type, count)
            if values.flags.writeable or type == "bool":  # no mere view, or one that was scanned
                self._reader.spend(len(raw))
            self._constants[key] = values
        return self._constants[key]

    def packed_values(self, tensor: Record, raw: memoryview, type: str, shape: Shape) -> Deferred:
        """As `values`, but they are unpacked only if something reads them."""
        key = tensor["buffer"], tensor.get("external_buffer"), type, shape
        count = math.prod(shape)
        if key not in self._packed:
            self._reader.spend(len(raw))
            self._packed[key] = Deferred(
                stored_bytes(raw, type, count),
                lambda stored: decode(stored.data, type, count).reshape(shape),
            )
        return self._packed[key]

    def expand(self, count: int, size: int) -> None:
        """Account for turning `count` stored values into `size` new bytes."""
        self._reader.spend(count // 4)
        self._expanded_bytes += size
        limits.check("arena_bytes", self._expanded_bytes, "unpacking the model's constants")


def read_tensors(records: Tables, buffers: Buffers) -> tuple[Tensor, ...]:
    tensors = []
    waiting = {}  # these take their scales from other tensors, which may come later
    for index, record in enumerate(records):
        try:
            tensors.append(_tensor(record, buffers))
        except Error:  # entering `naming` for every tensor would be slow
            with naming(f"tensor {index} {record['name']!r}"):
                raise
        if _has_scale_tensors(record["quantization"]):
            waiting[index] = record["quantization"]
    for index, record in waiting.items():
        member, details = record["details"]
        with naming(f"tensor {index} {tensors[index].name!r}"):
            quantization = _quantization_from_tensors(tensors[index], details, tensors, buffers)
        roles = (role for role in ("scales", "zero_points") if details[role] != OMITTED)
        annotations = {
            "details": (member, details | {role: tensors[details[role]] for role in roles}),
            "quantized_dimension": record["quantized_dimension"],
        }
        quantization = replace_unread(quantization, annotations=annotations)
        tensors[index] = replace_unread(tensors[index], quantization=quantization)
    return tuple(tensors)


def _has_scale_tensors(quantization: Record | None) -> bool:
    return "scales" in union_member(quantization, "details")


def _tensor(record: Record, buffers: Buffers) -> Tensor:
    type = record["type"].lower()
    if type not in DTYPES:
        raise UnsupportedError(f"its type {type} is not supported")
    if record.get("compression_type"):
        raise UnsupportedError("its values are compressed: export them uncompressed")
    dtype = np.dtype(DTYPES[type])
    shape, signature = record["shape"], record["shape_signature"] or None
    if len(shape) > MAX_RANK or len(signature or ()) > MAX_RANK:
        raise UnsupportedError(f"a rank above {MAX_RANK} is not supported")
    raw = buffers.of(record)
    if shape and min(shape) < 0:
        if raw:
            raise ModelError(f"a constant cannot have the shape {list(shape)}")
        signature = tuple(max(extent, -1) for extent in shape)
        shape = tuple(1 if extent < 0 else extent for extent in shape)
    if signature and len(signature) != len(shape):
        signature = None
    if record["is_variable"]:
        check_size(shape, dtype)
    data: Any = None
    sparsity = None
    if record["sparsity"]:
        sparsity = _sparsity(record["sparsity"])
        data = _densified(record, raw, sparsity, buffers)
    elif raw:
        if 0 in shape:
            check_size(shape, dtype)
        if type in PACKED_TYPES:
            data = buffers.packed_values(record, raw, type, shape)
        else:
            data = buffers.values(record, raw, type, math.prod(shape)).reshape(shape)
    if isinstance(data, np.ndarray):
        data.flags.writeable = False
    quantization = _quantization(record["quantization"], shape, dtype, data is not None)
    return Tensor(
        record["name"],
        shape,
        type,
        dtype,
        quantization,
        data,
        signature,
        record["is_variable"],
        sparsity,
        _annotations(record),
    )


def _annotations(record: Record) -> Record:
    annotations: Record = {} if record["has_rank"] else {"has_rank": False}
    if record["variant_tensors"]:
        annotations["variant_tensors"] = tuple(record["variant_tensors"])
    quantization = record["quantization"]
    if quantization and (quantization["min"] or quantization["max"] or quantization["details"]):
        kept = {key: quantization[key] for key in ("min", "max") if quantization[key]}
        if custom := union_member(quantization, "details").get("custom"):
            kept["details"] = quantization["details"][0], {"custom": bytes(custom)}
        if kept:
            annotations["quantization"] = kept
    return annotations


def check_size(shape: Shape, dtype: np.dtype) -> None:
    """NumPy refuses even an empty array whose other extents overflow, so count those too."""
    size = math.prod(extent or 1 for extent in shape) * dtype.itemsize
    limits.check("tensor_bytes", size, f"the shape {list(shape)}")


def _sparsity(record: Record) -> Sparsity:
    if len(record["dim_metadata"]) > 2 * MAX_RANK:
        raise ModelError("its sparsity does not fit its rank")
    levels = []
    for level in record["dim_metadata"]:
        if level["format"] == "DENSE":
            levels.append(level["dense_size"])
            continue
        vectors = union_member(level, "array_segments"), union_member(level, "array_indices")
        if not all(vectors):
            raise ModelError("its sparse indices are missing")
        levels.append(tuple(vector["values"] for vector in vectors))
    return Sparsity(record["traversal_order"], record["block_map"], tuple(levels))


def _densified(record: Record, raw: memoryview, sparsity: Sparsity, buffers: Buffers) -> np.ndarray:
    shape, type = record["shape"], record["type"].lower()
    dtype = np.dtype(DTYPES[type])
    if dtype.hasobject or min(shape, default=0) <= 0:
        raise ModelError(f"{type}{list(shape)} cannot be sparse")
    check_size(shape, dtype)
    positions = sparse_positions(shape, sparsity, at_most=4 * len(raw))  # if they are 2 bits each
    buffers.expand(len(positions), math.prod(shape) * dtype.itemsize)
    values = buffers.values(record, raw, type, len(positions))
    dense = np.zeros(shape, dtype)
    dense.reshape(-1)[positions] = values
    return dense


def _quantization(
    record: Record | None, shape: Shape, dtype: np.dtype, is_constant: bool
) -> Quantization | None:
    if not record or not record["scale"].size or _has_scale_tensors(record):
        return None
    scales, axis = record["scale"], record["quantized_dimension"]
    if scales.size == 1:
        if scales[0] == 0 and not is_constant:  # how old converters say "not quantized"
            return None
        axis = axis if 0 <= axis < len(shape) else 0
    elif len(shape) == 1:  # old converters leave the filter's axis on its bias
        axis = 0
    return _per_channel(scales, record["zero_point"], axis, shape, dtype)


def _per_channel(
    scales: np.ndarray, zero_points: np.ndarray, axis: int, shape: Shape, dtype: np.dtype
) -> Quantization:
    if scales.size != 1 and not (0 <= axis < len(shape) and shape[axis] == scales.size):
        raise ModelError(f"{scales.size} scales do not fit axis {axis} of the shape {list(shape)}")
    if (scales < 0).any():
        raise ModelError("it has a negative scale")
    return Quantization(
        scales.astype(np.float32), _checked_zero_points(scales, zero_points, dtype), axis
    )


def _quantization_from_tensors(
    tensor: Tensor, details: Record, tensors: Sequence[Tensor], buffers: Buffers
) -> Quantization:
    def constant(role: str, dtype: type) -> np.ndarray:
        index = details[role]
        data = tensors[index].data if 0 <= index < len(tensors) else None
        if data is None or not data.size or not np.can_cast(data.dtype, dtype, "same_kind"):
            raise ModelError(f"tensor {index} is no constant that can hold its {role}")
        buffers.expand(data.size, data.size * np.dtype(dtype).itemsize)
        # Halves are exact as they are, and are the usual scales of blocks.
        with np.errstate(all="ignore"):
            return (data if data.dtype == np.float16 else data.astype(dtype)).ravel()

    scales = constant("scales", np.float32)
    omitted = details["zero_points"] == OMITTED
    zero_points = np.zeros(1, np.int64) if omitted else constant("zero_points", np.int64)
    shape, block_size = tensor.shape, details["block_size"]
    axes = details.get("quantized_dimensions")
    if axes is not None and not block_size:
        if len(axes) != 1:
            raise UnsupportedError("scales along several axes are not supported")
        return _per_channel(scales, zero_points, axes[0], shape, tensor.dtype)
    if block_shape := details.get("block_shape"):
        block_size = block_shape[-1]
        if set(block_shape[:-1]) - {1}:
            raise UnsupportedError("blocks that span more than the last axis are not supported")
    if not shape or block_size <= 0 or shape[-1] % block_size:
        raise ModelError(f"blocks of {block_size} do not divide the shape {list(shape)}")
    blocks = (*shape[:-1], shape[-1] // block_size)
    if scales.size != math.prod(blocks):
        raise ModelError(f"it has {scales.size} scales for {math.prod(blocks)} blocks")
    zero_points = _checked_zero_points(scales, zero_points, tensor.dtype).reshape(blocks)
    widened: Any = Deferred(scales.reshape(blocks), lambda stored: stored.astype(np.float32))
    return Quantization(widened, zero_points, 0, block_size)


def _checked_zero_points(
    scales: np.ndarray, zero_points: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    """One for each scale. It checks the scales too."""
    if zero_points.size not in (0, 1, scales.size):
        raise ModelError(f"it has {scales.size} scales, but {zero_points.size} zero points")
    if not np.isfinite(scales).all():
        raise ModelError("it has a scale that is not finite")
    if not zero_points.any():
        # Many zeros are one value, repeated, which takes no memory.
        return np.ndarray(scales.size, np.int64, bytes(8), strides=(0,))
    bounds = np.iinfo(dtype if dtype.kind in "iu" and dtype.itemsize < 4 else np.int32)
    if zero_points.min() < bounds.min or zero_points.max() > bounds.max:
        raise ModelError(f"it has a zero point outside {bounds.dtype}")
    return np.full(scales.size, zero_points, np.int64)

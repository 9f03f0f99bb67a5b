"""A model as plain frozen data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qrt.errors import InputError
from qrt.graph.deferred import Deferred, allow_deferred

Shape = tuple[int, ...]

Annotations = Mapping[str, Any]
"""What a file says that changes no result. Only the writer reads it."""

OMITTED = -1
"""Stands in an operator's inputs for an optional tensor that is left out."""

MAX_RANK = 16  # NumPy 1 has 32 axes, and some kernels split each axis in two


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = scale * (stored - zero_point), for the whole tensor, per channel or per block."""

    scales: np.ndarray  # float32
    zero_points: np.ndarray  # int64, shaped like scales
    axis: int = 0  # the channel axis, where there are several scales
    block_size: int = 0  # if not 0, a scale covers this many neighbours along the last axis
    annotations: Annotations = field(default_factory=dict, repr=False)

    @property
    def stored_scales(self) -> np.ndarray:
        """As the file has them, which for blocks is usually float16."""
        given = vars(self)["scales"]
        return given.stored if isinstance(given, Deferred) else given

    @property
    def per_tensor(self) -> bool:
        return self.stored_scales.size == 1

    @property
    def scale(self) -> float:
        return float(self.scales.flat[0])

    @property
    def zero_point(self) -> int:
        return int(self.zero_points.flat[0])


@dataclass(frozen=True, eq=False)
class Sparsity:
    """How the file stores a sparse constant. The tensor's `data` is dense all the same."""

    traversal_order: tuple[int, ...]
    block_map: tuple[int, ...]
    levels: tuple[int | tuple[np.ndarray, np.ndarray], ...]  # a dense size, or (segments, indices)


@dataclass(frozen=True, eq=False)
class Tensor:
    """An edge of a graph: its type and shape, and its values if it is a constant."""

    name: str
    shape: Shape
    type: str  # the format's name in lower case: "float32", "int4", "string", "resource"
    dtype: np.dtype  # of its arrays: int8 for "int4", object for strings (as bytes) and resources
    quantization: Quantization | None = None
    data: np.ndarray | None = field(default=None, repr=False)  # a constant's dense values
    shape_signature: Shape | None = None  # -1 where a dimension is free
    is_variable: bool = False  # state, which its operator updates in place
    sparsity: Sparsity | None = field(default=None, repr=False)
    annotations: Annotations = field(default_factory=dict, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def has_data(self) -> bool:
        """It does not decode them."""
        return vars(self)["data"] is not None

    @property
    def packed(self) -> np.ndarray | None:
        """The file's bytes, for a dense constant that has several values in each."""
        given = vars(self)["data"]
        return given.stored if isinstance(given, Deferred) else None

    def __str__(self) -> str:
        return f"{self.type}{list(self.shape)}"


allow_deferred(Tensor, "data")
allow_deferred(Quantization, "scales")


def is_quantized(tensor: Tensor) -> bool:
    return tensor.quantization is not None and tensor.dtype.kind in "iu"


@dataclass(frozen=True, eq=False)
class Operator:
    """Options have the schema's field names, with defaults filled in and enums as their names."""

    name: str  # "CONV_2D", or a custom operator's own name
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    intermediates: tuple[int, ...] = ()
    is_custom: bool = False
    version: int | None = None  # as the file declares it; the writer works out a missing one
    annotations: Annotations = field(default_factory=dict, repr=False)


@dataclass(frozen=True, eq=False)
class Graph:
    """Operators in the order in which they run. They name tensors by index."""

    name: str
    tensors: tuple[Tensor, ...]
    operators: tuple[Operator, ...]  # in an order that can run
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    annotations: Annotations = field(default_factory=dict, repr=False)


@dataclass(frozen=True, eq=False)
class Signature:
    """A named entry point: a graph, with names for its input and output tensors."""

    graph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclass(frozen=True, eq=False)
class Model:
    """The graphs of one file, with its signatures and metadata."""

    graphs: tuple[Graph, ...]
    signatures: Mapping[str, Signature] = field(default_factory=dict)
    description: str = ""
    metadata: Mapping[str, memoryview] = field(default_factory=dict, repr=False)
    content: memoryview = field(default=memoryview(b""), repr=False)  # the whole .tflite file
    # What holds the values of constants that lie outside `content`, by the file's name for each.
    weights: Mapping[str, memoryview] = field(default_factory=dict, repr=False)
    # Whether its values are on a disk already. If not, they may be a secret, and none goes there.
    is_on_disk: bool = field(default=False, repr=False)

    is_as_read: bool = field(default=False, init=False, repr=False)
    """Whether it is what `content` and `weights` say. `load` sets it, and `replace` drops it."""

    @property
    def contents(self) -> dict[str, memoryview]:
        """All its bytes: the file's own under the empty name, then `weights`."""
        return {"": self.content, **self.weights}

    def signature(self, key: str | None) -> Signature:
        """Without a key, the first graph under its tensors' own names."""
        if key is None:
            return Signature(0, {}, {})
        keys = list(self.signatures)
        if key not in keys:
            raise InputError(f"there is no signature {key!r}: the model has {keys}")
        return self.signatures[key]

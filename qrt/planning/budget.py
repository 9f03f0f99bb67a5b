"""What a graph's operators may ask for, judged by their shapes before any of them runs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from qrt.backend_cpu.layer import Layer
from qrt.errors import ModelError, UnsupportedError
from qrt.format.tensors import check_size
from qrt.graph import MAX_RANK, Shape, Tensor
from qrt.graph.extents import capacities, capacity, is_live
from qrt.limits import limits

SMALL_BYTES = 128 << 10
"""Up to this size, inputs and constants together get the limit on work as it stands."""

MULTIPLY_ADDS_PER_UNIT, WINDOW_READS_PER_UNIT = 256, 4
"""A unit of work is one value of a result. The NumPy kernels do this many in about that time."""


class Budget:
    """Real work is at most quadratic in its data: each weight or input meets each input.

    So a small file that asks for minutes is refused, and a large model or a large input is not.
    """

    def __init__(self, given: Iterable[Tensor]) -> None:
        """`given` are the inputs and the constants."""
        self._scale = max(sum(capacity(tensor.nbytes) for tensor in given) / SMALL_BYTES, 1) ** 2
        self._work = self._folded_bytes = 0

    def spend(self, layer: Layer, outputs: Sequence[Tensor], *, folds: bool = False) -> None:
        for shape, tensor in zip(layer.shapes or (), outputs):
            check_result(shape, tensor)
            size = math.prod(map(int, capacities(shape)))
            self._work += size
            if folds:  # A view counts too: a plan may copy it.
                self._folded_bytes += size * tensor.dtype.itemsize
                limits.check("arena_bytes", self._folded_bytes, "computing the model's constants")
        self._work += capacity(layer.multiply_adds) // MULTIPLY_ADDS_PER_UNIT
        self._work += capacity(layer.window_reads) // WINDOW_READS_PER_UNIT
        what = "for the size of the inputs and constants, the arithmetic"
        limits.check("work", int(self._work / self._scale), what)


def check_result(shape: Shape, tensor: Tensor) -> None:
    if tensor.is_variable and (is_live(shape) or tuple(shape) != tensor.shape):
        raise ModelError(f"it writes shape {list(shape)} to state that is {tensor}")
    if len(shape) > MAX_RANK:
        raise UnsupportedError(f"a rank above {MAX_RANK} is not supported")
    check_size(tuple(map(int, capacities(shape))), tensor.dtype)

"""Follow the small integer tensors that compute shapes, as live extents.

A graph takes a SHAPE apart, adds to a loop's counter, packs the pieces and gives them to a RESHAPE
or a SLICE. The same kernels, run on arrays of Extents, tell that operator what it will be given. A
value that cannot be followed further back becomes a variable, which the run reads from its tensor.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from qrt.backend_cpu.layer import LARGEST_COUNT, Layer, NeedsData, Role
from qrt.cker.arithmetic import functions
from qrt.cker.tensor import concatenation, creation, gather, reduce
from qrt.errors import Error
from qrt.graph import MAX_RANK, Tensor, extents
from qrt.graph.extents import Size, Undecided, Variable

_MOST_VALUES = 2 * MAX_RANK  # as many as PAD takes
_LARGEST_READ = 2**40  # An int64 saturates here when it is read, so arithmetic on it cannot wrap.
_LARGEST_BOUND = 2**56

_ARITHMETIC: dict[str, Callable[[Size, Size], Size]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
}
# The others give the kernel's result only if no operand has wrapped around.
_EXACT_ARITHMETIC: dict[str, Callable[[Size, Size], Size]] = {
    "floor_divide": operator.floordiv,
    "floor_mod": operator.mod,
    "minimum": extents.minimum,
    "maximum": extents.maximum,
}


class Tracer:
    def __init__(self, capacity_scale: int) -> None:
        """With a scale of 0, nothing is live."""
        self._capacity_scale = capacity_scale
        self.slots = 0
        self.sources: dict[Variable, tuple[Tensor, Size]] = {}
        """The tensor that a variable is read from, and its flat index there."""
        self._values: dict[Tensor, np.ndarray] = {}
        self._float_casts: dict[Tensor, Tensor] = {}  # with the integers that each was cast from
        self._uses: list[Size] = []

    def variable(self, low: int, high: int) -> Size:
        if not self._capacity_scale:
            raise NeedsData
        self.slots += 1
        return extents.variable(self.slots - 1, low, high)

    def guess_capacity(self, least: int) -> int:
        if not self._capacity_scale:
            raise NeedsData
        return least * self._capacity_scale

    @contextlib.contextmanager
    def recording_uses(self) -> Iterator[list[Size]]:
        outer, self._uses = self._uses, []
        try:
            yield self._uses
        finally:
            self._uses = outer

    def use(self, tensor: Tensor) -> list[Size]:
        """The values of a tensor that is no constant, with a guard that none has wrapped around."""
        integers = self._float_casts.get(tensor, tensor)
        if not self._capacity_scale or not _is_traceable(integers):
            raise NeedsData
        values, limits = self._values_of(integers).ravel().tolist(), np.iinfo(integers.dtype)
        low, high = limits.min, limits.max
        if tensor in self._float_casts:
            low, high = -LARGEST_COUNT, LARGEST_COUNT
        self._uses += [value for value in values if isinstance(value, extents.Extent)]
        for value in values:
            for fits in (value >= low, value <= high):
                if fits is False:
                    raise NeedsData
                if fits is not True:
                    extents.guard(fits)
        return [extents.within(value, low, high) for value in values]

    def last_value(self, tensor: Tensor) -> Size:
        """Of a vector of integers, however long it is, with a guard that it has one."""
        has_values = tensor.size >= 1
        if has_values is False or tensor.is_variable:
            raise NeedsData
        value = self._read(tensor, extents.maximum(tensor.size - 1, 0))
        if has_values is not True:
            extents.guard(has_values)
        self._uses.append(value)
        return value

    def pass_on(self, operand: Tensor, parameter: Tensor) -> None:
        if operand in self._values:
            self._values[parameter] = self._values[operand]

    def trace(
        self, layer: Layer, operands: Sequence[Tensor], results: Sequence[Tensor]
    ) -> dict[int, np.ndarray]:
        """Note what is known of the results. It gives those that are constants, by position."""
        if layer.kernel is functions.cast and results[0].type == "float32":
            self._float_casts[results[0]] = operands[0]
        if not self._capacity_scale or not all(map(_is_traceable, [*operands, *results])):
            return {}
        try:
            traced = self._run(layer, operands)
        except (Undecided, Error):
            return {}
        constants = {}
        for position, (own, result) in enumerate(zip(traced, results)):
            values = np.array(own, object).reshape(result.shape)
            if extents.is_live(values.flat):
                if all(max(map(abs, extents.bounds(x))) <= _LARGEST_BOUND for x in values.flat):
                    self._values[result] = values
            elif _fits(values, result.dtype):
                constants[position] = values.astype(result.dtype)
        return constants

    def _run(self, layer: Layer, operands: Sequence[Tensor]) -> Sequence[object]:
        """The values of the results, or none if the kernel cannot run on live extents."""
        kernel, params = layer.kernel, layer.params
        if kernel is creation.constant:
            return [np.broadcast_to(params.value, params.shape)]
        if kernel is gather.gather and (indices := operands[1].data) is not None:
            return [kernel(params, self._values_of(operands[0]), indices)]
        if layer.role is Role.VIEW or kernel is concatenation.concatenate:
            return layer.run(*map(self._values_of, operands))
        if kernel not in (functions.binary, functions.cast, reduce.reduce):
            return []
        values = [self._values_of(operand) for operand in operands]
        are_exact = all(_fits(own, operand.dtype) for own, operand in zip(values, operands))
        if kernel is functions.cast:
            return values if are_exact else []
        if kernel is reduce.reduce:
            is_product = params.combine is np.multiply and math.prod(*layer.shapes or ()) == 1
            return [math.prod(values[0].flat)] if is_product else []
        function = (_ARITHMETIC | (_EXACT_ARITHMETIC if are_exact else {})).get(params.function)
        if function is None or not _never_clamps(params, operands[0].dtype):
            return []
        return [np.frompyfunc(_checked(function), 2, 1)(*values)]

    def _values_of(self, tensor: Tensor) -> np.ndarray:
        if tensor.data is not None:
            return tensor.data.astype(object)
        if tensor not in self._values:
            self._values[tensor] = values = np.empty(tensor.shape, object)
            for index in range(tensor.size):
                values.flat[index] = self._read(tensor, index)
        return self._values[tensor]

    def _read(self, tensor: Tensor, index: Size) -> Size:
        limits = np.iinfo(tensor.dtype)
        read = self.variable(max(limits.min, -_LARGEST_READ), min(limits.max, _LARGEST_READ))
        self.sources[extents.variables([read])[0]] = tensor, index
        return read


def _is_traceable(tensor: Tensor) -> bool:
    is_small = not extents.is_live(tensor.shape) and tensor.size <= _MOST_VALUES
    return tensor.type in ("int32", "int64") and is_small and not tensor.is_variable


def _fits(values: np.ndarray, dtype: np.dtype) -> bool:
    limits = np.iinfo(dtype)
    return all(limits.min <= end <= limits.max for x in values.flat for end in extents.bounds(x))


def _never_clamps(params: functions.BinaryParams, dtype: np.dtype) -> bool:
    limits = np.iinfo(dtype)
    return params.clamp is None or params.clamp.tolist() == [limits.min, limits.max]


def _checked(function: Callable[[Size, Size], Size]) -> Callable[[Size, Size], Size]:
    def apply(a: Size, b: Size) -> Size:
        try:
            return function(a, b)
        except (ZeroDivisionError, TypeError):  # The kernel will say what it makes of that.
            raise Undecided from None

    return apply

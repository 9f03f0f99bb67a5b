"""Find the softmaxes that give no weight to the slots of a KV cache that lie ahead of a token.

A graph takes its mask as an input, computes it from the positions, or looks it up in a table.
Whichever it is, its operators are evaluated here for probes: pairs of a position and a later slot.
What depends on the tokens is unknown, unless a mask overrides it.
"""

from __future__ import annotations

import numpy as np

from qrt.graph import OMITTED, Graph, Operator, Tensor
from qrt.graph.kv_cache import KeyAxis, masked_value
from qrt.graph.passes.cuts import CONVERSIONS, ELEMENTWISE, RESHAPES, SELECTS, Cut, operand_cuts

Probed = np.ndarray | None
"""A tensor's real value for each probe, or one for all. None if it is unknown."""

_NO_AXIS = 0  # of a Cut, for a tensor that is the same for all keys
_HIDDEN = -1e3  # A logit that low has no weight, even after a score is added to it.
_MOST_PROBED_SLOTS = 1 << 17
_LOOKUPS = {"GATHER": (0, 1), "GATHER_ND": (0, 1), "EMBEDDING_LOOKUP": (1, 0)}  # table, indices
_MOVES = *RESHAPES, "TRANSPOSE", "BROADCAST_TO", "TILE", "SLICE"


def zero_ahead(graph: Graph, keys: KeyAxis) -> set[Cut]:
    """The tensors that are zero at each slot after a token's own."""
    with np.errstate(all="ignore"):
        known = _Prober(graph, keys).known_values()
    return {cut for cut, values in known.items() if not values.any()}


class _Prober:
    def __init__(self, graph: Graph, keys: KeyAxis) -> None:
        self._operators, self._tensors, self._size = graph.operators, graph.tensors, keys.size
        # Each slot is probed from just before it, and from the start.
        later = np.linspace(1, keys.size - 1, min(keys.size - 1, _MOST_PROBED_SLOTS), dtype=int)
        self._slots = np.concatenate([later, later])
        positions = np.concatenate([later - 1, np.zeros_like(later)])
        self._known = {Cut(keys.positions, _NO_AXIS): positions.astype(float)}
        for mask in keys.masks:
            dtype = np.dtype(bool if self._tensors[mask].dtype == bool else np.float32)
            self._known[Cut(mask, -1)] = np.array(masked_value(dtype), float)

    def known_values(self) -> dict[Cut, np.ndarray]:
        for operator in filter(_is_plain, self._operators):
            shape = self._tensors[operator.outputs[0]].shape
            axes = [axis for axis in range(-len(shape), 0) if shape[axis] == self._size]
            for axis in axes or [_NO_AXIS]:
                if (values := self._result(operator, axis)) is not None:
                    self._known[Cut(operator.outputs[0], axis)] = _compact(values)
        return self._known

    def _result(self, operator: Operator, axis: int) -> Probed:
        name, inputs = operator.name, operator.inputs
        if name in _LOOKUPS and len(inputs) == 2 and axis == -1:
            return self._looked_up(*(inputs[at] for at in _LOOKUPS[name]))
        if name in ("REDUCE_ALL", "REDUCE_ANY") and axis == _NO_AXIS:
            return self._value(Cut(inputs[0], axis))
        if name in ELEMENTWISE:
            return _combined(name, self._operands(operator, axis))
        if name in SELECTS and len(inputs) == 3:
            return _selected(*self._operands(operator, axis))
        if name in CONVERSIONS:
            return _converted(self._operands(operator, axis)[0], self._tensors[operator.outputs[0]])
        if name == "SOFTMAX" and axis == -1:
            logits = self._operands(operator, axis)[0]
            is_hidden = logits is not None and _is_hidden(logits * operator.options["beta"])
            return np.zeros(()) if is_hidden else None
        if name == "CONCATENATION":
            first, *others = self._operands(operator, axis)
            are_same = all(x is not None and np.all(x == first) for x in others)
            return first if are_same else None
        if name == "SLICE" and axis != _NO_AXIS:  # It keeps all the keys, if there are no more.
            cut = Cut(inputs[0], axis)
            return self._value(cut) if cut.size(self._tensors) == self._size else None
        return self._operands(operator, axis)[0] if name in _MOVES else None

    def _operands(self, operator: Operator, axis: int) -> list[Probed]:
        cuts = {} if axis == _NO_AXIS else operand_cuts(operator, axis, self._tensors)
        inputs = enumerate(operator.inputs)
        return [self._value(cuts.get(at, Cut(tensor, _NO_AXIS))) for at, tensor in inputs]

    def _value(self, cut: Cut) -> Probed:
        tensor = self._tensors[cut.tensor]
        is_weights = cut.axis == _NO_AXIS and tensor.size > self._size
        if cut in self._known or is_weights or (data := _numbers(tensor)) is None:
            return self._known.get(cut)
        if cut.axis == _NO_AXIS:
            return _real(data.flat[0], tensor) if np.all(data == data.flat[0]) else None
        first, *others = np.moveaxis(data, cut.axis, -1).reshape(-1, self._size)
        are_same = all(np.array_equal(first, row) for row in others)
        return _real(first[self._slots], tensor) if are_same else None

    def _looked_up(self, table: int, indices: int) -> Probed:
        """From a mask with a row for each position."""
        rows, tensor = self._value(Cut(indices, _NO_AXIS)), self._tensors[table]
        is_square = tensor.shape[-1:] == (self._size,) and tensor.size == self._size**2
        if rows is None or not is_square or (data := _numbers(tensor)) is None:
            return None
        rows = rows.astype(int).clip(0, self._size - 1)
        return _real(data.reshape(self._size, self._size)[rows, self._slots], tensor)


def _is_plain(operator: Operator) -> bool:
    has_operands = operator.inputs and OMITTED not in operator.inputs and len(operator.outputs) == 1
    has_activation = operator.options.get("fused_activation_function", "NONE") != "NONE"
    return bool(has_operands) and not operator.is_custom and not has_activation


def _numbers(tensor: Tensor) -> np.ndarray | None:
    """A constant's, unless it has several scales."""
    has_scales = tensor.quantization and tensor.quantization.scales.size != 1
    return tensor.data if tensor.size and tensor.dtype.kind in "bfiu" and not has_scales else None


def _real(stored: np.ndarray | np.generic, tensor: Tensor) -> np.ndarray:
    x, quantization = np.array(stored, float), tensor.quantization
    return (x - quantization.zero_point) * quantization.scale if quantization else x


def _compact(values: np.ndarray) -> np.ndarray:
    x = np.asarray(values, float)
    return np.array(x.flat[0]) if x.size and np.all(x == x.flat[0]) else x


def _is_hidden(logits: np.ndarray) -> bool:
    return bool(np.all(logits <= _HIDDEN))


def _combined(name: str, operands: list[Probed]) -> Probed:
    known, function = [x for x in operands if x is not None], ELEMENTWISE[name]
    if len(operands) != function.nin or not known:
        return None
    if len(known) == len(operands):
        return function(*known)
    (x,) = known
    if name in ("MUL", "LOGICAL_AND"):
        return None if x.any() else x
    if name == "SUB" and x is operands[1]:
        x = -x
    return x if name in ("ADD", "SUB", "MINIMUM") and _is_hidden(x) else None


def _selected(condition: Probed, x: Probed, y: Probed) -> Probed:
    if condition is None:
        return None
    if x is not None and y is not None:
        return np.where(condition, x, y)
    if condition.all():
        return x
    return None if condition.any() else y


def _converted(x: Probed, result: Tensor) -> Probed:
    if x is None or result.quantization or result.dtype.kind == "f":
        return x
    return x != 0 if result.dtype == bool else np.trunc(x)

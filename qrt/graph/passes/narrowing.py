"""Make attention read only the start of a KV cache: the slots that hold tokens.

A decoder's graph scores every slot of its cache, and then masks those that lie ahead. Here the
second product of each attention takes operands that end with the last token. That cut moves back
through the operators that made them, as far as the cache, the masks and any constants. So no
tensor between them is longer than the context that is in use.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qrt.graph import OMITTED, Graph, Operator, Tensor
from qrt.graph.builder import GraphBuilder, activation, constant, needed_operators
from qrt.graph.kv_cache import KeyAxis, masked_value
from qrt.graph.passes.origins import standing_for

# The elementwise operators that exporters use on masks, scores and caches.
_ELEMENTWISE = {
    *("ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "FLOOR_MOD", "NEG", "TANH"),
    *("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"),
    *("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT", "SELECT", "SELECT_V2"),
    *("CAST", "QUANTIZE", "DEQUANTIZE"),
}
# Exporters mask with a value that float16 holds. Sums of the lower one are still finite.
_MASKING_FILL, _HIDING_FILL = -1e4, -1e30
_MOST_COMPARED_VALUES = 8  # Constants up to this size are the same if their values are.


class _Cut(NamedTuple):
    """A tensor, and its key axis as a negative index, which broadcasting keeps."""

    tensor: int
    axis: int


def narrow_attention(graph: Graph, keys: KeyAxis) -> Graph:
    """The graph gains a last input, a vector whose length says how many slots are in use.

    Its masks take that length too. Operators that no output needs are dropped.
    """
    return _Narrower(graph, keys).narrowed_graph()


class _Narrower:
    def __init__(self, graph: Graph, keys: KeyAxis) -> None:
        self._graph, self._keys = graph, keys
        self._builder = GraphBuilder.rewriting(graph)
        self._tensors = self._builder.tensors
        self._makers = {at: operator for operator in graph.operators for at in operator.outputs}
        # A cache is known by its update, since its readers may see that through a transpose.
        self._caches = {self._before_reshape(at) for at in keys.caches}
        self._narrowed: dict[_Cut, int] = {}
        self._results: dict[Hashable, int] = {}  # of the new operators, by what they compute
        self._used = self._builder.input(activation("used slots", (keys.size,), bool))

    def narrowed_graph(self) -> Graph:
        for mask in self._keys.masks:
            self._take_narrow_mask(mask)
        for operator in self._graph.operators:
            if cuts := self._attention_operands(operator):
                inputs = tuple(self._narrow(cut, operator) for cut in cuts)
                operator = standing_for(operator, operator, inputs=inputs)
            self._builder.operators.append(operator)
        graph = self._builder.build(*self._graph.outputs)
        return replace(graph, operators=needed_operators(graph.operators, graph.outputs))

    def _before_reshape(self, at: int) -> int:
        maker = self._makers.get(at)
        return maker.inputs[0] if maker and maker.name == "RESHAPE" else at

    def _take_narrow_mask(self, mask: int) -> None:
        """The whole mask is made from it, in case that anything but attention reads it."""
        builder, whole = self._builder, self._tensors[mask]
        narrow = self._narrowed[_Cut(mask, -1)] = builder.add(whole)
        builder.inputs[builder.inputs.index(mask)] = narrow
        hidden = replace(whole, data=np.broadcast_to(masked_value(whole.dtype), whole.shape))
        corner = _integers([0] * len(whole.shape))
        builder.operator("DYNAMIC_UPDATE_SLICE", [hidden, narrow, corner], [mask])

    def _attention_operands(self, product: Operator) -> list[_Cut]:
        """Both of them, if it multiplies a softmax over the keys by a cache."""
        if product.name != "BATCH_MATMUL" or len(product.inputs) != 2:
            return []
        x, y = product.inputs
        cuts = [
            _Cut(x, -2 if product.options["adj_x"] else -1),
            _Cut(y, -1 if product.options["adj_y"] else -2),
        ]
        if not all(map(self._has_key_axis, cuts)):
            return []
        for weights, values in cuts, cuts[::-1]:
            is_softmax = any(map(self._is_softmax, self._ancestors(weights)))
            if is_softmax and any(x.tensor in self._caches for x in self._ancestors(values)):
                return cuts
        return []

    def _has_key_axis(self, cut: _Cut) -> bool:
        shape = self._tensors[cut.tensor].shape if cut.tensor != OMITTED else ()
        return len(shape) >= -cut.axis and shape[cut.axis] == self._keys.size

    def _is_softmax(self, cut: _Cut) -> bool:
        maker = self._makers.get(cut.tensor)
        return maker is not None and maker.name == "SOFTMAX" and cut.axis == -1

    def _ancestors(self, cut: _Cut) -> Iterator[_Cut]:
        """Those that the cut would move to, each once, after itself."""
        pending, seen = [cut], {cut}
        while pending:
            yield (cut := pending.pop())
            new = set(self._operand_cuts(cut).values()) - seen
            seen |= new
            pending += new

    def _operand_cuts(self, cut: _Cut) -> dict[int, _Cut]:
        """By position among the maker's inputs. There are none if the cut cannot pass it."""
        maker = self._makers.get(cut.tensor)
        if maker is None or maker.is_custom or len(maker.outputs) != 1:
            return {}
        axes = self._operand_axes(maker, self._tensors[cut.tensor], cut.axis)
        cuts = {at: _Cut(maker.inputs[at], axis) for at, axis in axes.items()}
        return {at: cut for at, cut in cuts.items() if self._has_key_axis(cut)}

    def _operand_axes(self, maker: Operator, result: Tensor, axis: int) -> dict[int, int]:
        name, rank = maker.name, len(result.shape)
        operands = [self._tensors[at] for at in maker.inputs]
        if name in _ELEMENTWISE:
            return dict.fromkeys(range(len(operands)), axis)
        if name == "CONCATENATION" and maker.options["axis"] % rank != axis % rank:
            return dict.fromkeys(range(len(operands)), axis)
        if name in ("SOFTMAX", "BROADCAST_TO", "TILE") and operands:
            return {0: axis}
        if name == "BATCH_MATMUL" and len(operands) == 2 and axis == -1:
            return {1: -2 if maker.options["adj_y"] else -1}
        if name == "BATCH_MATMUL" and len(operands) == 2 and axis == -2:
            return {0: -1 if maker.options["adj_x"] else -2}
        if name == "TRANSPOSE" and len(operands) == 2:
            order = operands[1].data
            if order is not None and order.shape == (rank,):
                return {0: int(order[axis]) % rank - rank}
        if name in ("RESHAPE", "EXPAND_DIMS", "SQUEEZE") and operands:
            shape, inner = operands[0].shape, math.prod(result.shape[axis:])
            for at in range(-len(shape), 0):
                if shape[at] == self._keys.size and math.prod(shape[at:]) == inner:
                    return {0: at}
        return {}

    def _narrow(self, cut: _Cut, product: Operator) -> int:
        """A tensor with the used part of the cut one. `product` is what needs it."""
        if cut not in self._narrowed:
            self._narrowed[cut] = self._make_narrow(cut, product)
        return self._narrowed[cut]

    def _make_narrow(self, cut: _Cut, product: Operator) -> int:
        whole, operand_cuts = self._tensors[cut.tensor], self._operand_cuts(cut)
        if not operand_cuts:
            corner, shape = _integers([0] * len(whole.shape)), self._shape(cut, product)
            return self._emit(product, "SLICE", [cut.tensor, corner, shape], whole)
        maker = self._makers[cut.tensor]
        inputs: list[int | Tensor] = list(maker.inputs)
        for at, own in operand_cuts.items():
            inputs[at] = self._narrow(own, product)
        if maker.name == "RESHAPE":
            sizes = list(whole.shape)
            sizes[cut.axis] = -1
            inputs[1:] = [_integers(sizes)]
        elif maker.name == "BROADCAST_TO":
            inputs[1:] = [self._shape(cut, product)]
        elif maker.name in ("SELECT", "SELECT_V2"):
            inputs[1:] = map(self._hiding, inputs[1:])
        return self._emit(maker, maker.name, inputs, whole, **maker.options)

    def _hiding(self, choice: int | Tensor) -> int | Tensor:
        """A fill that masks a key becomes so low that the native kernel may skip that key."""
        tensor = self._tensor(choice)
        if tensor.type != "float32" or tensor.size != 1 or tensor.data is None:
            return choice
        if not _HIDING_FILL < tensor.data.item() <= _MASKING_FILL:
            return choice
        return constant("", np.full(tensor.shape, _HIDING_FILL, np.float32))

    def _shape(self, cut: _Cut, user: Operator) -> int:
        """The narrow tensor's, as a vector."""
        shape = self._tensors[cut.tensor].shape
        emit = functools.partial(self._emit, user)
        used = emit("SHAPE", [self._used], activation("", (1,), np.int32), out_type="INT32")
        parts: list[int | Tensor] = [_integers([size]) for size in shape]
        parts[cut.axis] = used
        vector = activation("", (len(shape),), np.int32)
        return emit("CONCATENATION", parts, vector, axis=0, fused_activation_function="NONE")

    def _emit(
        self,
        replaced: Operator,
        name: str,
        operands: Sequence[int | Tensor],
        result: Tensor,
        /,
        **options: object,
    ) -> int:
        """Equal operators stand once: each layer's composite spreads the mask over its heads."""
        key = name, repr(options), result.type, result.quantization, *map(self._identity, operands)
        if key not in self._results:
            builder = self._builder
            operator = Operator(name, builder.add_all(operands), (), options)
            self._results[key] = output = builder.add(replace(result, data=None))
            builder.operators.append(standing_for(replaced, operator, outputs=(output,)))
        return self._results[key]

    def _tensor(self, operand: int | Tensor) -> Tensor:
        return operand if isinstance(operand, Tensor) else self._tensors[operand]

    def _identity(self, operand: int | Tensor) -> Hashable:
        tensor = self._tensor(operand)
        if tensor.size > _MOST_COMPARED_VALUES or tensor.data is None:
            return operand
        return tensor.shape, tensor.type, tensor.quantization, tensor.data.tobytes()


def _integers(values: Sequence[int]) -> Tensor:
    return constant("", np.array(values, np.int32))

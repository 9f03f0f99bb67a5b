"""Make attention read only the start of a KV cache: the slots that hold tokens.

A decoder's graph scores every slot of its cache, and then masks those that lie ahead. A product
whose weights are known to be zero there takes operands that end with the last token instead. That
cut moves back through the operators that made them, as far as the cache, the masks and any
constants. So no tensor between them is longer than the context that is in use.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from qrt.graph import Graph, Operator, Tensor
from qrt.graph.builder import GraphBuilder, activation, constant, needed_operators
from qrt.graph.kv_cache import KeyAxis, masked_value
from qrt.graph.passes.cuts import SELECTS, Cut, operand_cuts
from qrt.graph.passes.masking import zero_ahead
from qrt.graph.passes.origins import standing_for

# Exporters mask with a value that float16 holds. Sums of the lower one are still finite.
_MASKING_FILL, _HIDING_FILL = -1e4, -1e30
_MOST_COMPARED_VALUES = 8  # Constants up to this size are the same if their values are.


def trim_attention(graph: Graph, keys: KeyAxis) -> Graph:
    """The graph gains a last input, a vector whose length says how many slots are in use.

    Its masks take that length too. Operators that no output needs are dropped.
    """
    return _Trimmer(graph, keys).trimmed_graph()


class _Trimmer:
    def __init__(self, graph: Graph, keys: KeyAxis) -> None:
        self._graph, self._keys = graph, keys
        self._builder = GraphBuilder.rewriting(graph)
        self._tensors = self._builder.tensors
        self._makers = {at: operator for operator in graph.operators for at in operator.outputs}
        self._zero_ahead = zero_ahead(graph, keys)
        self._trimmed: dict[Cut, int] = {}
        self._results: dict[Hashable, int] = {}  # of the new operators, by what they compute
        self._used = self._builder.input(activation("used slots", (keys.size,), bool))

    def trimmed_graph(self) -> Graph:
        for mask in self._keys.masks:
            self._take_narrow_mask(mask)
        for operator in self._graph.operators:
            if cuts := self._attention_operands(operator):
                inputs = tuple(self._narrow(cut, operator) for cut in cuts)
                operator = standing_for(operator, operator, inputs=inputs)
            self._builder.operators.append(operator)
        graph = self._builder.build(*self._graph.outputs)
        return replace(graph, operators=needed_operators(graph.operators, graph.outputs))

    def _take_narrow_mask(self, mask: int) -> None:
        """The whole mask is made from it, in case that anything but attention reads it."""
        builder, whole = self._builder, self._tensors[mask]
        trimmed = self._trimmed[Cut(mask, -1)] = builder.add(whole)
        builder.inputs[builder.inputs.index(mask)] = trimmed
        hidden = replace(whole, data=np.broadcast_to(masked_value(whole.dtype), whole.shape))
        corner = _integers([0] * len(whole.shape))
        builder.operator("DYNAMIC_UPDATE_SLICE", [hidden, trimmed, corner], [mask])

    def _attention_operands(self, product: Operator) -> list[Cut]:
        """Both of them, if it sums over the keys and those that lie ahead add nothing."""
        if product.name != "BATCH_MATMUL" or len(product.inputs) != 2:
            return []
        x, y = product.inputs
        cuts = [
            Cut(x, -2 if product.options["adj_x"] else -1),
            Cut(y, -1 if product.options["adj_y"] else -2),
        ]
        are_keys = all(cut.size(self._tensors) == self._keys.size for cut in cuts)
        return cuts if are_keys and not self._zero_ahead.isdisjoint(cuts) else []

    def _operand_cuts(self, cut: Cut) -> dict[int, Cut]:
        maker = self._makers.get(cut.tensor)
        # A softmax over fewer keys is another one, unless the rest had no weight.
        is_unmasked = maker and maker.name == "SOFTMAX" and cut not in self._zero_ahead
        if maker is None or (is_unmasked and cut.axis == -1):
            return {}
        return operand_cuts(maker, cut.axis, self._tensors)

    def _unpadded(self, cut: Cut) -> int:
        """The stored cache, if the tensor is one with more slots behind it. Else the tensor."""
        maker = self._makers.get(cut.tensor)
        if maker is None or maker.name != "PAD" or maker.is_custom or len(maker.inputs) != 2:
            return cut.tensor
        widths = np.zeros((len(self._tensors[cut.tensor].shape), 2))
        widths[cut.axis, 1] = self._keys.size - self._keys.stored_slots
        own = self._tensors[maker.inputs[1]].data
        return maker.inputs[0] if own is not None and np.array_equal(own, widths) else cut.tensor

    def _narrow(self, cut: Cut, product: Operator) -> int:
        """A tensor with the used part of the cut one. `product` is what needs it."""
        if cut not in self._trimmed:
            self._trimmed[cut] = self._make_trimmed(cut, product)
        return self._trimmed[cut]

    def _make_trimmed(self, cut: Cut, product: Operator) -> int:
        whole, cuts = self._tensors[cut.tensor], self._operand_cuts(cut)
        if not cuts:
            corner, shape = _integers([0] * len(whole.shape)), self._shape(cut, product)
            return self._emit(product, "SLICE", [self._unpadded(cut), corner, shape], whole)
        maker = self._makers[cut.tensor]
        inputs: list[int | Tensor] = list(maker.inputs)
        for at, own in cuts.items():
            inputs[at] = self._narrow(own, product)
        if maker.name == "RESHAPE":
            sizes = list(whole.shape)
            sizes[cut.axis] = -1
            inputs[1:] = [_integers(sizes)]
        elif maker.name == "BROADCAST_TO":
            inputs[1:] = [self._shape(cut, product)]
        elif maker.name in SELECTS:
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

    def _shape(self, cut: Cut, user: Operator) -> int:
        """The trimmed tensor's, as a vector."""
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

"""Run operators that are configured for one sample on a batch, whatever shapes they have built in.

The batch is a new first axis of every tensor, as in JAX's `vmap`. A rule reads its operator's
Params, and writes it in the few kinds of operator that have gradient rules.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from qrt.backend_cpu.layer import Layer, Role
from qrt.graph import Operator, Tensor
from qrt.optimize.training import gradients
from qrt.optimize.training.batching import movement, nn, recurrent
from qrt.optimize.training.batching.rules import RULES, Call, require, stacked, with_rank
from qrt.optimize.training.trace import F32, Symbol, Trace

__all__ = ["Batch", "movement", "nn", "recurrent"]


class Batch:
    """The values of a graph's tensors for a batch, as its operators are run into a trace."""

    def __init__(
        self, trace: Trace, tensors: Sequence[Tensor], given: Mapping[int, Symbol]
    ) -> None:
        """`tensors` have one sample's shapes. Any that is not `given` or computed is a constant."""
        self._trace, self._tensors, self.values = trace, tensors, dict(given)

    def value(self, index: int) -> Symbol:
        if index not in self.values:
            data = self._tensors[index].data
            assert data is not None
            self.values[index] = self._trace.constant(data[None])
        return self.values[index]

    def run(self, operator: Operator, layer: Layer) -> None:
        """If it has no gradient, an UnsupportedError has any words that go after its name."""
        call, outputs = Call(operator, layer, self.value), operator.outputs
        results: Symbol | Sequence[Symbol]
        if layer.role is Role.ELEMENTWISE:
            results = self._elementwise(call)
        else:
            require(layer.kernel in RULES)
            # A recurrent operator starts from zeros, so its state is no operand here.
            operands = [call.input(0)] if layer.role is Role.STATEFUL else call.operands()
            results = RULES[layer.kernel](call, *operands)
        for at, result in zip(outputs, [results] if isinstance(results, Symbol) else results):
            shape = self._tensors[at].shape
            self.values[at] = result.reshape(result.size // math.prod(shape), *shape)

    def _elementwise(self, call: Call) -> Symbol:
        operator = call.operator
        dtype = self._tensors[operator.outputs[0]].dtype
        require(not operator.is_custom)
        if dtype.kind == "f":
            require(operator.name in gradients.RULES)
            require(dtype == F32, f"in {dtype}")
        operands = [with_rank(self.value(at), len(call.shape)) for at in operator.inputs]
        if call.shape[:1] == (1,):  # The shapes of the convolutions around it let it fuse.
            operands = [*map(stacked, operands)]
        return self._trace.apply(operator.name, *operands, dtype=dtype, **operator.options)

"""From a configured graph to its steps: native Ops where the JIT has a rule, else NumPy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qrt.graph import OMITTED
from qrt.jit.ir.kernel import Step
from qrt.jit.lowering import Lowering, lower_layer
from qrt.jit.passes.fusion import fuse
from qrt.jit.targets import Isa
from qrt.plan.memory import Buffer, View
from qrt.runtime.configure import Call, ConfiguredGraph


@dataclass(eq=False)
class NumpyStep(Step):
    """Tensors without a View are strings, resources, or of a shape that only a run settles."""

    call: Call
    operands: Sequence[View | None]
    results: Sequence[View | None]

    def reads(self) -> list[Buffer]:
        return [view.buffer for view in self.operands if view]

    def writes(self) -> list[Buffer]:
        return [view.buffer for view in self.results if view]


class Schedule:
    def __init__(
        self,
        configured: ConfiguredGraph,
        outputs: Sequence[int],
        variables: Mapping[int, np.ndarray],
        isa: Isa | None,
    ) -> None:
        self._configured, self._variables = configured, variables
        self._views: dict[int, View | None] = {OMITTED: None}
        # Without an instruction set nothing is lowered, and every View stays plain.
        self._lowering = lowering = Lowering(isa or Isa())
        self.status = lowering.status
        self.inputs = [self._new(at) for at in configured.graph.inputs]
        for call in configured.calls:
            lowering.operator = call.index
            if not (isa and self._lower(call)):
                operands = [self._plain(at) for at in call.operands]
                results = [self._new(at) for at in call.results]
                lowering.steps.append(NumpyStep(call, operands, results, operators=[call.index]))
        self.outputs = [self._plain(at) for at in outputs]
        self.steps = fuse(lowering.steps, [view.buffer for view in self.outputs if view])

    def _lower(self, call: Call) -> bool:
        operands = [self._view(at) for at in call.operands]
        if call.layer is None or not all(map(self._has_view, call.results)):
            return False
        if any(at in self._variables for at in call.results):
            return False
        if any(view is None and at != OMITTED for at, view in zip(call.operands, operands)):
            return False
        outputs = [self._configured.tensors[at] for at in call.results]
        results = lower_layer(self._lowering, call.index, call.layer, operands, outputs)
        self._views.update(zip(call.results, results or ()))
        return results is not None

    def _has_view(self, at: int) -> bool:
        return at not in self._configured.dynamic and self._configured.tensors[at].dtype != object

    def _new(self, at: int) -> View | None:
        tensor = self._configured.tensors[at]
        if at not in self._variables:
            self._views[at] = View.new(tensor.dtype, tensor.shape) if self._has_view(at) else None
        return self._view(at)

    def _view(self, at: int) -> View | None:
        if at not in self._views:
            tensor = self._configured.tensors[at]
            if at in self._variables:
                self._views[at] = View.whole(Buffer.state(self._variables[at]), tensor.shape)
            else:
                self._views[at] = None if tensor.data is None else View.of(tensor.data)
        return self._views[at]

    def _plain(self, at: int) -> View | None:
        view = self._view(at)
        return view and self._lowering.plain(view)

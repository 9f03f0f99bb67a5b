"""A graph made ready to run for one set of input shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qrt.backend_cpu.layer import Context
from qrt.graph import OMITTED
from qrt.runtime.configure import ConfiguredGraph, blaming, configure_operator, run_layer


@dataclass(frozen=True)
class StepTiming:
    operators: tuple[int, ...]  # the indices of the operators that the step runs, fused or alone
    native: bool
    start: float  # in seconds from the start of the run
    seconds: float


class Plan:
    """Not reentrant: it has one arena.

    `variables` holds the array of each variable tensor. Runs update them in place, and native
    code keeps their addresses, so state is reset and restored in place too.
    """

    arena_bytes: int = 0

    def __init__(
        self,
        configured: ConfiguredGraph,
        outputs: Sequence[int],
        context: Context,
        variables: Mapping[int, np.ndarray],
        *,
        jit: bool,
        threads: int | None,
    ) -> None:
        self.configured = configured
        self._outputs, self._context, self._variables = outputs, context, variables

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Inputs have the planned shapes and types. The caller owns the outputs."""
        tensors = self.configured.tensors
        values = {at: tensor.data for at, tensor in enumerate(tensors) if tensor.data is not None}
        values.update(self._variables)
        values.update(zip(self.configured.graph.inputs, inputs))
        for call in self.configured.calls:
            with blaming(call.index, call.operator, tensors):
                if call.layer is None:
                    known = list(tensors)
                    for at in call.operands:
                        if at != OMITTED:
                            known[at] = replace(known[at], shape=values[at].shape, data=values[at])
                    call = replace(call, layer=configure_operator(call.operator, known, self._context))
                operands = [values.get(at) for at in call.operands]
                values.update(zip(call.results, run_layer(call, call.layer, operands, tensors)))
        return [values[at].copy() for at in self._outputs]

    def time_steps(self, inputs: Sequence[np.ndarray]) -> list[StepTiming]:
        """Run once, and time each step."""
        raise NotImplementedError

"""One model with its state and its plans: what an Executor or an Interpreter runs on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from qrt.backend_cpu.registry import registrations
from qrt.cker.numerics import profile_named
from qrt.errors import UnsupportedError
from qrt.graph import Model, Shape
from qrt.runtime.configure import configure_graph
from qrt.runtime.plan import Plan


class Session:
    def __init__(self, model: Model, numerics: str, jit: bool, threads: int | None) -> None:
        self.model, self.jit, self.threads = model, jit, threads
        self.numerics = profile_named(numerics)
        self.resources: dict[Any, Any] = {}
        names = {operator.name for graph in model.graphs for operator in graph.operators}
        if missing := sorted(names - set(registrations())):
            raise UnsupportedError(f"unsupported operators: {', '.join(missing)}")
        self._plans: dict[Any, Plan] = {}
        self.variables = [
            {
                at: np.full(t.shape, t.quantization.zero_point if t.quantization else 0, t.dtype)
                for at, t in enumerate(graph.tensors)
                if t.is_variable
            }
            for graph in model.graphs
        ]

    def plan(self, index: int, shapes: tuple[Shape, ...], outputs: tuple[int, ...]) -> Plan:
        key = index, shapes, outputs
        if key not in self._plans:
            graph = self.model.graphs[index]
            configured = configure_graph(graph, dict(zip(graph.inputs, shapes)), self)
            self._plans[key] = Plan(
                configured, outputs, self, self.variables[index], jit=self.jit, threads=self.threads
            )
        return self._plans[key]

    def call(self, graph: int, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        shapes = tuple(array.shape for array in inputs)
        return self.plan(graph, shapes, self.model.graphs[graph].outputs).run(inputs)

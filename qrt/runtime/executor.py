"""The Executor: a model that is ready to run."""

from __future__ import annotations

from typing import Any

import numpy as np

from qrt.errors import InputError
from qrt.graph import Model
from qrt.runtime.session import Session


class Executor:
    def __init__(
        self,
        model: Any,
        *,
        threads: int | None = None,
        numerics: str = "tflite",
        jit: bool = True,
        signature: str | None = None,
    ) -> None:
        from qrt.loader import load

        model = model if isinstance(model, Model) else load(model)
        self._session = Session(model, numerics, jit, threads)
        self._graph = 0 if signature is None else model.signatures[signature].graph
        graph = model.graphs[self._graph]
        self.inputs = tuple(graph.tensors[at] for at in graph.inputs)
        self.outputs = tuple(graph.tensors[at] for at in graph.outputs)

    def run(self, *inputs: Any) -> list[np.ndarray]:
        arrays = [np.asarray(array, order="C") for array in inputs]
        if [array.dtype for array in arrays] != [tensor.dtype for tensor in self.inputs]:
            raise InputError(f"the model takes {', '.join(map(str, self.inputs))}")
        return self._session.call(self._graph, arrays)

"""What the runtime that a file is made for can run, and the form in which it runs it rightly."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from qrt.diagnose.micro import graph_faults, missing_kernels
from qrt.diagnose.micro_kernels import takes_type
from qrt.errors import UnsupportedError
from qrt.graph import Graph, Model, Operator
from qrt.graph.builder import with_graph
from qrt.optimize.quantizing.runtimes import fixed_shapes, micro, tflite_runtime
from qrt.optimize.quantizing.substitution import Rule, substituted
from qrt.optimize.quantizing.tidying import (
    with_ends_in_place,
    with_shared_weights,
    with_unreachable_graphs_emptied,
)


class Runtime:
    """LiteRT. tflite-runtime 2.14 must either run the file rightly too, or refuse it."""

    has_dynamic_range = True
    runs_composites = False  # as kernels of its own, which their decompositions would lose
    has_int4_tables = False  # for EMBEDDING_LOOKUP
    _final_rules: tuple[Rule, ...] = (tflite_runtime.without_faults,)

    def lowered(self, model: Model, index: int, samples: Iterable[Sequence[np.ndarray]]) -> Graph:
        """The float graph that is to be quantized, in operators that the runtime has."""
        return model.graphs[index]

    def obstacle(self, graph: Graph, operator: Operator, type: str) -> str | None:
        """Why an operator of a float graph cannot have activations of this integer type."""
        return tflite_runtime.obstacle(graph, operator)

    def finished(self, quantized: Model, source: Model) -> Model:
        """The model to write. It raises an UnsupportedError if the runtime cannot run it."""
        for index, (graph, original) in enumerate(zip(quantized.graphs, source.graphs)):
            if graph.tensors:  # it has not been emptied
                graph = with_ends_in_place(substituted(graph, *self._final_rules), original)
                quantized = with_graph(quantized, index, graph)
        return with_shared_weights(quantized)


class LiteRtLm(Runtime):
    """For language models. It updates a KV cache and attends through composites."""

    runs_composites = True
    has_int4_tables = True


class Micro(Runtime):
    """TFLite Micro. It runs the first graph, at the shapes in the file."""

    has_dynamic_range = False
    _final_rules = (micro.int4_dense_as_convolution, tflite_runtime.without_faults)

    def lowered(self, model: Model, index: int, samples: Iterable[Sequence[np.ndarray]]) -> Graph:
        if index != 0:
            raise UnsupportedError(
                "TFLite Micro runs only a model's first graph: leave out --signature, "
                "or convert the model with that signature alone"
            )
        model = _lowered_for_micro(model, samples)
        _require_right_in_micro(model)
        return model.graphs[0]

    def has_kernels_for(self, model: Model, samples: Iterable[Sequence[np.ndarray]]) -> bool:
        """For a float model, once it is lowered."""
        return not missing_kernels(_lowered_for_micro(model, samples))

    def obstacle(self, graph: Graph, operator: Operator, type: str) -> str | None:
        if not takes_type(operator.name, type):
            return f"TFLite Micro has no {type} kernel for it"
        return super().obstacle(graph, operator, type)

    def finished(self, quantized: Model, source: Model) -> Model:
        model = super().finished(_with_callees_lowered(quantized), source)
        _require_right_in_micro(model)
        return model


def _lowered_for_micro(model: Model, samples: Iterable[Sequence[np.ndarray]]) -> Model:
    graph = micro.lowered(fixed_shapes.main_graph(model, samples))
    return _with_callees_lowered(with_graph(model, 0, graph))


def _with_callees_lowered(model: Model) -> Model:
    """Other signatures go: Micro cannot run them, and their graphs crash it."""
    signatures = {key: one for key, one in model.signatures.items() if one.graph == 0}
    model = replace(model, signatures=signatures)
    for found in fixed_shapes.callees(model):
        model = with_graph(model, found.index, micro.lowered(found))
    return with_unreachable_graphs_emptied(model)


def _require_right_in_micro(model: Model) -> None:
    if faults := graph_faults(model):
        raise UnsupportedError(
            f"TFLite Micro {'; it '.join(faults)}. Build the model without these, "
            "or make a file for LiteRT and qrt with --numerics litert"
        )


DESKTOP, LITERT_LM, MICRO = Runtime(), LiteRtLm(), Micro()

"""A model's inner values: as a run leaves them, or with each operator fed from elsewhere."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

import numpy as np

from qrt.graph import OMITTED, Graph, Model, Operator, Shape, Signature, is_quantized
from qrt.graph.builder import GraphBuilder, with_graph
from qrt.graph.calls import reachable_graphs
from qrt.predict.loaded import LoadedModel
from qrt.runtime.executor import Executor, plan_for

Feeds = Mapping[tuple[int, int], np.ndarray]
"""By the index of an operator, and that of the input tensor which the array stands in for."""


class Layers:
    """Every run starts from a fresh state."""

    def __init__(self, model: LoadedModel, inputs: Sequence[np.ndarray]) -> None:
        self.model, self.graph = model, model.graph
        calls = plan_for(model.executor, inputs)[0].configured.calls
        shown = {*self.graph.outputs, *(at for call in calls for at in call.results)}
        # State changes after it is written, and a handle has no value.
        shown -= {
            at
            for at, tensor in enumerate(self.graph.tensors)
            if tensor.is_variable or tensor.type in ("resource", "variant")
        }
        # The operator that computes each tensor, unless that folds to a constant.
        self.makers = {
            at: index
            for index, operator in enumerate(self.graph.operators)
            for at in operator.outputs
            if at in shown
        }
        self._whole = Executor(model.model, outputs=list(self.makers), **asdict(model.options))
        self._apart: tuple[list[tuple[tuple[int, int], Shape]], Executor] | None = None

    def run(self, inputs: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
        """The inputs, and all that is computed from them."""
        self._whole.reset_state()
        return dict(zip([*self.graph.inputs, *self.makers], [*inputs, *self._whole.run(*inputs)]))

    def run_apart(self, inputs: Sequence[np.ndarray], feeds: Feeds) -> dict[int, np.ndarray]:
        """What each operator makes of `feeds`, so that it inherits nothing from those before."""
        layout = [(key, array.shape) for key, array in feeds.items()]
        if self._apart is None or self._apart[0] != layout:
            self._apart = layout, self._rewired(feeds)
        executor = self._apart[1]
        executor.reset_state()
        return dict(zip(self.makers, executor.run(*inputs, *feeds.values())))

    def _rewired(self, feeds: Feeds) -> Executor:
        """The same graph, with one more input for each feed."""
        builder, fed = GraphBuilder.rewriting(self.graph), {}
        for (index, at), array in feeds.items():
            tensor = replace(self.graph.tensors[at], shape=array.shape, shape_signature=None)
            fed[index, at] = builder.input(tensor)
        for index, operator in enumerate(self.graph.operators):
            inputs = tuple(fed.get((index, at), at) for at in operator.inputs)
            builder.operators.append(replace(operator, inputs=inputs))
        place = self.model.graph_index
        model = replace(self.model.model, signatures={"": Signature(place, {}, {})})
        rewired = with_graph(model, place, builder.build(*self.makers))
        return Executor(rewired, **asdict(replace(self.model.options, signature="")))


def quantizes_its_own_results(model: Model, graph: Graph, operator: Operator) -> bool:
    """Whether a last-bit difference can become an int8 step inside this one layer."""
    if operator.name.endswith(("LSTM", "RNN")):
        return _is_dynamic_range(graph, operator)
    bodies = (model.graphs[index] for index in reachable_graphs(model, [operator]))
    return any(_is_dynamic_range(body, inner) for body in bodies for inner in body.operators)


def _is_dynamic_range(graph: Graph, operator: Operator) -> bool:
    inputs = [graph.tensors[at] for at in operator.inputs if at != OMITTED]
    return len(inputs) > 1 and inputs[0].type == "float32" and any(map(is_quantized, inputs[1:]))


def same_top_class(ours: np.ndarray, theirs: np.ndarray) -> bool | None:
    """None unless both are one vector of scores."""
    is_vector = ours.size > 1 and ours.size == ours.shape[-1] and ours.dtype.kind in "iuf"
    if not is_vector or ours.shape != theirs.shape:
        return None
    return bool(ours.argmax() == theirs.argmax())

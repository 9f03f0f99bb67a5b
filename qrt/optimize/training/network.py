"""A model in two parts: a frozen trunk, which runs as any model does, and the part that trains."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from qrt.backend_cpu.layer import Context, Layer, NeedsData
from qrt.errors import InputError, UnsupportedError
from qrt.graph import OMITTED, Model, Operator, Tensor, is_quantized
from qrt.graph.builder import (
    activation,
    needed_operators,
    with_changed_tensors,
    with_graph,
    without_unused_tensors,
)
from qrt.graph.calls import has_state
from qrt.graph.passes.inlining import inline_composites
from qrt.optimize.training.batching import Batch
from qrt.optimize.training.head import find_head, with_quantized_head
from qrt.optimize.training.parameters import find_parameters
from qrt.optimize.training.probe import Shapes, probe
from qrt.optimize.training.trace import Symbol, Trace, split
from qrt.planning.configure import configure_graph, configure_operator
from qrt.planning.support import require_supported
from qrt.predict.heads import CONVERSIONS
from qrt.runtime.executor import Executor
from qrt.runtime.values import to_real


@dataclass(frozen=True, eq=False)
class TrainablePart:
    """Configured for one sample, in floats."""

    tensors: Sequence[Tensor]
    features: Sequence[int]  # the tensors that it takes from the trunk, or from the inputs
    layers: Sequence[tuple[Operator, Layer]]
    output: Tensor


class Network:
    def __init__(
        self,
        model: Model,
        last_layers: int | None,
        threads: int | None,
        trains_front_end: bool = False,
    ) -> None:
        require_supported(model, 0)
        if last_layers != 1:
            model = _without_composites(model)
        self.model, self.threads = model, threads
        self.context = Context.of(model)
        self._graph = graph = model.graphs[0]
        self.inputs = [graph.tensors[at] for at in graph.inputs]
        self._probe = probed = probe(model)
        self.signatures, self.head = probed.signatures, find_head(probed.graph)
        self.output_shape = probed.graph.tensors[graph.outputs[0]].shape or (1,)
        self._parameters = found = find_parameters(graph, last_layers, trains_front_end)
        self._operators = found.varying_operators()
        self._read = dict.fromkeys(
            at for op in self._operators for at in op.inputs if at != OMITTED
        )
        self._stored = [found.graph.tensors[at] for at in found.indices]
        self.size = sum(tensor.size for tensor in self._stored)
        results = (graph.tensors[at] for operator in self._operators for at in operator.outputs)
        self.is_quantized = found.were_integers or any(map(is_quantized, results))
        self.trains_the_head_only = (
            self.head is not None and self._operators[0].outputs == self.head.layer.outputs
        )
        if self.is_quantized and not self.trains_the_head_only:
            raise UnsupportedError(
                "a quantized model trains only its head, a last layer that scores classes. Train "
                "a new head alone, or train the float model and then run `qrt quantize`"
            )
        self.part = functools.cache(self._shared_part)
        self._parts: dict[object, TrainablePart] = {}
        self._trunk = functools.cache(self._make_trunk)
        self.has_state = has_state(model)
        # Refuse what has no gradient. Without a size that the model takes, its first batch does.
        if probed.shapes is not None:
            weights = Trace("", self.context).input("", (self.size,))
            self.forward(self.part(probed.shapes), 2, weights)

    def initial_weights(self) -> np.ndarray:
        """All the parameters as one vector. The head's come last."""
        return np.concatenate([np.asarray(tensor.data).ravel() for tensor in self._stored])

    def features(
        self, part: TrainablePart, inputs: Sequence[np.ndarray], *, keep_state: bool = False
    ) -> list[np.ndarray]:
        """What the trainable part takes, as real values. Samples lie along a new first axis."""
        arrays = self._run_trunk(part.features, inputs, keep_state=keep_state)
        for at, array in zip(part.features, arrays):
            if array.shape[1:] != part.tensors[at].shape:
                raise _varying_shape(part.tensors[at])
        return arrays

    def run_untrained(self, inputs: Sequence[np.ndarray]) -> None:
        """Raises what the whole model does for these samples, as for an index out of range."""
        self._run_trunk(self._graph.outputs[:1], inputs)

    def forward(
        self,
        part: TrainablePart,
        samples: int,
        weights: Symbol,
        standardization: tuple[Symbol, Symbol] | None = None,
    ) -> Forward:
        """The features of so many samples become inputs of the weights' trace.

        With a `standardization`, the head reads (its features - the first) * the second.
        """
        trace, features = weights.trace, {at: part.tensors[at] for at in part.features}
        given = {
            at: trace.input(x.name, (samples, *x.shape), x.dtype) for at, x in features.items()
        }
        parameters = split(weights, [tensor.size for tensor in self._stored])
        for at, flat, tensor in zip(self._parameters.indices, parameters, self._stored):
            given[at] = flat.reshape(1, *tensor.shape)
        batch, rows = Batch(trace, part.tensors, given), None
        for operator, layer in part.layers:
            if self.head and operator.outputs == self.head.layer.outputs:
                x = batch.value(self.head.features)
                rows = x.reshape(-1, self.head_depth)
                if standardization:
                    centred = (rows - standardization[0]) * standardization[1]
                    batch.values[self.head.features] = centred.reshape(*x.shape)
            try:
                batch.run(operator, layer)
            except UnsupportedError as error:
                raise self._refusal(operator, f"{operator.name} {error}".strip()) from error
        return Forward(batch.value(self._graph.outputs[0]), parameters, rows)

    @property
    def head_depth(self) -> int:
        assert self.head
        weights = self._probe.graph.tensors[self.head.layer.inputs[1]]
        return weights.size // weights.shape[0]

    def with_weights(self, weights: np.ndarray, head_features: np.ndarray) -> Model:
        """A quantized head's range is set by some rows of its features."""
        ends = np.cumsum([tensor.size for tensor in self._stored])
        pieces = zip(np.split(weights, ends[:-1]), self._stored)
        values = [flat.reshape(tensor.shape) for flat, tensor in pieces]
        if self.is_quantized:
            assert self.head
            bias = values[1].ravel() if len(values) > 1 else np.zeros(len(values[0]), np.float32)
            graph = with_quantized_head(self._graph, self.head, values[0], bias, head_features)
        else:
            trained = zip(self._parameters.indices, self._stored, values)
            changed = {at: replace(tensor, data=data) for at, tensor, data in trained}
            graph = with_changed_tensors(self._parameters.graph, changed)
        graph = replace(graph, operators=needed_operators(graph.operators, graph.outputs))
        return with_graph(self.model, 0, without_unused_tensors(graph))

    def _run_trunk(
        self, wanted: Sequence[int], inputs: Sequence[np.ndarray], *, keep_state: bool = False
    ) -> list[np.ndarray]:
        tensors, values = self._graph.tensors, dict(zip(self._graph.inputs, inputs))
        if computed := tuple(at for at in wanted if at not in values):
            trunk, runs = self._trunk(computed), []
            for sample in zip(*inputs):
                if self.has_state and not keep_state:
                    trunk.reset_state()
                runs.append(trunk.run(*sample))
            for at, samples in zip(computed, zip(*runs)):
                if len({sample.shape for sample in samples}) > 1:
                    raise _varying_shape(tensors[at])
                values[at] = np.stack(samples)
        return [to_real(values[at], tensors[at]) for at in wanted]

    def _make_trunk(self, outputs: tuple[int, ...]) -> Executor:
        operators = needed_operators(self._graph.operators, outputs)
        graph = replace(self._graph, operators=operators, outputs=outputs)
        trunk = Model((graph, *self.model.graphs[1:]), is_on_disk=self.model.is_on_disk)
        return Executor(trunk, threads=self.threads)

    def _shared_part(self, shapes: Shapes) -> TrainablePart:
        """One for all the inputs' shapes that the trunk makes alike, as a pool over time does."""
        part = self._configure(shapes)
        in_file = self._parameters.graph.tensors
        computed = [part.tensors[at] for at in self._read if in_file[at].data is None]
        key = tuple((x.shape, None if x.data is None else x.data.tobytes()) for x in computed)
        return self._parts.setdefault(key, part)

    def _configure(self, shapes: Shapes) -> TrainablePart:
        whole = configure_graph(self.context, self._graph, shapes)
        count = len(self._graph.tensors)
        tensors = [*whole.tensors[:count], *self._parameters.graph.tensors[count:]]
        written = {at for operator in self._operators for at in operator.outputs}
        given = [at for at in self._read if at not in written and not tensors[at].is_variable]
        features = [at for at in given if tensors[at].data is None]
        if not features:
            raise UnsupportedError("the model's first output does not depend on its inputs")
        if not whole.dynamic.isdisjoint(features):  # Only a run of the trunk tells their shapes.
            zeros = [np.zeros((1, *shape), x.dtype) for shape, x in zip(shapes, self.inputs)]
            for at, array in zip(features, self._run_trunk(features, zeros)):
                tensors[at] = replace(tensors[at], shape=array.shape[1:])
        for at in (*self._read, *written):
            if is_quantized(tensors[at]):
                tensors[at] = activation(tensors[at].name, tensors[at].shape)
        layers = [self._layer(operator, tensors) for operator in self._operators]
        if not all(tensors[at].size for at in written):
            sizes = ", ".join(str(list(shape)) for shape in shapes)
            raise InputError(f"a sample of {sizes} leaves a layer no values: give longer ones")
        return TrainablePart(tensors, features, layers, tensors[self._graph.outputs[0]])

    def _layer(self, operator: Operator, tensors: list[Tensor]) -> tuple[Operator, Layer]:
        """Also gives its outputs their shapes."""
        if operator.name in CONVERSIONS and self.is_quantized:
            options = {"new_shape": tensors[operator.inputs[0]].shape}
            operator = replace(operator, name="RESHAPE", options=options)
        with contextlib.suppress(NeedsData):
            layer = configure_operator(operator, tensors, self.context)
            if layer.shapes is not None:
                for at, shape in zip(operator.outputs, layer.shapes):
                    tensors[at] = replace(tensors[at], shape=tuple(map(int, shape)))
                return operator, layer
        raise self._refusal(operator, f"{operator.name} with shapes that depend on data")

    def _refusal(self, operator: Operator, what: str) -> UnsupportedError:
        place = next(
            at for at, own in enumerate(self._graph.operators) if own.outputs == operator.outputs
        )
        after = sum(at > place for at in self._parameters.layers)
        advice = f"Set `trainable` to {after} or fewer layers" if after else "Give it a new head"
        return UnsupportedError(
            f"operator {place}, {what}, has no gradient. {advice}, so that it stays frozen"
        )


class Forward(NamedTuple):
    output: Symbol
    parameters: Sequence[Symbol]  # the pieces of the weights' vector
    head_features: Symbol | None  # as rows, before any standardization


def _without_composites(model: Model) -> Model:
    """Their decompositions have gradients, and weights of their own."""
    graph = inline_composites(model, model.graphs[0])
    if graph.operators == model.graphs[0].operators:
        return model
    operators = tuple(replace(operator, annotations={}) for operator in graph.operators)
    return with_graph(model, 0, replace(graph, operators=operators))


def _varying_shape(tensor: Tensor) -> UnsupportedError:
    return UnsupportedError(
        f"the layers that train need features of one shape, but that of {tensor.name!r} "
        "depends on the sample"
    )

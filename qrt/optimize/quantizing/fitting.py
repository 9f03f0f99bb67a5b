"""Round each layer's weights on the inputs that the quantized layers before it really give."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import asdict, replace

import numpy as np

from qrt.graph import OMITTED, Graph, Model, Operator, Shape
from qrt.graph.builder import GraphBuilder, with_changed_tensors, without_unused_tensors
from qrt.io.spool import Spool
from qrt.optimize.quantizing.kernels import ALL_FLOAT, FLOAT, weights_of
from qrt.optimize.quantizing.placement import Placement
from qrt.optimize.quantizing.products import Product, sharing_weights
from qrt.optimize.quantizing.samples import Samples
from qrt.optimize.quantizing.weights import Evidence, Format, Rounded, round_weights
from qrt.runtime.executor import Executor
from qrt.runtime.values import as_input, to_real

_DISK_BYTES = 2**31  # about the most that the activations of all samples may take
_MOST_SAMPLES = 4096
# The positions that a layer is fitted on, over all samples.
_FEWEST_ROWS, _ROWS_PER_COLUMN, _MOST_ROW_VALUES = 8192, 8, 2**26
_DEPTHWISE_ROWS = 2048  # a channel has only a few weights to fit


class Fitter:
    """Runs the graph that `builder` is making on all samples, a stretch at a time.

    Only integer operators run here. What any other computes is recorded from the float model, so
    state, control flow and shapes that depend on data need no care.
    """

    def __init__(
        self,
        model: Model,
        index: int,
        placement: Placement,
        builder: GraphBuilder,
        samples: Samples,
    ) -> None:
        graph = model.graphs[index]
        self._builder = builder
        # Weights follow from inner tensors, and those of a model given as bytes may be a secret.
        self._spool = Spool[np.ndarray]() if model.is_on_disk else list[np.ndarray]()
        self._places: dict[Hashable, list[int]] = {}  # in the spool, one for each sample
        placed = list(enumerate(zip(graph.operators, placement.precisions)))
        quantized = {n: operator for n, (operator, precision) in placed if precision != ALL_FLOAT}
        # Fitted to each of their readers, shared weights would be stored once for each.
        fitted = {n for n, op in quantized.items() if weights_of(op)} - sharing_weights(graph)
        products = {n: Product(graph, quantized[n]) for n in sorted(fitted)}
        # A channel's only weight is stored exactly.
        self._products = {n: p for n, p in products.items() if p.has_rows and p.depth > 1}
        replayed = {at for _, (op, p) in placed if p.activations != FLOAT for at in op.outputs}
        read = {at for operator in quantized.values() for at in operator.inputs if at != OMITTED}
        retyped = (at for at, new in zip(graph.inputs, builder.inputs) if new != at)
        # Indices from an integer operator are recorded too, as they may set a shape.
        self._recorded = sorted(
            at
            for at in read.union(retyped)
            if graph.tensors[at].data is None
            and not graph.tensors[at].is_variable
            and (at not in replayed or graph.tensors[at].type != FLOAT)
        )
        sample_bytes = sum(graph.tensors[at].size for at in replayed)
        sample_bytes += sum(graph.tensors[at].nbytes for at in self._recorded)
        self._samples = samples.at_most(min(_DISK_BYTES // max(sample_bytes, 1), _MOST_SAMPLES))
        self._record(model, graph)

    def round(
        self, index: int, product: Product, format: Format, x: int, *, corrects: bool
    ) -> Rounded:
        tensor = self._builder.tensors[x]
        if index not in self._products or tensor.data is not None:
            return round_weights(product, format)
        self._compute(x)
        rows = [
            product.rows(to_real(values, tensor), self._row_count(product), seed)
            for seed, values in enumerate(self._kept(x))
        ]
        targets = list(self._kept(("targets", index)))
        evidence = Evidence(np.concatenate(rows, axis=1), np.concatenate(targets, axis=1))
        rows.clear()
        is_finite = all(np.isfinite(array).all() for array in evidence)
        return round_weights(product, format, evidence if is_finite else None, corrects=corrects)

    def _keep(self, key: Hashable, array: np.ndarray) -> None:
        self._places.setdefault(key, []).append(len(self._spool))
        self._spool.append(array)

    def _kept(self, key: Hashable) -> Iterator[np.ndarray]:
        return (self._spool[place] for place in self._places[key])

    def _row_count(self, product: Product) -> int:
        """For each sample."""
        wanted = max(_FEWEST_ROWS, _ROWS_PER_COLUMN * product.depth)
        wanted = _DEPTHWISE_ROWS if product.is_depthwise else wanted
        affordable = _MOST_ROW_VALUES // max(product.depth * product.groups, product.channels)
        return math.ceil(min(wanted, affordable) / len(self._samples))

    def _record(self, model: Model, graph: Graph) -> None:
        if not self._products:
            return
        matrices = {n: p.matrix().transpose(0, 2, 1) for n, p in self._products.items()}
        wanted = sorted({*self._recorded, *(p.input for p in self._products.values())})
        for seed, values in enumerate(self._samples.tensors(model, wanted, "recording")):
            for at in self._recorded:
                self._keep(at, values[at])
            for at, new in zip(graph.inputs, self._builder.inputs):
                if new != at:
                    self._keep(new, as_input(values[at], self._builder.tensors[new]))
            for n, product in self._products.items():
                rows = product.rows(values[product.input], self._row_count(product), seed)
                self._keep(("targets", n), rows @ matrices[n])

    def _compute(self, goal: int) -> None:
        """Run the operators between what is stored and `goal`, and store all that they make."""
        tensors, kept = self._builder.tensors, self._places
        if goal in kept:
            return
        missing = {goal}
        inputs: set[int] = set()
        operators: list[Operator] = []
        for operator in reversed(self._builder.operators):
            if not missing.isdisjoint(operator.outputs):
                operators.insert(0, operator)
                inputs.update(at for at in operator.inputs if at in kept)
                missing.update(at for at in operator.inputs if at not in kept)
        outputs = tuple(at for operator in operators for at in operator.outputs)
        stretch = Graph("", tuple(tensors), tuple(operators), tuple(sorted(inputs)), outputs)
        executors: dict[tuple[Shape, ...], Executor] = {}
        for position in range(len(self._samples)):
            arrays = [self._spool[kept[at][position]] for at in stretch.inputs]
            shapes = tuple(array.shape for array in arrays)
            if shapes not in executors:
                jit = self._samples.options.jit and not executors
                executors = {shapes: self._executor(stretch, shapes, jit)}
            elif not self._samples.is_stream:
                executors[shapes].reset_state()
            for at, array in zip(outputs, executors[shapes].run(*arrays)):
                self._keep(at, array)

    def _executor(self, graph: Graph, shapes: tuple[Shape, ...], jit: bool) -> Executor:
        """The inputs are declared in their true shapes, so that none is taken for a batch."""
        declared = {
            at: replace(graph.tensors[at], shape=shape, shape_signature=None)
            for at, shape in zip(graph.inputs, shapes)
        }
        graph = without_unused_tensors(with_changed_tensors(graph, declared))
        options = replace(self._samples.options, signature=None, jit=jit)
        return Executor(Model((graph,)), **asdict(options))

"""A float model, calibrated once, from which quantized ones are built."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from qrt.backend_cpu.registry import Trait
from qrt.graph import Graph, Model, Operator, Tensor
from qrt.graph.builder import with_graph, without_unused_tensors
from qrt.graph.calls import reachable_graphs
from qrt.graph.passes.origins import origin
from qrt.optimize.quantizing.calibration import Calibration
from qrt.optimize.quantizing.equalizing import equalized
from qrt.optimize.quantizing.fitting import Fitter
from qrt.optimize.quantizing.kernels import ALL_FLOAT, FLOAT, Precision, real_inputs
from qrt.optimize.quantizing.placement import Placement, place
from qrt.optimize.quantizing.prepare import prepared
from qrt.optimize.quantizing.products import Product, content_key, sharing_weights
from qrt.optimize.quantizing.recipe import Recipe, find_layers
from qrt.optimize.quantizing.rewrite import Rewriter, Rounder
from qrt.optimize.quantizing.samples import Samples
from qrt.optimize.quantizing.saturation import saturation_bounds
from qrt.optimize.quantizing.structure import filter_banks
from qrt.optimize.quantizing.tidying import with_unreachable_graphs_emptied
from qrt.optimize.quantizing.weights import Format, Rounded, round_weights


@dataclass(frozen=True, eq=False)
class Candidate:
    """Operators and tensors go by their indices in `Quantizer.graph`."""

    model: Model
    placement: Placement
    overrides: Mapping[int, Precision]
    weights: Mapping[int, Rounded]  # by operator
    activations: Mapping[int, Tensor]  # those that are integers


class Quantizer:
    def __init__(self, source: Model, index: int, recipe: Recipe, samples: Samples) -> None:
        """Graph `index` is the one that the samples are for."""
        self.recipe, self.index, self.samples = recipe, index, samples
        numbers = {operator: n for n, operator in enumerate(source.graphs[index].operators)}
        kept = find_layers(source.graphs[index], recipe.keep)
        self.graph = prepared(source, index, recipe.runtime, samples)
        bounds = saturation_bounds(self.graph)
        if recipe.equalize and recipe.precision.activations == "int8":
            # Weights with one scale for all channels could not take up the factors.
            spared = {
                n
                for n, op in enumerate(self.graph.operators)
                if numbers[origin(op)] in kept
                or (recipe.per_tensor_dense and op.name == "FULLY_CONNECTED")
            }
            spared |= sharing_weights(self.graph)  # which would each need a copy
            model = with_graph(source, index, self.graph)
            self.graph, bounds = equalized(model, index, samples, spared)
        self.layer_numbers = [numbers[origin(operator)] for operator in self.graph.operators]
        # The operators that stay float although they have integer kernels, and why.
        self.kept = {
            n: "it is kept" for n, number in enumerate(self.layer_numbers) if number in kept
        }
        if recipe.is_dynamic:  # A row's one scale would drown the quiet frequencies.
            banks = filter_banks(self.graph, Trait.COMPRESSES)
            self.kept = dict.fromkeys(banks, "it is part of the front end") | self.kept
        self.model = with_unreachable_graphs_emptied(with_graph(source, index, self.graph))
        self.calibration: Calibration | None = None
        if not recipe.is_dynamic:
            self.calibration = Calibration(self.model, index, samples, bounds)
        self.ends = self._integer_ends({})
        self.other_graphs = self._other_graphs()
        self._plainly_rounded: dict[tuple[int, str], Rounded] = {}

    def leave_float(self, reasons: Mapping[int, str]) -> None:
        """Their inputs and outputs of the model stay float too, unless a type was asked for."""
        self.kept = {**reasons, **self.kept}
        if self.recipe.io is None:
            self.ends = self._integer_ends(dict.fromkeys(reasons, ALL_FLOAT))

    def placement(self, overrides: Mapping[int, Precision]) -> Placement:
        overrides = {**overrides, **dict.fromkeys(self.kept, ALL_FLOAT)}
        return place(self.graph, self.recipe, self.calibration, overrides)

    def fitted(self, overrides: Mapping[int, Precision], *, corrects: bool = True) -> Candidate:
        """Fitted to the samples, if any. If it `corrects`, layers make up for earlier ones."""
        rewriter = self._rewriter(overrides)
        rounder: Rounder = _plainly
        if len(self.samples):
            placement, builder = rewriter.placement, rewriter.builder
            fitter = Fitter(self.model, self.index, placement, builder, self.samples)
            rounder = partial(fitter.round, corrects=corrects)
        candidate = self._built(self.model, rewriter, rounder, overrides)
        return replace(candidate, model=self._with_other_graphs(candidate))

    def varied(self, base: Candidate, overrides: Mapping[int, Precision]) -> Candidate:
        """Quickly: with the weights of `base` wherever their type stays."""

        def rounder(index: int, product: Product, format: Format, x: int) -> Rounded:
            if index in base.weights and base.weights[index].weights.type == format.type:
                return base.weights[index]
            if (index, format.type) not in self._plainly_rounded:
                self._plainly_rounded[index, format.type] = round_weights(product, format)
            return self._plainly_rounded[index, format.type]

        return self._built(base.model, self._rewriter(overrides), rounder, overrides)

    def _rewriter(self, overrides: Mapping[int, Precision]) -> Rewriter:
        placement = self.placement(overrides)
        return Rewriter(self.graph, placement, self.recipe, self.calibration, self.ends)

    def _built(
        self, model: Model, rewriter: Rewriter, rounder: Rounder, overrides: Mapping[int, Precision]
    ) -> Candidate:
        count = len(self.graph.operators)
        with self.samples.progress(range(count), count, "quantizing") as indices:
            graph = rewriter.rewrite(rounder, indices)
        model = with_graph(model, self.index, without_unused_tensors(graph))
        made = {at: rewriter.made(at) for at in rewriter.placement.types}
        activations = {at: tensor for at, tensor in made.items() if tensor.type != FLOAT}
        return Candidate(model, rewriter.placement, overrides, rewriter.weights, activations)

    def _integer_ends(self, overrides: Mapping[int, Precision]) -> dict[int, str]:
        """An end that belongs to an operator with no integer kernel stays float.

        Keeping or mending a layer changes no end's type.
        """
        if self.recipe.io_type == FLOAT:
            return {}
        types = place(self.graph, self.recipe, self.calibration, overrides).types
        ends = self.graph.inputs + self.graph.outputs
        return {at: self.recipe.io_type for at in ends if types.get(at, FLOAT) != FLOAT}

    @property
    def _other_recipe(self) -> Recipe:
        """Loop bodies and other signatures have no samples, so they get dynamic-range weights."""
        if self.recipe.is_dynamic:
            return self.recipe
        return Recipe(activations="float", per_tensor_dense=True)

    def _other_graphs(self) -> dict[int, tuple[Graph, Placement]]:
        """Those that have weights to quantize."""
        recipe = self._other_recipe
        if not self.recipe.runtime.has_dynamic_range:
            return {}
        spared = set(reachable_graphs(self.model, (self.graph.operators[n] for n in self.kept)))
        kept = {_layer_key(self.graph, self.graph.operators[n]) for n in self.kept}
        graphs = {}
        for index in range(len(self.model.graphs)):
            if index != self.index and index not in spared:
                graph = prepared(self.model, index, recipe.runtime)
                shared = [
                    n
                    for n, op in enumerate(graph.operators)
                    if kept and _layer_key(graph, op) in kept
                ]
                placement = place(graph, recipe, None, dict.fromkeys(shared, ALL_FLOAT))
                if any(precision != ALL_FLOAT for precision in placement.precisions):
                    graphs[index] = graph, placement
        return graphs

    def _with_other_graphs(self, candidate: Candidate) -> Model:
        """Signatures that shared a layer's weights still do, so that they agree and stand once."""
        known: dict[Hashable, Rounded] = {}
        if self.recipe.is_dynamic and self.other_graphs:
            for n, rounded in candidate.weights.items():
                known[_layer_key(self.graph, self.graph.operators[n])] = rounded

        def rounder(graph: Graph, index: int, product: Product, format: Format, x: int) -> Rounded:
            if (key := _layer_key(graph, product.operator)) not in known:
                known[key] = round_weights(product, format)
            return known[key]

        model = candidate.model
        for index, (graph, placement) in self.other_graphs.items():
            rewriter = Rewriter(graph, placement, self._other_recipe)
            rewritten = rewriter.rewrite(partial(rounder, graph))
            model = with_graph(model, index, without_unused_tensors(rewritten))
        return model


def _layer_key(graph: Graph, operator: Operator) -> Hashable:
    """What tells a layer in another graph: its kind, its weights and its bias."""
    operands = (graph.tensors[at] for at in real_inputs(graph, operator))
    return operator.name, *(content_key(x) for x in operands if x.has_data)


def _plainly(index: int, product: Product, format: Format, x: int) -> Rounded:
    return round_weights(product, format)

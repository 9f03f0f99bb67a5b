"""Bring a table's features to like sizes, by a SUB and a MUL before the model's first layer.

Pressure in pascals would drown humidity there, in training and in 8 bits. The layer's weights may
have been made for such values, or for standard ones. The labels tell which.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qrt.errors import Error
from qrt.format.schema import default_options
from qrt.graph import OMITTED, Graph, Model, Operator
from qrt.graph.builder import GraphBuilder, constant, with_graph
from qrt.io.examples import Example
from qrt.io.inputs import read_sample
from qrt.optimize.quantizing.structure import layers_of
from qrt.optimize.training.classes import Classes
from qrt.predict.loaded import LoadedModel
from qrt.predict.scaling import Trial, head_features, left_out_predictions, spread
from qrt.runtime.executor import Executor

Arrays = Sequence[np.ndarray]

_MOST_MEASURED, _MOST_TRIED = 2000, 300  # rows
_AFFINE = ("ADD", "SUB", "MUL", "DIV")
_UNLIKE = 10  # as a ratio of two sizes


@dataclass(frozen=True)
class _Statistics:
    """Of a tensor, for each place along its last axis."""

    tensor: int
    mean: np.ndarray
    deviation: np.ndarray  # 1 where it is constant
    are_unlike: bool  # each other, or the unit spread around zero that a layer is made for

    @classmethod
    def of(cls, model: LoadedModel, tensor: int, inputs: Iterable[Arrays]) -> _Statistics:
        front = Executor(model.model, outputs=[tensor], jit=False)
        given = np.array([front.run(*arrays).real() for arrays in inputs], float)
        rows = np.nan_to_num(given.reshape(-1, given.shape[-1]), posinf=0, neginf=0)
        mean, deviation = rows.mean(0), np.where(np.ptp(rows, axis=0) > 0, rows.std(0), 1)
        sizes, is_off_centre = np.append(deviation, 1), (np.abs(mean) > _UNLIKE * deviation).any()
        return cls(
            tensor, mean, deviation, bool(is_off_centre or sizes.max() > _UNLIKE * sizes.min())
        )


def with_standard_features(
    model: LoadedModel, examples: Sequence[Example], classes: Classes, notes: list[str]
) -> Model:
    """The model as it is, if its first layer gets features of like sizes already."""
    graph, inputs = model.graph, _readable(model, spread(examples, _MOST_MEASURED))
    layer = next((graph.operators[at] for at in sorted(layers_of(graph))), None)
    if layer is None or graph.tensors[layer.inputs[0]].type != "float32" or len(inputs) < 2:
        return model.model
    own = _Statistics.of(model, layer.inputs[0], inputs.values())
    if not own.are_unlike:
        return model.model
    # A scaling that the model has for other data can round these values away.
    raw = _Statistics.of(model, _unscaled(graph, own.tensor), inputs.values())
    standard = with_graph(model.model, 0, _standardized(graph, layer, raw, keeps_function=False))
    same = with_graph(model.model, 0, _standardized(graph, layer, own, keeps_function=True))
    tried = spread(list(inputs), _MOST_TRIED)
    targets = np.array([classes.target_of(example) for example in tried])
    if classes.task == "classification":
        targets = np.eye(targets.max() + 1)[targets]

    def trial(candidate: Model) -> Trial:
        read = head_features(LoadedModel(candidate, replace(model.options, jit=False)))
        return _trial(read, [inputs[example] for example in tried], targets)

    # A head that is kept gives the right answers only as long as the function is.
    usual, other = (standard, same) if classes.new_names else (same, standard)
    notes.append("the features are of unlike sizes, so the trained model standardizes them itself")
    return other if trial(other).clearly_beats(trial(usual)) else usual


def is_perceptron(graph: Graph) -> bool:
    """Whether it has several layers, which are all dense."""
    names = [graph.operators[at].name for at in layers_of(graph)]
    return len(names) > 1 and set(names) == {"FULLY_CONNECTED"}


def _readable(model: LoadedModel, examples: Sequence[Example]) -> dict[Example, Arrays]:
    inputs: dict[Example, Arrays] = {}
    for example in examples:
        with contextlib.suppress(Error):  # Training reports it.
            inputs[example] = read_sample(model.ports, example.read()).arrays
    return inputs


def _unscaled(graph: Graph, tensor: int) -> int:
    """What the tensor is a shift and a multiple of."""
    for operator in reversed(graph.operators):
        is_affine = operator.name in _AFFINE and operator.outputs == (tensor,)
        if is_affine and operator.options.get("fused_activation_function", "NONE") == "NONE":
            source, operand = (graph.tensors[at] for at in operator.inputs)
            if operand.data is not None and source.shape == graph.tensors[tensor].shape:
                tensor = operator.inputs[0]
    return tensor


def _trial(
    read: Callable[[Arrays], np.ndarray] | None, inputs: Sequence[Arrays], targets: np.ndarray
) -> Trial:
    features = np.array([read(arrays) if read else [0] for arrays in inputs], float)
    predicted = left_out_predictions(np.nan_to_num(features, posinf=0, neginf=0), targets)
    return Trial(np.square(predicted - targets).sum(1))


def _standardized(
    graph: Graph, layer: Operator, source: _Statistics, *, keeps_function: bool
) -> Graph:
    """To keep the function, the layer's weights undo the scaling. Only a dense layer's can."""
    builder, raw = GraphBuilder.rewriting(graph), layer.inputs[0]
    mean, deviation = source.mean, source.deviation
    if keeps_function and not _can_undo(graph, layer, len(mean)):
        return graph
    first = next(at for at, operator in enumerate(graph.operators) if raw in operator.inputs)
    builder.operators += graph.operators[:first]
    scaled = source.tensor
    for name, operand, result in ("SUB", mean, "centred"), ("MUL", 1 / deviation, "standard"):
        values = constant(f"features/{name.lower()}", operand.astype(np.float32))
        output = replace(graph.tensors[raw], name=f"features/{result}")
        scaled = builder.operator(name, [scaled, values], [output], **default_options(name))
    for operator in graph.operators[first:]:
        inputs = operator.inputs
        if not keeps_function:
            inputs = tuple(scaled if at == raw else at for at in inputs)
        elif operator is layer:
            weights, bias = (np.asarray(x, float) for x in _weights_and_bias(graph, layer))
            undoing = {"weights": weights * deviation, "bias": bias + weights @ mean}
            tensors = (constant(f"features/{k}", x.astype(np.float32)) for k, x in undoing.items())
            inputs = (scaled, *builder.add_all(tensors))
        builder.operators.append(replace(operator, inputs=inputs))
    return builder.build(*graph.outputs)


def _can_undo(graph: Graph, layer: Operator, depth: int) -> bool:
    if layer.name != "FULLY_CONNECTED":
        return False
    weights, bias = _weights_and_bias(graph, layer)
    if weights is None or bias is None:
        return False
    return weights.dtype == np.float32 and weights.shape[1:] == (depth,)


def _weights_and_bias(graph: Graph, layer: Operator) -> tuple[np.ndarray | None, np.ndarray | None]:
    _, weights, bias = (*layer.inputs, OMITTED)[:3]
    return graph.tensors[weights].data, np.zeros(1) if bias == OMITTED else graph.tensors[bias].data

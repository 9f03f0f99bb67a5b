"""A model's head: finding it, replacing it, and storing its trained weights as integers."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from qrt.errors import UnsupportedError
from qrt.format.metadata import LearningTask
from qrt.format.schema import default_options
from qrt.graph import OMITTED, Graph, Model, Operator, Quantization, Shape, Tensor, is_quantized
from qrt.graph.builder import GraphBuilder, activation, constant, needed_operators, with_graph
from qrt.optimize.quantizing.constants import integer_bias, symmetric
from qrt.optimize.quantizing.histogram import fixed_grid, per_tensor, spanning
from qrt.optimize.quantizing.weights import BIAS_LIMITS
from qrt.optimize.training.probe import FREE, Probe
from qrt.predict.decoders.base import SCORERS
from qrt.predict.heads import CONVERSIONS, RESHAPES
from qrt.runtime.values import to_real

_SCORERS = (*SCORERS, "ARG_MAX")
_CHANNELS_FIRST = [0, 3, 1, 2], [0, 2, 1]  # as a TRANSPOSE from channels last
_LOGIT_MARGIN = 1.25  # for samples that are scored more surely than those that set the range


@dataclass(frozen=True)
class Head:
    """A last layer that gives one row of logits, with only reshapes and a softmax after it."""

    layer: Operator
    logits: tuple[int, ...]  # its output, and the tensors that hold the same values

    @property
    def features(self) -> int:
        return self.layer.inputs[0]


@dataclass(frozen=True)
class Attachment:
    """What a new head reads."""

    features: int  # a tensor of the model
    averaged: tuple[int, ...]  # its axes that are pooled first
    depth: int  # how many values a row then has


def find_head(graph: Graph) -> Head | None:
    """The graph must have its true shapes."""
    layer, logits = last_computation(graph)
    if layer is None or layer.name not in ("FULLY_CONNECTED", "CONV_2D"):
        return None
    features, weights, result = (graph.tensors[at] for at in (*layer.inputs[:2], logits[0]))
    is_linear = layer.options.get("fused_activation_function", "NONE") == "NONE"
    rows = math.prod(result.shape[:1])
    is_one_row = result.size == rows * weights.shape[0]
    is_dense = features.size * weights.shape[0] == rows * weights.size
    return Head(layer, logits) if is_linear and is_one_row and is_dense else None


def last_computation(graph: Graph) -> tuple[Operator | None, tuple[int, ...]]:
    """The operator before the output's softmax and reshapes, and the tensors with its values."""
    makers = {at: operator for operator in graph.operators for at in operator.outputs}
    chain = [graph.outputs[0]]
    while (maker := makers.get(chain[0])) and maker.name in (*_SCORERS, *RESHAPES, *CONVERSIONS):
        chain = [maker.inputs[0], *([] if maker.name in _SCORERS else chain)]
    return maker, tuple(chain)


def _embedding(graph: Graph) -> int:
    """The tensor behind the first output, with its channels last where PyTorch has them first."""
    maker, (tensor, *_) = last_computation(graph)
    if maker and maker.name == "TRANSPOSE":
        axes = graph.tensors[maker.inputs[1]].data
        if axes is not None and axes.tolist() in _CHANNELS_FIRST:
            return maker.inputs[0]
    return tensor


def find_attachment(probe: Probe) -> Attachment:
    """The features of a classifier's head, or else the first output, averaged over its positions.

    Rows that are no batch, as a sound's frames, are averaged too.
    """
    head = find_head(probe.graph)
    features = head.features if head else _embedding(probe.graph)
    shape = probe.graph.tensors[features].shape
    row_count = shape[0] if len(shape) > 1 else 1
    if head:
        row_count = probe.graph.tensors[head.logits[0]].shape[0]
    batch = row_count if probe.signatures[0][:1] == (row_count,) else 1
    if head:  # Its features may hold their rows along several axes.
        row_axes = np.flatnonzero(np.cumprod(shape[:-1]) <= row_count).tolist()
        averaged = tuple(row_axes if row_count != batch else ())
    else:
        averaged = tuple(range(1 if row_count == batch else 0, len(shape) - 1))
    return Attachment(features, averaged, math.prod(_without(shape, averaged)) // batch)


def _without(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def with_new_head(
    model: Model, probe: Probe, attachment: Attachment, classes: int, task: LearningTask
) -> Model:
    """A FULLY_CONNECTED of zeros and the task's activation replace all that follows the features.

    The head is quantized if its features are, and the output keeps its name and its type. But
    quantities are always float: 8 bits would round them, and clip those beyond the data's range.
    """
    graph, features, averaged = model.graphs[0], attachment.features, attachment.averaged
    builder, old_output = GraphBuilder.rewriting(graph), graph.tensors[graph.outputs[0]]
    source = probe.graph.tensors[features]
    if source.type != "float32" and not is_quantized(source):
        raise UnsupportedError(f"a new head needs real features, but the model gives {source}")
    builder.operators += needed_operators(graph.operators, [features])
    pooled_shape = _without(source.shape, averaged)
    batch = math.prod(pooled_shape) // attachment.depth
    is_batch = probe.signatures[0][:1] == (batch,) and 0 not in averaged
    is_free = is_batch and (graph.tensors[graph.inputs[0]].shape_signature or ())[:1] == (FREE,)

    def rows(name: str, width: int, dtype: np.dtype, quantization: Quantization | None) -> Tensor:
        tensor = activation(name, (batch, width), dtype, quantization)
        return replace(tensor, shape_signature=(FREE, width) if is_free else None)

    def add(name: str, inputs: list[int | Tensor], output: Tensor, **options: object) -> int:
        return builder.operator(name, inputs, [output], **(default_options(name) | options))

    if averaged:
        axes = constant("head/axes", np.array(averaged, np.int32))
        pooled = rows("head/features", source.shape[-1], source.dtype, source.quantization)
        features = add("MEAN", [features, axes], replace(pooled, shape=pooled_shape))
    if task == "regression" and is_quantized(source):
        source = activation("head/real_features", pooled_shape)
        source = replace(source, shape_signature=builder.tensors[features].shape_signature)
        features = add("DEQUANTIZE", [features], source)
    weights, bias = _zero_weights(source, classes, attachment.depth)
    logits = rows("head/logits", classes, source.dtype, _covering(-1, 1, source.dtype))
    scores = rows("head/scores", classes, source.dtype, _of_probabilities(source.dtype))
    output = add("FULLY_CONNECTED", [features, weights, bias], logits)
    if task == "classification":
        output = add("SOFTMAX", [output], scores, beta=1.0)
    elif task == "multilabel":
        output = add("LOGISTIC", [output], scores)
    if is_quantized(source) and old_output.dtype != source.dtype:
        dtype = old_output.dtype if is_quantized(old_output) else np.dtype(np.float32)
        conversion = "DEQUANTIZE" if dtype.kind == "f" else "QUANTIZE"
        output = add(conversion, [output], rows("", classes, dtype, _of_probabilities(dtype)))
    builder.tensors[output] = replace(builder.tensors[output], name=old_output.name)
    builder.tensors[graph.outputs[0]] = replace(old_output, name=f"{old_output.name}/before_head")
    return with_graph(_with_first_output_only(model), 0, builder.build(output))


def _with_first_output_only(model: Model) -> Model:
    first = model.graphs[0].outputs[0]
    signatures = {
        key: replace(own, outputs={name: at for name, at in own.outputs.items() if at == first})
        for key, own in model.signatures.items()
        if own.graph == 0
    }
    return replace(model, signatures={**model.signatures, **signatures})


def _zero_weights(features: Tensor, classes: int, depth: int) -> tuple[Tensor, Tensor]:
    """Floats for float features, whose small differences a dynamic-range layer would round away."""
    weights = constant("head/weights", zeros := np.zeros((classes, depth), np.float32))
    if not is_quantized(features):
        return weights, constant("head/bias", zeros[:, 0].copy())
    sums = np.int64 if features.type == "int16" else np.int32
    bias = activation("head/bias", (classes,), sums)
    return _stored(zeros, zeros[:, 0], np.zeros(depth), features, weights, bias)


def with_quantized_head(
    graph: Graph, head: Head, weights: np.ndarray, bias: np.ndarray, features: np.ndarray
) -> Graph:
    """Store real weights as the head has its own. Rows of real `features` set the logits' range."""
    builder, (source, old_weights, *old_bias) = GraphBuilder.rewriting(graph), head.layer.inputs
    tensors = builder.tensors
    like = tensors[old_bias[0]] if old_bias and old_bias[0] != OMITTED else None
    mean = features.mean(0, np.float64) if len(features) else np.zeros(features.shape[1])
    stored = _stored(weights, bias, mean, tensors[source], tensors[old_weights], like)
    inputs = (source, *builder.add_all(stored if like else (stored[0], None)))
    layer = replace(head.layer, inputs=inputs, version=None)
    builder.operators += [layer if old is head.layer else old for old in graph.operators]
    if len(features):
        logits = features @ weights.reshape(len(weights), -1).T + bias
        low, high = min(logits.min(), -1) * _LOGIT_MARGIN, max(logits.max(), 1) * _LOGIT_MARGIN
        for at in head.logits:
            tensors[at] = replace(tensors[at], quantization=_covering(low, high, tensors[at].dtype))
    return builder.build(*graph.outputs)


def _stored(
    weights: np.ndarray,
    bias: np.ndarray,
    mean: np.ndarray,
    features: Tensor,
    like: Tensor,
    like_bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Symmetric bytes, with a scale for each class if `like` has several.

    The bias takes up what rounding the weights does to the features' `mean`.
    """
    least_scale = 0.0
    if features.quantization and is_quantized(features):  # The bias must fit its 32 bits.
        least_scale = np.abs(bias).max() / (features.quantization.scale * BIAS_LIMITS["int8"])
    by_class = bool(like.quantization and not like.quantization.per_tensor)
    by_class &= features.type != "uint8"
    stored = symmetric(constant(like.name, weights), by_row=by_class, least_scale=least_scale)
    assert stored.data is not None and stored.quantization
    rounding = (to_real(stored.data, stored) - weights).reshape(len(weights), -1)
    bias = (bias - rounding @ mean).astype(np.float32)
    stored_bias = constant(like_bias.name if like_bias else "", bias)
    if like_bias and is_quantized(features):
        # Its type is the int8 kernels' for uint8 too, and for int16 whichever the head has.
        kind = replace(features, type="int16" if like_bias.type == "int64" else "int8")
        stored_bias = integer_bias(like_bias.name, bias, kind, stored)
    if features.type == "uint8":
        grid = per_tensor(stored.quantization.scale, 128)
        stored = constant(like.name, stored.data.view(np.uint8) ^ np.uint8(128), grid)
    return stored, stored_bias


def _covering(low: float, high: float, dtype: np.dtype) -> Quantization | None:
    return None if dtype.kind == "f" else spanning(float(low), float(high), dtype.name)


def _of_probabilities(dtype: np.dtype) -> Quantization | None:
    """What the format fixes for the output of a SOFTMAX or a LOGISTIC."""
    return None if dtype.kind == "f" else fixed_grid(0, 1, dtype.name)

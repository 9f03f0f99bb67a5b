"""What the start of a graph tells of the scale of its pictures."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from qrt.graph import OMITTED, Graph, Operator, is_quantized
from qrt.graph.calls import called_graphs
from qrt.io.picture_layout import Normalization, PictureLayout
from qrt.io.pixel_scales import USUAL_SCALES, scales_of_type
from qrt.predict.heads import KEEP_MEANING
from qrt.runtime.values import to_real

WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_KEEP_VALUES = (
    *KEEP_MEANING,
    *("MIRROR_PAD", "PAD", "PADV2", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
    *("GATHER", "REVERSE_V2", "SLICE", "SPACE_TO_DEPTH", "STRIDED_SLICE", "TRANSPOSE"),
)
_KEEP_SCALE = (*_KEEP_VALUES, "AVERAGE_POOL_2D", "MAX_POOL_2D")
_ARITHMETIC = ("ADD", "SUB", "MUL", "DIV")

_SAME_SPAN = 0.03  # of a span, so that 127, 127.5 and 128 are one convention
_WIDE_SPAN = 50  # pixels that are not divided span 255, and divided ones less than 5
# Batch normalization leaves a layer's results, and its biases, of the order of 1. Trained layers
# that take divided pixels have filters of norm 0.8 to 10, and biases of up to 3 times that. Those
# that take whole pixels have filters of norm 0.01 to 0.04, and biases of over 25 times that.
_TINY_NORM, _PLAIN_NORM = 0.03, 0.2
_PLAIN_BIAS_RATIO, _DROWNING_BIAS_RATIO = 5, 10
_NORMALIZED_BIAS = 0.2  # without batch normalization, biases stay near their initial 0
_CANCELLED = 0.7  # what is left of the biases, at most, where they offset a mean pixel
_MEAN_PIXEL = 115
_FEWEST_CAFFE_FILTERS = 64  # AlexNet, VGG, GoogLeNet, SqueezeNet and ResNet have at least so many
_MOST_FILTERS = 256  # enough for statistics
_SAME_FILTERS = 0.95  # the cosine between a filter and its quantized form


@dataclass(frozen=True)
class Path:
    """A tensor that holds `gain * x + offset`, for the values x of an input."""

    tensor: int
    gain: float = 1
    offset: float = 0

    def span(self, scale: Normalization) -> np.ndarray:
        """Black and white there, as means over the channels."""
        return self.gain * scale.ends.mean(axis=1) + self.offset


@dataclass(frozen=True, eq=False)
class Filters:
    """Those of the first layers with weights, with the arithmetic before them folded in."""

    weights: np.ndarray  # [filters, taps]
    biases: np.ndarray

    def is_like(self, other: Filters) -> bool:
        """Whether one is the other after quantizing, which may also scale each filter."""
        if self.weights.shape != other.weights.shape:
            return False
        norms = np.linalg.norm(self.weights, axis=1) * np.linalg.norm(other.weights, axis=1)
        return bool((self.weights * other.weights).sum() > _SAME_FILTERS * norms.sum())


def scales_in_graph(graph: Graph, index: int, layout: PictureLayout) -> list[Normalization]:
    """The scales that an input may have, the likeliest first."""
    scales = scales_of_type(graph.tensors[index], layout.channels)
    if graph.tensors[index].dtype.kind == "f" and (quantized := _quantized_copy(graph, index)):
        scales = scales_of_type(graph.tensors[quantized], layout.channels)
    if len(scales) > 1:
        scales = _by_rescaling(scales, list(_paths(graph, index))) or scales
    if len(scales) > 1 and layout.channels_first:  # as PyTorch has them
        scales.sort(key=lambda scale: scale != USUAL_SCALES["imagenet"])
    if len(scales) == 1:
        return scales
    if filters := first_filters(graph, index):
        return _by_weights(scales, filters, graph)
    return [scale for scale in scales if not scale.is_bgr]


def first_filters(graph: Graph, index: int) -> Filters | None:
    found = [
        filters
        for path in _paths(graph, index)
        for op in graph.operators
        if op.name in WEIGHTED and op.inputs[:1] == (path.tensor,)
        if (filters := _filters(graph, op, path))
    ]
    alike = [x for x in found if x.weights.shape[1] == found[0].weights.shape[1]]
    if not alike:
        return None
    return Filters(np.vstack([x.weights for x in alike]), np.hstack([x.biases for x in alike]))


def _by_rescaling(scales: list[Normalization], paths: list[Path]) -> list[Normalization]:
    """A graph that rescales its pictures takes them from one usual scale to another."""
    for path in paths:
        for scale in scales:
            others = (usual for usual in USUAL_SCALES.values() if usual != scale)
            if not scale.is_bgr and any(_lands_on(usual, path.span(scale)) for usual in others):
                return [replace(scale, origin="the rescaling in the model")]
    return []


def _lands_on(scale: Normalization, span: np.ndarray) -> bool:
    black, white = own = scale.ends.mean(axis=1)
    return bool(np.abs(span - own).max() <= _SAME_SPAN * (white - black))


def _by_weights(scales: list[Normalization], filters: Filters, graph: Graph) -> list[Normalization]:
    """Weights tell whole pixels from divided ones. Among the divided ones they only hint."""
    norm, bias = _rms(np.linalg.norm(filters.weights, axis=1)), _rms(filters.biases)
    if len(filters.weights) < _FEWEST_CAFFE_FILTERS:
        scales = [scale for scale in scales if not scale.is_bgr] or scales
    wide = [scale for scale in scales if np.ptp(scale.span) > _WIDE_SPAN]
    narrow = [scale for scale in scales if scale not in wide]
    if wide and (norm < _TINY_NORM or bias > _DROWNING_BIAS_RATIO * norm):
        origin = "the first layer's weights, which are too small for a std such as 127.5 or 255"
        return [replace(scale, origin=origin) for scale in wide]
    if narrow and norm >= _PLAIN_NORM and _NORMALIZED_BIAS <= bias < _PLAIN_BIAS_RATIO * norm:
        # VGG and its elders have such weights for whole pixels. They have no residual links.
        is_residual = any(op.name == "ADD" for op in graph.operators)
        elders = [] if is_residual else [scale for scale in wide if scale.is_bgr]
        scales = [replace(x, origin="the first layer's weights") for x in narrow + elders]
    response = filters.weights.sum(axis=1) * _MEAN_PIXEL / 255
    if _rms(filters.biases + response) < _CANCELLED * bias:
        scales = sorted(scales, key=lambda scale: scale != USUAL_SCALES["0..1"])
    return scales


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def has_weights(graph: Graph) -> bool:
    """Matrices of constants, here or in a graph that this one calls."""
    may_hide_some = any(op.is_custom or list(called_graphs(op)) for op in graph.operators)
    return may_hide_some or any(
        tensor.has_data and len(tensor.shape) > 1 and tensor.type not in ("int32", "int64")
        for tensor in graph.tensors
    )


def is_flat_picture(graph: Graph, index: int) -> bool:
    """Whether an input is only reshaped for a filter that spans, and slides along, two axes.

    A waveform may be folded into rows too, but its filters move along time alone.
    """
    reached = {index}
    for op in graph.operators:
        if op.inputs and op.inputs[0] in reached:
            if op.name in ("CONV_2D", "DEPTHWISE_CONV_2D"):
                picture, filter = (graph.tensors[at].shape[1:3] for at in op.inputs[:2])
                return all(1 < taps < size for taps, size in zip(filter, picture))
            if op.name in KEEP_MEANING:
                reached.update(op.outputs)
    return False


def _quantized_copy(graph: Graph, index: int) -> int | None:
    """What QUANTIZE makes of a float input's very values."""
    copies = {index}
    for op in graph.operators:
        if op.name in _KEEP_VALUES and op.inputs and op.inputs[0] in copies:
            if is_quantized(graph.tensors[op.outputs[0]]):
                return op.outputs[0]
            copies.add(op.outputs[0])
    return None


def _paths(graph: Graph, index: int) -> Iterator[Path]:
    """The input, and the tensors that only move or rescale it, in the order of computing."""
    paths = {index: Path(index)}
    yield paths[index]
    for op in graph.operators:
        if op.inputs and op.outputs and (path := _through(graph, op, paths)):
            paths[path.tensor] = path
            yield path


def _through(graph: Graph, op: Operator, paths: dict[int, Path]) -> Path | None:
    if op.name in _KEEP_SCALE and op.inputs[0] in paths:
        return replace(paths[op.inputs[0]], tensor=op.outputs[0])
    if op.name not in _ARITHMETIC or len(op.inputs) != 2:
        return None
    source, other = op.inputs
    if op.name in ("ADD", "MUL") and source not in paths:
        source, other = other, source
    if source not in paths or (constant := _constant(graph, other)) is None:
        return None
    path, value = paths[source], float(constant.mean(dtype=float))
    if op.name in ("ADD", "SUB"):
        return Path(op.outputs[0], path.gain, path.offset + (value if op.name == "ADD" else -value))
    if not value:
        return None
    factor = value if op.name == "MUL" else 1 / value
    return Path(op.outputs[0], path.gain * factor, path.offset * factor)


def _filters(graph: Graph, op: Operator, path: Path) -> Filters | None:
    _, weights_at, biases_at = (*op.inputs, OMITTED, OMITTED)[:3]
    if (weights := _constant(graph, weights_at)) is None or weights.ndim < 2:
        return None
    if op.name == "DEPTHWISE_CONV_2D":
        weights = np.moveaxis(weights, -1, 0)
    biases = _constant(graph, biases_at)
    if biases is None or biases.shape != (len(weights),):
        biases = np.zeros(len(weights))
    weights, biases = weights[:_MOST_FILTERS].astype(float), biases[:_MOST_FILTERS]
    weights = weights.reshape(len(weights), -1)
    return Filters(weights * path.gain, biases + weights.sum(axis=1) * path.offset)


def _constant(graph: Graph, index: int) -> np.ndarray | None:
    """Real values, if they are finite and known before a run."""
    if index == OMITTED:
        return None
    tensor = graph.tensors[index]
    if tensor.data is None:
        maker = next((op for op in graph.operators if index in op.outputs), None)
        is_unpacked = maker is not None and maker.name in ("DEQUANTIZE", "DENSIFY")
        return _constant(graph, maker.inputs[0]) if maker and is_unpacked else None
    is_blockwise = tensor.quantization is not None and tensor.quantization.block_size > 0
    if tensor.dtype.kind not in "fiu" or not tensor.size or is_blockwise:
        return None
    real = to_real(tensor.data, tensor)
    return real if np.isfinite(real).all() else None

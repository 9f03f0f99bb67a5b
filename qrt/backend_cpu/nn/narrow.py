"""Layers whose Params hold constant weights as the file stores them."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from qrt.backend_cpu.layer import NARROW, Layer, Node, Recipe
from qrt.backend_cpu.registry import Configure
from qrt.cker.nn.embedding import EmbeddingParams, dequantized_rows
from qrt.cker.nn.narrow import NarrowProductParams, NarrowWeights, narrow_product
from qrt.graph import Operator, Tensor, bit_fields

PRODUCTS, LOOKUPS = ("FULLY_CONNECTED", "BATCH_MATMUL"), ("EMBEDDING_LOOKUP", "GATHER")

_FIELD_BITS = {"int4": 4, "uint4": 4, "int2": 2}


def weights_position(operator: Operator) -> int:
    return 0 if operator.name == "GATHER" else 1


def channel_axis(operator: Operator, rank: int) -> int:
    """Of its weights. That of a table runs over its rows."""
    if operator.name != "BATCH_MATMUL":
        return 0
    return rank - 2 if operator.options.get("adj_y") else rank - 1


def narrow_layer(node: Node, configure: Configure) -> Layer:
    """The operator's own `configure` makes all its checks, and finds its shapes and arithmetic."""
    position = weights_position(node.operator)
    stored = node.input(position)
    axis = channel_axis(node.operator, len(stored.shape))

    def layer_with(weights: Tensor) -> Layer:
        inputs = (*node.inputs[:position], weights, *node.inputs[position + 1 :])
        return configure(replace(node, inputs=inputs))

    if node.options[NARROW] is Recipe.DYNAMIC_RANGE:
        return _product(node, layer_with(stored), stored_matrix(stored, axis))
    weights = scaled_matrix(node, stored, axis)
    layer = layer_with(Tensor(stored.name, stored.shape, "float32", np.dtype(np.float32)))
    if node.name in LOOKUPS:
        params = EmbeddingParams(weights, node.output.dtype)
        return Layer(dequantized_rows, layer.shapes, params, (1 - position,))
    return _product(node, layer, weights)


def _product(node: Node, layer: Layer, weights: NarrowWeights) -> Layer:
    params = NarrowProductParams(weights, layer.params.arithmetic, bool(node.options.get("adj_x")))
    operands = [at for at in layer.operands if at != 1]
    return replace(layer, kernel=narrow_product, params=params, operands=operands)


def stored_matrix(tensor: Tensor, axis: int, blocks: int = 1) -> NarrowWeights:
    """Without scales. `axis` is that of the channels: the last, or one that only 1s precede."""
    is_transposed = axis == len(tensor.shape) - 1
    channels = tensor.shape[axis]
    depth = math.prod(tensor.shape[:axis] if is_transposed else tensor.shape[axis + 1 :])

    def by_channel(values: np.ndarray) -> np.ndarray:
        if is_transposed:
            return values.reshape(depth, channels).T
        return values.reshape(channels, depth)

    bits = _FIELD_BITS.get(tensor.type, 8)
    if not tensor.has_data:  # A run gives its values.
        return NarrowWeights(np.empty((0, depth), tensor.dtype))
    blocks_start_on_bytes = depth and depth // blocks * bits % 8 == 0
    if tensor.packed is None or not blocks_start_on_bytes:
        return NarrowWeights(by_channel(np.asarray(tensor.data)))
    words = tensor.packed
    if is_transposed:
        words = bit_fields.packed(by_channel(bit_fields.unpacked(words, bits, tensor.dtype)), bits)
    return NarrowWeights(words.reshape(channels, depth * bits // 8).view(tensor.dtype), 8 // bits)


def scaled_matrix(node: Node, tensor: Tensor, axis: int) -> NarrowWeights:
    """As `stored_matrix`, with the scales and zero points that DEQUANTIZE would apply."""
    quantization, channels = tensor.quantization, tensor.shape[axis]
    if quantization is None or tensor.dtype.kind == "f":
        return stored_matrix(tensor, axis)
    layout = (1, 1)
    if quantization.block_size:
        blocks, left_over = divmod(tensor.shape[-1], quantization.block_size)
        node.require(blocks and not left_over, f"the blocks do not fill the rows of {tensor}")
        layout = (channels, math.prod(tensor.shape[axis + 1 : -1]) * blocks)
    elif not quantization.per_tensor:
        node.require(quantization.axis == axis, f"the scales must run along axis {axis}")
        layout = (channels, 1)
    count = math.prod(layout)
    node.require(quantization.stored_scales.size == count, f"{tensor} needs {count} scales")
    scales, zero_points = (
        np.broadcast_to(values.reshape(layout), (channels, layout[1]))
        for values in (quantization.stored_scales, quantization.zero_points)
    )
    weights = replace(stored_matrix(tensor, axis, layout[1]), scales=scales)
    if not quantization.zero_points.any():
        return weights
    return replace(weights, zero_points=zero_points.astype(tensor.dtype))

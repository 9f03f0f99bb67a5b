"""MediaPipe's custom operators. Their options are C structs of 32-bit integers."""

from __future__ import annotations

import math
import struct
from dataclasses import replace

from qrt.backend_cpu.arithmetic.output_stage import activation_range
from qrt.backend_cpu.checks import moved_input, valid_shape
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.nn.convolution import transposed_layer
from qrt.backend_cpu.nn.window import sliding_window
from qrt.backend_cpu.registry import FLOAT, Trait, operator
from qrt.cker.nn import convolution, pool
from qrt.cker.nn.backward import BackwardParams
from qrt.cker.nn.window import Window
from qrt.graph import Shape

# The C API's enums, whose numbers are not all those of the schema.
PADDINGS = {1: "SAME", 2: "VALID"}
ACTIVATIONS = {1: "RELU", 2: "RELU_N1_TO_1", 3: "RELU6"}

STRIDE_FIELDS = ("padding", "stride_w", "stride_h")
POOL_FIELDS = (*STRIDE_FIELDS, "filter_width", "filter_height", "activation")


@operator("Convolution2DTransposeBias", FLOAT, Trait.CONVOLUTION)
def configure_transpose_conv(node: Node) -> Layer:
    x, shape = node.input(0, rank=4), node.input(1, rank=4).shape
    options = _with_named_options(node, STRIDE_FIELDS).options
    size, stride = shape[1:3], (options["stride_h"], options["stride_w"])
    node.require(min(*x.shape[1:3], *size, *stride) > 0, "its sizes and strides must be positive")
    before, space = [], []
    for length, cells, step in zip(x.shape[1:3], size, stride):
        cropped = max(cells - 1 - (length - 1) % step, 0) if options["padding"] == "SAME" else 0
        before.append(cropped // 2)
        space.append((length - 1) * step + cells - cropped)
    window = Window(size, stride, (1, 1), tuple(before), x.shape[1:3])
    kernel = convolution.transpose_conv
    return transposed_layer(node, kernel, (0, 1, 2), window, tuple(space), shape[0])


@operator("MaxPoolingWithArgmax2D", FLOAT)
def configure_max_pool_with_argmax(node: Node) -> Layer:
    x = moved_input(node, rank=4)
    node = _with_named_options(node, POOL_FIELDS)
    window = sliding_window(node, x.shape[1:3], _pool_size(node))
    shape = (x.shape[0], *window.output, x.shape[3])
    params = pool.PoolParams(window, *activation_range(node))
    reads = math.prod(shape) * math.prod(window.size)
    return Layer(pool.max_pool_with_argmax, [shape, shape], params, window_reads=reads)


@operator("MaxUnpooling2D", FLOAT)
def configure_max_unpool(node: Node) -> Layer:
    """The output is the input's size times the window's, whatever the strides and padding."""
    x, cells = moved_input(node, rank=4), node.input(1)
    if cells.type != "float32":  # TensorFlow Addons' operator of this name has int32 positions.
        raise node.unsupported(f"unpooling by {cells.type} indices, not MediaPipe's float32,")
    node.require(cells.shape == x.shape, "its indices must have its input's shape")
    node = _with_named_options(node, POOL_FIELDS)
    size, stride = _pool_size(node), (node.options["stride_h"], node.options["stride_w"])
    node.require(min(*size, *stride) > 0, "its window size and strides must be positive")
    space = tuple(length * cells for length, cells in zip(x.shape[1:3], size))
    before = tuple(
        max((length - 1) * (step - cells), 0) // 2
        for length, cells, step in zip(x.shape[1:3], size, stride)
    )
    params = BackwardParams(Window(size, stride, (1, 1), before, x.shape[1:3]), space)
    shape = valid_shape(node, (x.shape[0], *space, x.shape[3]))
    return Layer(pool.max_unpool, [shape], params, (0, 1), window_reads=math.prod(shape))


def _pool_size(node: Node) -> Shape:
    return node.options["filter_height"], node.options["filter_width"]


def _with_named_options(node: Node, fields: tuple[str, ...]) -> Node:
    """The node with its struct's fields as options, named as a builtin operator's are."""
    raw, layout = bytes(node.options.get("custom_options", b"")), f"<{len(fields)}i"
    node.require(len(raw) >= struct.calcsize(layout), f"its options must hold {', '.join(fields)}")
    options = dict(zip(fields, struct.unpack_from(layout, raw)))
    padding = options["padding"]
    node.require(padding in PADDINGS, f"the padding must be 1 (SAME) or 2 (VALID), not {padding}")
    options["padding"] = PADDINGS[padding]
    options["fused_activation_function"] = ACTIVATIONS.get(options.get("activation", 0), "NONE")
    return replace(node, operator=replace(node.operator, options=options))

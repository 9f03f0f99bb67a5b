"""Small networks, layer by layer, with scales that keep most values off the clamps."""

import math
from dataclasses import replace

import numpy as np

from qrt.cker.nn.window import Window
from tests.kit import GraphBuilder, constant, random_array, tensor

ACTIVATIONS = ("NONE", "RELU", "RELU6", "RELU_N1_TO_1")


class Network:
    """`type` is a tensor type, or "hybrid" for float32 with int8 weights. Values are near 1."""

    def __init__(self, type, seed=0):
        self.rng, self.graph = np.random.default_rng(seed), GraphBuilder()
        self.is_hybrid, self.type = type == "hybrid", "float32" if type == "hybrid" else type

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def shape(self, x):
        return self.graph.tensors[x].shape

    def model(self, *outputs):
        return self.graph.model(*outputs)

    def fresh(self, shape, reach=3.0):
        if self.type == "float32":
            return tensor(shape)
        limits = np.iinfo(self.type)
        scale = reach * self.rng.uniform(1.4, 3) / (limits.max - limits.min)
        middle = self.choose(limits.min, *(limits.min + self.rng.integers(64, 192, 3)))
        return tensor(shape, self.type, scale, 0 if self.type == "int16" else middle)

    def input(self, *shape):
        return self.graph.input(self.fresh(shape))

    def constant(self, *shape):
        data = random_array(shape, self.type, self.rng)
        return self.graph.add(replace(self.fresh(shape), data=data))

    def computed(self, name, inputs, shape, **options):
        return self.graph.operator(name, inputs, [self.fresh(shape)], **options)

    def moved(self, name, inputs, *shapes, like=0, **options):
        """For operators whose results keep an input's quantization."""
        source = self.graph.tensors[inputs[like]]
        outputs = [
            replace(source, shape=tuple(map(int, shape)), name="", data=None) for shape in shapes
        ]
        return self.graph.operator(name, inputs, outputs, **options)

    def weights_and_bias(self, x, shape, axis):
        channels, spread = shape[axis], (math.prod(shape) / shape[axis]) ** -0.5
        real_bias = self.rng.standard_normal(channels).astype(np.float32)
        if self.type == "float32" and not self.is_hybrid:
            return constant(random_array(shape, seed=self.rng) * np.float32(spread)), constant(
                real_bias
            )
        if self.type == "uint8":
            scales = np.float32([spread / 74])
            weights = constant(
                random_array(shape, "uint8", self.rng), scales, self.rng.integers(100, 156)
            )
        else:
            scales = np.float32(spread / 74 * self.rng.uniform(0.3, 2, channels))
            weights = constant(random_array(shape, "int8", self.rng).clip(-127), scales, axis=axis)
        if self.is_hybrid:
            return weights, constant(real_bias)
        scales = scales * self.graph.tensors[x].quantization.scale
        return weights, constant(
            (real_bias / scales).astype("i8" if self.type == "int16" else "i4"), scales
        )

    def _window(self, x, size, stride, dilation, padding):
        sides = [(n, n) if isinstance(n, int) else n for n in (size, stride, dilation)]
        window = Window.over(self.shape(x)[1:3], *sides, same=padding == "SAME")
        options = {"padding": padding, "stride_h": window.stride[0], "stride_w": window.stride[1]}
        return window, options

    def conv(
        self, x, filters, size=1, stride=1, dilation=1, padding="SAME", groups=1, activation="NONE"
    ):
        """`groups="depthwise"` makes it that."""
        window, options = self._window(x, size, stride, dilation, padding)
        options |= dict(zip(("dilation_h_factor", "dilation_w_factor"), window.dilation))
        batch, *_, channels = self.shape(x)
        if groups == "depthwise":
            name, operands = (
                "DEPTHWISE_CONV_2D",
                self.weights_and_bias(x, (1, *window.size, filters), 3),
            )
        else:
            name, operands = (
                "CONV_2D",
                self.weights_and_bias(x, (filters, *window.size, channels // groups), 0),
            )
        shape = (batch, *window.output, filters)
        return self.computed(
            name, [x, *operands], shape, fused_activation_function=activation, **options
        )

    def depthwise(self, x, size=3, multiplier=1, **options):
        return self.conv(x, self.shape(x)[-1] * multiplier, size, groups="depthwise", **options)

    def transpose_conv(self, x, filters, size, stride, padding="SAME"):
        batch, *space, channels = self.shape(x)
        space = [n * stride if padding == "SAME" else (n - 1) * stride + size for n in space]
        weights, bias = self.weights_and_bias(x, (filters, size, size, channels), 0)
        shape = (batch, *space, filters)
        inputs = [constant(list(shape)), weights, x, bias]
        return self.computed(
            "TRANSPOSE_CONV", inputs, shape, padding=padding, stride_h=stride, stride_w=stride
        )

    def dense(self, x, units, **options):
        *outer, depth = self.shape(x)
        inputs = [x, *self.weights_and_bias(x, (units, depth), 0)]
        return self.computed(
            "FULLY_CONNECTED", inputs, (*outer, units), keep_num_dims=True, **options
        )

    def matmul(self, x, y, adj_x=False, adj_y=False):
        a, b = self.shape(x), self.shape(y)
        shape = (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2 + adj_x], b[-1 - adj_y])
        output = self.fresh(shape, reach=6 * a[-1 - adj_x] ** 0.5)
        return self.graph.operator("BATCH_MATMUL", [x, y], [output], adj_x=adj_x, adj_y=adj_y)

    def pool(self, name, x, size, stride=1, padding="SAME"):
        window, options = self._window(x, size, stride, 1, padding)
        options |= dict(zip(("filter_height", "filter_width"), window.size))
        return self.moved(
            name, [x], (self.shape(x)[0], *window.output, self.shape(x)[3]), **options
        )

    def elementwise(self, name, *inputs, **options):
        return self.computed(name, inputs, np.broadcast_shapes(*map(self.shape, inputs)), **options)

    def reduce(self, name, x, *axes):
        shape = [1 if axis in axes else size for axis, size in enumerate(self.shape(x))]
        make = self.computed if name in ("MEAN", "SUM") else self.moved
        return make(name, [x, constant(list(axes))], shape, keep_dims=True)

    def arg_max(self, x, axis, name="ARG_MAX"):
        shape = np.delete(self.shape(x), axis)
        return self.graph.operator(
            name, [x, constant(axis)], [tensor(shape, "int64")], output_type="INT64"
        )

    def softmax(self, x, name="SOFTMAX", **options):
        output = tensor(self.shape(x))
        if self.type != "float32":
            limits = np.iinfo(self.type)
            quantization = (1 / 256, limits.min) if name == "SOFTMAX" else (1 / 16, limits.max)
            output = tensor(self.shape(x), self.type, *quantization)
        return self.graph.operator(name, [x], [output], **options)

    def reshape(self, x, *shape):
        return self.moved("RESHAPE", [x, constant(list(shape))], shape)

    def transpose(self, x, *axes):
        return self.moved("TRANSPOSE", [x, constant(list(axes))], np.take(self.shape(x), axes))

    def slice(self, x, *slices):
        ranges = [range(size)[part] for size, part in zip(self.shape(x), slices)]
        ends = [r.stop if r.stop >= 0 else -size - 1 for r, size in zip(ranges, self.shape(x))]
        bounds = [[r.start for r in ranges], ends, [r.step for r in ranges]]
        return self.moved("STRIDED_SLICE", [x, *map(constant, bounds)], map(len, ranges))

    def pad(self, x, *widths, name="PAD", **options):
        shape = np.add(self.shape(x), np.sum(widths, 1))
        return self.moved(name, [x, constant([*map(list, widths)])], shape, **options)

    def concatenate(self, axis, *parts):
        shape = list(self.shape(parts[0]))
        shape[axis] = sum(self.shape(part)[axis] for part in parts)
        return self.moved("CONCATENATION", parts, shape, axis=axis)

    def resize(self, name, x, height, width, **options):
        batch, *_, channels = self.shape(x)
        return self.moved(
            name, [x, constant([height, width])], (batch, height, width, channels), **options
        )

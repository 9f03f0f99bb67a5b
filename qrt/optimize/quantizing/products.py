"""Convolutions and fully connected layers, all seen as matrices that multiply rows of inputs."""

from __future__ import annotations

import hashlib
import math
from collections import Counter

import numpy as np

from qrt.backend_cpu.registry import Trait, has_trait, registrations
from qrt.cker.nn.window import Window
from qrt.graph import OMITTED, Graph, Operator, Shape, Tensor
from qrt.graph.builder import Operand
from qrt.optimize.quantizing.kernels import optional_input, weights_of


def is_product(graph: Graph, operator: Operator) -> bool:
    """With weights and a bias that are finite float32 constants."""
    if not (weights := weights_of(operator)):
        return False
    operands = (optional_input(operator, n) for n in (weights.position, weights.bias_position))
    return all(
        data is not None and data.dtype == np.float32 and data.size and np.isfinite(data).all()
        for data in (graph.tensors[at].data for at in operands if at != OMITTED)
    )


def sharing_weights(graph: Graph) -> set[int]:
    """The products whose weights another has too, as the steps of an unrolled RNN do."""
    products = {n: op for n, op in enumerate(graph.operators) if is_product(graph, op)}
    keys = {n: content_key(Product(graph, op).weights) for n, op in products.items()}
    counts = Counter(keys.values())
    return {index for index, key in keys.items() if counts[key] > 1}


def content_key(constant: Tensor) -> tuple[Shape, bytes]:
    assert constant.data is not None
    return constant.shape, hashlib.sha256(constant.data.tobytes()).digest()


class Product:
    """Each of `groups` sets of output channels reads its own `depth` values at each position."""

    def __init__(self, graph: Graph, operator: Operator) -> None:
        self.operator = operator
        known = registrations()[operator.name]
        assert known.weights
        self._positions = known.data_input, known.weights.position, known.weights.bias_position
        self.input, weights, bias = (optional_input(operator, n) for n in self._positions)
        self.weights = graph.tensors[weights]
        self.is_depthwise = operator.name == "DEPTHWISE_CONV_2D"
        self.channel_axis = known.weights.channel_axis
        self.channels = self.weights.shape[self.channel_axis]
        self.depth = self.weights.size // self.channels
        self._slides = operator.name in ("CONV_2D", "DEPTHWISE_CONV_2D")
        # A transposed convolution scatters its inputs instead.
        self.has_rows = self._slides or has_trait(operator, Trait.MATMUL)
        self.groups = 1
        if self._slides:
            input_shape = graph.tensors[self.input].shape
            width = 1 if self.is_depthwise else self.weights.shape[3]
            self.groups = max(input_shape[-1] // width, 1) if input_shape else 1
        data = None if bias == OMITTED else graph.tensors[bias].data
        self.bias = np.zeros(self.channels, np.float32) if data is None else data.ravel()
        self.bias_name = f"{self.weights.name}/bias" if data is None else graph.tensors[bias].name

    def operands(self, x: Operand, weights: Operand, bias: Operand) -> list[Operand]:
        """The operator's inputs, with these in their places."""
        inputs: dict[int, Operand] = dict(enumerate(self.operator.inputs))
        inputs.update(zip(self._positions, (x, weights, bias)))
        return [inputs.get(position) for position in range(max(inputs) + 1)]

    def matrix(self) -> np.ndarray:
        """The weights as [groups, channels of a group, depth]."""
        assert self.weights.data is not None
        by_channel = np.moveaxis(self.weights.data, self.channel_axis, 0)
        return np.ascontiguousarray(by_channel.reshape(self.groups, -1, self.depth))

    def from_matrix(self, matrix: np.ndarray) -> np.ndarray:
        others = np.delete(self.weights.shape, self.channel_axis)
        by_channel = matrix.reshape(self.channels, *others)
        return np.ascontiguousarray(np.moveaxis(by_channel, 0, self.channel_axis))

    def rows(self, x: np.ndarray, count: int, seed: int) -> np.ndarray:
        """What up to `count` positions of the output read, as [groups, positions, depth].

        The same seed and shape give the same positions.
        """
        random = np.random.default_rng(seed)

        def chosen(positions: int) -> np.ndarray:
            return np.sort(random.choice(positions, min(count, positions), replace=False))

        if not self._slides:
            rows = x.reshape(-1, self.depth)
            return rows[chosen(len(rows))][None]
        window = self._window(x)
        space = (len(x), *window.output)
        batch, *outputs = np.unravel_index(chosen(math.prod(space)), space)
        row, column = (
            outputs[axis][:, None] * window.stride[axis]
            + np.arange(window.size[axis]) * window.dilation[axis]
            - window.padding[axis]
            for axis in (0, 1)
        )
        inside_row, inside_column = row.clip(0, x.shape[1] - 1), column.clip(0, x.shape[2] - 1)
        patches = x[batch[:, None, None], inside_row[:, :, None], inside_column[:, None, :]]
        patches[(row != inside_row)[:, :, None] | (column != inside_column)[:, None, :]] = 0
        cells = math.prod(window.size)
        grouped = patches.reshape(len(batch), cells, self.groups, self.depth // cells)
        return grouped.transpose(2, 0, 1, 3).reshape(self.groups, len(batch), self.depth)

    def _window(self, x: np.ndarray) -> Window:
        options = self.operator.options
        return Window.over(
            x.shape[1:3],
            self.weights.shape[1:3],
            [options[f"stride_{axis}"] for axis in "hw"],
            [options[f"dilation_{axis}_factor"] for axis in "hw"],
            same=options["padding"] == "SAME",
        )

"""The internal operators of training graphs. Their options hold their kernels' Params.

No file can hold one, so they take their operands' shapes on trust from the gradient rules.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import FLOAT, INTERNAL, Configure, operator
from qrt.cker.eltwise import eltwise_backward
from qrt.cker.lrn import lrn_backward
from qrt.cker.nn import backward
from qrt.cker.recurrent.training import recurrence, recurrence_backward
from qrt.cker.softmax import log_softmax_backward, softmax_backward
from qrt.graph import Shape


def _internal(name: str) -> Callable[[Configure], Configure]:
    def register(configure: Configure) -> Configure:
        def checked(node: Node) -> Layer:
            if node.operator.is_custom:
                raise node.unsupported("an internal operator in a file")
            return configure(node)

        return operator(INTERNAL + name, FLOAT)(checked)

    return register


def _layer(node: Node, kernel: Callable[..., Any], *shapes: Shape) -> Layer:
    return Layer(kernel, shapes, node.options["params"], range(len(node.inputs)))


def _windowed(node: Node, kernel: Callable[..., Any], shape: Shape, depth: int = 1) -> Layer:
    """Each value of input 1, the result's gradient, meets `depth` values in each of its cells."""
    cells = math.prod(node.options["params"].window.size)
    return replace(_layer(node, kernel, shape), multiply_adds=node.input(1).size * cells * depth)


def _like_its_input(kernel: Callable[..., Any], node: Node) -> Layer:
    return _layer(node, kernel, node.input().shape)


for _kernel in eltwise_backward, softmax_backward, log_softmax_backward, lrn_backward:
    _internal(_kernel.__name__)(partial(_like_its_input, _kernel))


@_internal("conv_backward_weights")
def configure_conv_backward_weights(node: Node) -> Layer:
    channels, filters = (node.input(at, rank=4).shape[-1] for at in (0, 1))
    shape = (filters, *node.options["params"].window.size, channels)
    return _windowed(node, backward.conv_backward_weights, shape, channels)


@_internal("depthwise_backward_weights")
def configure_depthwise_backward_weights(node: Node) -> Layer:
    shape = (1, *node.options["params"].window.size, node.input(rank=4).shape[-1])
    return _windowed(node, backward.depthwise_backward_weights, shape)


@_internal("depthwise_backward_data")
def configure_depthwise_backward_data(node: Node) -> Layer:
    batch, *_, channels = node.input(1, rank=4).shape
    shape = (batch, *node.options["params"].space, channels)
    return _windowed(node, backward.depthwise_backward_data, shape)


@_internal("max_pool_backward")
def configure_max_pool_backward(node: Node) -> Layer:
    return _windowed(node, backward.max_pool_backward, node.input(rank=4).shape)


@_internal("recurrence")
def configure_recurrence(node: Node) -> Layer:
    steps, batch, _ = node.input(rank=3).shape
    return _layer(node, recurrence, (steps, batch, node.input(1, rank=2).shape[1]))


@_internal("recurrence_backward")
def configure_recurrence_backward(node: Node) -> Layer:
    shapes = [tensor.shape for tensor in node.inputs[:-1] if tensor]
    return _layer(node, recurrence_backward, *shapes)

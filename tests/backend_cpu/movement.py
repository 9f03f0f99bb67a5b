"""One-line cases for the operators that move data.

An input is a Tensor, an array to feed, or plain Python values to store as a constant. Outputs are
like the first Tensor or array unless `out` says otherwise, and the file gives them no shape.
"""

from dataclasses import replace

import numpy as np
import pytest

import qrt
from qrt.graph import Tensor
from tests.kit import (
    GraphBuilder,
    assert_matches_peer,
    constant,
    model_of,
    random_array,
    tensor,
)

TYPES = ("float32", "uint8", "int8", "int16", "int32", "int64")


def typed(shape, type):
    """Quantized where the type usually is."""
    zero_points = {"uint8": 131, "int8": -7, "int16": 0}
    return (
        tensor(shape, type, 0.5, zero_points[type]) if type in zero_points else tensor(shape, type)
    )


def i32(*values):
    return np.array(values, np.int32)


def strings(*values):
    return np.array(values, object)


def build(name, *inputs, out=1, body=None, **options):
    """The model, and what to feed it. `body` is a second graph."""
    tensors, fed = [], []
    for item in inputs:
        if isinstance(item, np.ndarray):
            fed.append(item)
            item = tensor(item.shape, "string" if item.dtype == object else item.dtype)
        elif not isinstance(item, Tensor):
            item = constant(item)
        elif item.data is None:
            fed.append(random_array(item.shape, item.dtype, len(fed)))
        tensors.append(item)
    if isinstance(out, int):
        like = next((item for item in tensors if item.data is None), tensors[0])
        out = [replace(like, shape=(), data=None)] * out
    out = out if isinstance(out, list) else [out]
    graph = GraphBuilder()
    graph.operator(
        name, tensors, [typed((), t) if isinstance(t, str) else t for t in out], **options
    )
    return model_of(graph.build(*graph.operators[0].outputs), *[body] if body else []), fed


def check(*arguments, reference=True, **options):
    """The peers list a few operators only among their optimized kernels."""
    model, fed = build(*arguments, **options)
    assert_matches_peer(model, *fed, reference=reference)


def run(*arguments, **options):
    model, fed = build(*arguments, **options)
    outputs = qrt.Executor(model).run(*fed)
    return [outputs[at].tolist() for at in range(len(outputs))]


def refuses(message, *arguments, **options):
    with pytest.raises(qrt.Error, match=message):
        run(*arguments, **options)

"""Short ways to describe tensors, graphs and models."""

from dataclasses import replace

import numpy as np

from qrt.format.schema import CIRCLE, DTYPES
from qrt.format.writer import write_model
from qrt.graph import Model, Operator, Quantization, Signature, Sparsity, Tensor, builder

# The peers run every feature under any version of an operator that they have.
OLDEST_VERSIONS = {"BROADCAST_TO": 2}


def tensor(shape, type="float32", scale=None, zero_point=0, *, axis=0, name="", signature=None):
    """`type` is the format's name or a dtype. A -1 in `signature` frees that dimension."""
    type = type if isinstance(type, str) else np.dtype(type).name
    quantization = None
    if scale is not None:
        scales = np.array(scale, np.float32).ravel()
        quantization = Quantization(scales, np.full(scales.shape, zero_point, np.int64), axis)
    shape = tuple(map(int, shape))
    return Tensor(name, shape, type, np.dtype(DTYPES[type]), quantization, None, signature)


def variable(*args, **kwargs):
    """A tensor of state, as recurrent operators have. Takes the arguments of `tensor`."""
    return replace(tensor(*args, **kwargs), is_variable=True)


def constant(array, scale=None, zero_point=0, axis=0, *, type=None, name=""):
    """Plain Python numbers become int32 or float32. `type` can ask for "int4" and the like."""
    data = np.asarray(array)
    if data.dtype.kind in "OSU":
        texts = [text.encode() if isinstance(text, str) else text for text in data.ravel().tolist()]
        data, type = np.array(texts, object).reshape(data.shape), "string"
    elif not isinstance(array, (np.ndarray, np.generic)):
        type = type or {"i": "int32", "f": "float32"}.get(data.dtype.kind)
    described = tensor(data.shape, type or data.dtype, scale, zero_point, axis=axis, name=name)
    return replace(described, data=data.astype(described.dtype))


def blockwise(array, scales, block_size, type="int4"):
    """Weights with a float16 scale for each `block_size` values along the last axis."""
    weights = constant(array, type=type)
    scales = np.asarray(scales, np.float16).astype(np.float32).reshape(*weights.shape[:-1], -1)
    zero_points = np.zeros(scales.shape, np.int64)
    return replace(weights, quantization=Quantization(scales, zero_points, 0, block_size))


def sparse(dense, block=None):
    """The same constant, stored without its zeros, or without its zero blocks of shape `block`."""
    rank = len(dense.shape)
    block = block or (1,) * rank
    split = [n for extent, size in zip(dense.shape, block) for n in (extent // size, size)]
    kept = (dense.data != 0).reshape(split).any(axis=tuple(range(1, 2 * rank, 2)))
    rows = kept.reshape(-1, kept.shape[-1])
    compressed = np.cumsum([0, *rows.sum(axis=1)]), np.nonzero(rows)[1]
    blocked = tuple(axis for axis in range(rank) if block[axis] > 1)
    levels = (*kept.shape[:-1], compressed, *(block[axis] for axis in blocked))
    return replace(dense, sparsity=Sparsity(tuple(range(len(levels))), blocked, levels))


class GraphBuilder(builder.GraphBuilder):
    """qrt's builder, with shortcuts.

    graph = GraphBuilder()
    y = graph.operator("ADD", [tensor((4,)), constant([1.0])], [tensor((4,))])
    model = graph.model(y)  # or model_of(graph.build(y), another_graph)
    """

    def operator(self, name, inputs, outputs, /, *, intermediates=(), **options):
        """Returns the output's index, or a tuple if there is not just one.

        An input that is a Tensor, but neither constant nor variable, becomes a graph input.
        A `name` that is no builtin makes a custom operator: its options become a flexbuffer map,
        unless `custom_options` gives the bytes.
        """
        inputs = tuple(self.input(item) if _is_fed(item) else self.add(item) for item in inputs)
        outputs = tuple(map(self.add, [outputs] if isinstance(outputs, Tensor) else outputs))
        intermediates = tuple(map(self.add, intermediates))
        is_custom = name not in CIRCLE.operators.values()
        version = OLDEST_VERSIONS.get(name, 1)
        self.operators.append(
            Operator(name, inputs, outputs, options, intermediates, is_custom, version)
        )
        return outputs[0] if len(outputs) == 1 else outputs

    def model(self, *outputs):
        return model_of(self.build(*outputs))


def _is_fed(item):
    return isinstance(item, Tensor) and item.data is None and not item.is_variable


def model_of(*graphs, signatures=None, metadata=None, **layout):
    """A file's bytes. A signature is a Signature, or a graph's index to use its tensors' names."""

    def signature(index):
        graph = graphs[index]
        sides = graph.inputs, graph.outputs
        return Signature(index, *({graph.tensors[at].name: at for at in side} for side in sides))

    signatures = {
        key: signature(value) if isinstance(value, int) else value
        for key, value in (signatures or {}).items()
    }
    return write_model(Model(graphs, signatures, metadata=metadata or {}), **layout)


def one_operator(name, inputs, outputs, /, **options):
    """A file's bytes. Takes the arguments of `GraphBuilder.operator`."""
    graph = GraphBuilder()
    graph.operator(name, inputs, outputs, **options)
    return graph.model(*graph.operators[0].outputs)

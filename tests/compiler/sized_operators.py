"""Random models of one operator, or of a few that fuse, whose sizes change from run to run."""

import functools
from dataclasses import replace

import numpy as np

from qrt.backend_cpu.layer import Context
from qrt.backend_cpu.registry import registrations
from qrt.cker.nn.backward import BackwardParams
from qrt.cker.nn.window import Window
from qrt.cker.recurrent.training import RecurrenceParams
from qrt.format import load
from qrt.graph import Model
from qrt.optimize.training.gradients import gradients
from qrt.optimize.training.trace import Trace
from tests.compiler.networks import ACTIVATIONS, Network
from tests.compiler.test_random_graphs import grow
from tests.kit import constant, random_array, tensor
from tests.kit.examples import examples

RUNS = 3
NARROW, WIDE = (1, 1, 2, 3, 5), (1, 2, 3, 4, 8, 15, 16, 17, 33, 70)
TYPES = ("float32", "uint8", "int8", "int16", "int32", "int64", "bool", "complex64")
_EMPTY_SHARE = 0.05


class Size(int):
    """As a number it is its value in the first run, which is never 0."""

    def __new__(cls, by_run):
        size = super().__new__(cls, by_run[0])
        size.by_run = by_run
        return size


def in_run(sizes, run):
    return tuple(n.by_run[run] if isinstance(n, Size) else n for n in sizes)


class Case(Network):
    """A Network that knows each input's shape in every run."""

    def __init__(self, type, seed):
        super().__init__(type, seed)
        self.sizes, self.bounds = {}, {}

    def size(self, options=NARROW):
        by_run = self.rng.choice(options, RUNS if self.rng.random() < 0.7 else 1).tolist()
        by_run = (by_run * RUNS)[:RUNS]
        if self.rng.random() < _EMPTY_SHARE:
            by_run[-1] = 0
        return Size(by_run)

    def any_shape(self, rank=None):
        rank = self.choose(1, 2, 2, 3, 3, 4, 5) if rank is None else rank
        wide = self.rng.integers(max(rank, 1), size=2) if rank < 4 else [self.rng.integers(rank)]
        return [self.size(WIDE if axis in wide else NARROW) for axis in range(rank)]

    def broadcasting(self, shape):
        """A shape that broadcasts to this one."""
        kept = shape[self.choose(0, 0, self.rng.integers(len(shape) + 1)) :]
        return [self.choose(size, size, size, 1) for size in kept]

    def input(self, *shape):
        x = super().input(*shape)
        self.sizes[x] = shape
        return x

    def indices(self, shape, *bounds):
        """Each is below its bound. Several bounds take turns along the last axis."""
        x = self.graph.input(tensor(shape, self.choose("int32", "int64")))
        self.sizes[x], self.bounds[x] = shape, bounds
        return x

    def array(self, x, run, dtype):
        shape = in_run(self.sizes[x], run)
        if x not in self.bounds:
            return random_array(shape, dtype, self.rng)
        return self.rng.integers(0, np.maximum(in_run(self.bounds[x], run), 1), shape).astype(dtype)

    def loaded(self, *outputs):
        return load(self.model(*outputs))

    def window(self):
        size, stride = self.choose(1, 2, 3, 3, (1, 3), (3, 1), 5), self.choose(1, 1, 2, (2, 1))
        return {"size": size, "stride": stride, "padding": self.choose("SAME", "SAME", "VALID")}

    def images(self, channels):
        sides = (self.size(self.choose(NARROW, (5, 6, 7, 9, 17))) for _ in range(2))
        return self.input(self.size((1, 1, 2, 3)), *sides, channels)


def example(case, name):
    """The operator's own example. Sizes that are equal there stay so, or become a broadcast."""
    model = load(examples(case.type)[name]())
    graph, resized = model.graphs[0], {}
    change = case.choose("nothing", *["shapes", "sizes"] * 3)
    for x in graph.inputs:
        shape = graph.tensors[x].shape
        if change == "nothing" or not shape:
            case.sizes[x] = shape
        elif change == "shapes":
            new = resized.setdefault(shape, case.any_shape(case.choose(len(shape), None)))
            case.sizes[x] = case.choose(new, new, case.broadcasting(new))
        else:
            by_axis = zip(range(-len(shape), 0), shape)
            options = (
                (axis, n, case.choose(n, case.size(), case.size(WIDE))) for axis, n in by_axis
            )
            case.sizes[x] = [resized.setdefault((axis, n), new) for axis, n, new in options]
        if graph.tensors[x].type in ("int32", "int64") and case.rng.random() < 0.7:
            case.bounds[x] = (case.choose(1, 2, 3),)
    return model


def batch_matmul(case):
    adj_x, adj_y = case.choose(False, True), case.choose(False, True)
    batch = [case.size() for _ in range(case.choose(0, 1, 1, 2))]
    rows, depth, columns = (case.size(WIDE) for _ in range(3))
    x = case.input(*case.broadcasting(batch), *((depth, rows) if adj_x else (rows, depth)))
    shape = (*case.broadcasting(batch), *((columns, depth) if adj_y else (depth, columns)))
    if case.is_hybrid:
        y = case.graph.input(tensor(shape, "int8", 0.01))
        case.sizes[y] = shape
    else:
        y = case.input(*shape)
    return case.loaded(case.matmul(x, y, adj_x, adj_y))


def fully_connected(case):
    x = case.input(*case.any_shape(case.choose(1, 1, 2)), case.choose(*WIDE, 64))
    activation = case.choose(*ACTIVATIONS)
    return case.loaded(case.dense(x, case.choose(*WIDE), fused_activation_function=activation))


def convolution(case):
    groups, dilation = case.choose(1, 1, 1, 2), case.choose(1, 1, 2)
    x, filters = case.images(groups * case.choose(1, 2, 3, 16, 17)), groups * case.choose(*WIDE)
    return case.loaded(case.conv(x, filters, dilation=dilation, groups=groups, **case.window()))


def large_convolution(case):
    """Winograd's kernel takes these."""
    sides = (case.size((8, 9, 14, 21)) for _ in range(2))
    x = case.input(case.size((1, 2)), *sides, case.choose(16, 24, 64))
    return case.loaded(case.conv(x, case.choose(16, 40, 64), size=3))


def depthwise_convolution(case):
    x, multiplier = case.images(case.choose(*WIDE)), case.choose(1, 1, 2, 3)
    window = case.window() | {"dilation": case.choose(1, 1, 2)}
    return case.loaded(case.depthwise(x, multiplier=multiplier, **window))


def transposed_convolution(case):
    x = case.input(*(case.choose(*NARROW) for _ in range(3)), case.choose(*WIDE))
    size, stride, padding = case.choose(1, 2, 3), case.choose(1, 2), case.choose("SAME", "VALID")
    return case.loaded(case.transpose_conv(x, case.choose(1, 3, 17), size, stride, padding))


def pool(case):
    name = case.choose("MAX_POOL_2D", "AVERAGE_POOL_2D")
    return case.loaded(case.pool(name, case.images(case.size(WIDE)), **case.window()))


def resize(case):
    name, sides = case.choose("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), NARROW + WIDE[:5]
    mode = case.choose({}, {"align_corners": True}, {"half_pixel_centers": True})
    x = case.images(case.size(WIDE))
    return case.loaded(case.resize(name, x, case.choose(*sides), case.choose(*sides), **mode))


def reduction(case):
    x = case.input(*(shape := case.any_shape()))
    axes = sorted({*case.rng.integers(len(shape), size=case.choose(1, 1, 2, 3)).tolist()})
    name = case.choose("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "ARG_MAX", "ARG_MIN")
    return case.loaded(
        case.arg_max(x, axes[0], name) if "ARG" in name else case.reduce(name, x, *axes)
    )


def rows_plus_their_means(case):
    """Of enough rows to run in bands."""
    x = case.input(case.choose(1, 2), case.size((1, 70, 130)), case.size((1, 190, 260)))
    return case.loaded(case.elementwise("ADD", x, case.reduce("MEAN", x, 2)))


def attention(case):
    heads, (rows, keys) = case.size(), (case.size((*WIDE, 190)) for _ in range(2))
    depth, columns = case.size(WIDE), case.size(WIDE)
    keys_last, values_last = case.choose(False, True), case.choose(False, True)
    k = case.input(case.choose(heads, 1), *((depth, keys) if keys_last else (keys, depth)))
    v = case.input(case.choose(heads, 1), *((columns, keys) if values_last else (keys, columns)))
    scores = case.matmul(case.input(heads, rows, depth), k, adj_y=not keys_last)
    if case.rng.random() < 0.5:
        scores = case.elementwise("ADD", scores, case.input(*case.broadcasting([rows, keys])))
    return case.loaded(case.matmul(case.softmax(scores, beta=0.3), v, adj_y=values_last))


def gated_delta(case):
    batch, tokens, key_heads = case.size(), case.size(), case.choose(1, 2)
    heads, key_size, value_size = key_heads * case.choose(1, 3), *(case.choose(*WIDE) for _ in "kv")
    keys, gates = (batch, key_heads, tokens, key_size), (batch, heads, tokens)
    shapes = keys, keys, (*gates, value_size), gates, gates, (batch, heads, key_size, value_size)
    inputs = [case.input(*shape) for shape in shapes]
    inputs[1] = case.graph.operator("L2_NORMALIZATION", [inputs[1]], tensor(keys))
    outputs = case.graph.operator("gated_delta_update", inputs, [tensor(()), tensor(())])
    return case.loaded(*case.choose(outputs, outputs, outputs[:1], outputs[1:]))


def concatenation(case):
    shape = case.any_shape()
    axis = int(case.rng.integers(len(shape)))
    first = case.input(*shape)
    parts = [first]
    for _ in range(case.choose(1, 2)):
        own = (*shape[:axis], case.size(), *shape[axis + 1 :])
        parts.append(case.graph.input(replace(case.graph.tensors[first], shape=own, name="")))
        case.sizes[parts[-1]] = own
    return case.loaded(case.concatenate(axis, *parts))


def padding(case):
    x = case.input(*(shape := case.any_shape()))
    widths = case.rng.choice([0, 0, 1, 2], (len(shape), 2)).tolist()
    mode = case.choose(None, None, "REFLECT", "SYMMETRIC")
    return case.loaded(
        case.pad(x, *widths, **({"name": "MIRROR_PAD", "mode": mode} if mode else {}))
    )


def gather(case):
    x = case.input(*(shape := case.any_shape()))
    axis = int(case.rng.integers(len(shape)))
    picks = [case.size() for _ in range(case.choose(0, 1, 2))]
    if case.rng.random() < 0.3:
        indices = case.indices((*picks, axis + 1), *shape[: axis + 1])
        return case.loaded(case.moved("GATHER_ND", [x, indices], ()))
    batch = int(case.rng.integers(axis + 1))
    indices = case.indices((*shape[:batch], *picks), shape[axis])
    return case.loaded(case.moved("GATHER", [x, indices], (), axis=axis, batch_dims=batch))


def update(case):
    x = case.input(*(shape := case.any_shape()))
    own = [case.choose(1, size) for size in shape]
    part = case.graph.input(replace(case.graph.tensors[x], shape=own, name=""))
    case.sizes[part] = own
    start = case.indices((len(shape),), *shape)
    return case.loaded(case.moved("DYNAMIC_UPDATE_SLICE", [x, part, start], shape))


def scatter(case):
    rows, updates, width = case.choose(*WIDE), case.size(WIDE), case.choose(*WIDE)
    values, indices = case.input(updates, width), case.indices((updates, 1), rows)
    index_type = case.graph.tensors[indices].type
    inputs = [indices, values, constant([rows, width], type=index_type)]
    return case.loaded(case.moved("SCATTER_ND", inputs, (), like=1))


def network(case):
    tensors = [case.images(case.choose(1, 3, 16))]
    for _ in range(case.choose(2, 3, 4)):
        tensors.append(grow(case, tensors[-1], tensors))
    return case.loaded(tensors[-1])


def pruned_fully_connected(case):
    weights = random_array((130, 128), seed=case.rng) * (case.rng.random((130, 128)) < 0.05)
    inputs = [case.input(case.size(WIDE), 128), constant(weights), None]
    return case.loaded(case.computed("FULLY_CONNECTED", inputs, ()))


def backward(case):
    """The internal operators of training graphs, which have fixed shapes."""
    trace = Trace("", Context.of(Model(())))

    def fed(*shape):
        symbol = trace.input("", shape)
        case.sizes[symbol.index] = shape
        return symbol

    batch, height, width = (case.choose(*NARROW) for _ in range(3))
    channels, options = case.choose(*WIDE), ((1, 1), (2, 2), (3, 1), (3, 3))
    window = Window.over((height, width), *(case.choose(*options) for _ in "xy"), (1, 1), same=True)
    name = case.choose(
        "conv_backward_weights",
        "depthwise_backward_weights",
        "depthwise_backward_data",
        "max_pool_backward",
        "recurrence",
    )
    if name == "recurrence":
        operands = fed(height, batch, 4 * width), fed(4 * width, width)
        hidden = trace.internal(name, RecurrenceParams(None), *operands, None, None)
        return Model((trace.build(hidden, *gradients(hidden, fed(*hidden.shape), operands)),))
    first = (1, *window.size) if name.endswith("data") else (batch, height, width)
    operands = fed(*first, channels), fed(batch, *window.output, channels)
    result = trace.internal(name, BackwardParams(window, (height, width)), *operands)
    return Model((trace.build(result),))


_REAL = ("float32", "float32", "int8", "int8", "uint8", "int16")
_PRODUCTS = (*_REAL, "hybrid")

FAMILIES = {
    batch_matmul: ("float32", "int8", "int16", "hybrid"),
    fully_connected: _PRODUCTS,
    convolution: _PRODUCTS,
    large_convolution: _PRODUCTS,
    depthwise_convolution: _PRODUCTS,
    transposed_convolution: _PRODUCTS,
    attention: ("float32", "float32", "int8"),
    backward: ("float32",),
    gated_delta: ("float32",),
    pruned_fully_connected: ("float32",),
    scatter: ("float32", "int8"),
    **dict.fromkeys(
        (
            pool,
            resize,
            reduction,
            rows_plus_their_means,
            concatenation,
            padding,
            gather,
            update,
            network,
        ),
        _REAL,
    ),
}
"""With their types: operators whose options matter, or whose sizes depend on each other."""


@functools.cache
def kinds():
    """By name, a function from a Case to its model, and the types to choose from."""
    found = {make.__name__: (make, types) for make, types in FAMILIES.items()}
    for name in examples("float32"):
        accepts = registrations()[name].accepts
        if types := [*filter(accepts, TYPES)] or [*filter(accepts, ("uint32", "uint64"))]:
            found[name] = functools.partial(example, name=name), types
    return found

"""Shapes that change from run to run, or depend on values, on one plan and between guard pages."""

import numpy as np
import pytest

import qrt
from qrt.bundle.spaces import Space
from qrt.runtime import background
from tests.compiler.harness import assert_native_on, guard_pages, recorded_plans
from tests.compiler.networks import ACTIVATIONS, Network
from tests.kit import GraphBuilder, constant, random_array, tensor
from tests.kit.recurrent import lstm

pytest.importorskip("llvmlite")

EXACT_PLANS = 2  # before the first with live extents


def inputs_of(type, *shapes):
    dtype = "float32" if type == "hybrid" else type
    return [[random_array(shape, dtype, seed)] for seed, shape in enumerate(shapes)]


def _grow(net, x):
    """One more layer that works on any image of at least one pixel."""
    window = {"size": net.choose(1, 2, 3, 3, (1, 3)), "stride": net.choose(1, 1, 2)}
    channels, activation = net.choose(3, 8, 16, 20, 40), net.choose(*ACTIVATIONS)
    widths = (0, 0), *net.rng.integers(0, 3, (2, 2)).tolist(), (0, net.choose(0, 2))

    def reversed_along(axis):
        return net.moved("REVERSE_V2", [x, constant([axis])], net.shape(x))

    return net.choose(
        *[lambda: net.conv(x, channels, activation=activation, **window)] * 3,
        *[lambda: net.depthwise(x, activation=activation, **window)] * 2,
        lambda: net.conv(net.pad(x, (0, 0), (1, 1), (1, 1), (0, 0)), channels, 3, padding="VALID"),
        lambda: net.pool(net.choose("MAX_POOL_2D", "AVERAGE_POOL_2D"), x, **window),
        lambda: net.elementwise(net.choose("ADD", "MUL"), x, net.elementwise("TANH", x)),
        lambda: net.elementwise("SUB", x, net.reduce("MEAN", x, *net.choose((1, 2), (1,), (2,)))),
        lambda: net.elementwise("SUB", x, net.reduce("REDUCE_MAX", x, net.choose(1, 2, 3))),
        lambda: net.concatenate(net.choose(1, 2, 3), x, reversed_along(net.choose(1, 2))),
        lambda: net.dense(x, channels),
        lambda: net.pad(x, *widths),
        lambda: net.transpose(x, 0, 2, 1, 3),
        lambda: net.softmax(x, beta=1.0),
    )()


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("seed", range(6))
def test_random_network_on_changing_images(seed):
    assert_random_network(seed)


def assert_random_network(seed):
    net = Network(("int8", "float32", "uint8")[seed % 3], seed)
    x = net.input(1, 9, 9, channels := net.choose(3, 16))
    for _ in range(net.rng.integers(2, 5)):
        x = _grow(net, x)
    sizes = (9, 9), (12, 5), (16, 15), (1, 1), (2, 16), (13, 3), (7, 8)
    runs = inputs_of(net.type, *((1, *size, channels) for size in sizes))
    assert assert_native_on(net.model(x), runs, 1e-4) == EXACT_PLANS + 1


@pytest.mark.usefixtures("isa")
def test_winograd_takes_nothing_from_beyond_the_images():
    net = Network("float32")
    model = net.model(net.conv(net.conv(net.input(1, 30, 30, 16), 32, 3), 16, 3, padding="VALID"))
    sizes = (30, 30), (31, 29), (32, 32), (3, 3), (9, 17), (22, 6)
    assert_native_on(model, inputs_of("float32", *((1, *size, 16) for size in sizes)), 1e-4)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("type", ["float32", "int8", "hybrid"])
def test_attention_over_a_changing_length(type):
    net = Network(type)
    x = net.input(1, 2, 5, 12)
    keys, values = net.dense(x, 12), net.dense(x, 20)
    scores = net.softmax(net.matmul(x, keys, adj_y=True), beta=1.0)
    model = net.model(net.matmul(scores, values), net.arg_max(scores, 3))
    runs = inputs_of(type, *((1, 2, length, 12) for length in (5, 9, 64, 1, 2, 17, 33, 47)))
    assert assert_native_on(model, runs, 0.02 if type == "hybrid" else 1e-4) == EXACT_PLANS + 1


@pytest.mark.parametrize("source", ["SPLIT_V", "UNPACK", "a value"])
def test_a_clip_is_cut_into_frames_by_a_length_that_the_graph_takes_apart(source):
    """As `tf.signal.frame` does it."""
    graph, scalar, one = GraphBuilder(), tensor((), "int32"), tensor((1,), "int32")
    x = graph.input(tensor((1, 400)))
    shape = graph.operator("SHAPE", [x], tensor((2,), "int32"))
    if source == "SPLIT_V":
        operands = [shape, constant([1, 1, 0]), constant(0)]
        length = graph.operator("SPLIT_V", operands, [one] * 3, num_splits=3)[1]
    elif source == "UNPACK":
        length = graph.operator("UNPACK", [shape], [scalar] * 2, num=2)[1]
    else:
        length = graph.operator("REDUCE_MAX", [shape, constant([0])], scalar)
    count = graph.operator("FLOOR_DIV", [length, constant([80])], one)
    end = graph.operator("MUL", [count, constant([0, 80])], tensor((2,), "int32"))
    bounds = constant([0, 0]), end, constant([1, 1])
    whole = graph.operator("STRIDED_SLICE", [x, *bounds], tensor((1, 400)), end_mask=1)
    sizes = graph.operator("CONCATENATION", [count, constant([80])], tensor((2,), "int32"))
    model = graph.model(graph.operator("RESHAPE", [whole, sizes], tensor((5, 80))))
    runs = inputs_of("float32", *((1, length) for length in (400, 300, 512, 81, 333)))
    assert assert_native_on(model, runs) == EXACT_PLANS + 1


def computed_shape(net, x, factors, first=0):
    """Some of the sizes of x, each times a factor, as a converter writes it."""
    graph, sizes = net.graph, tensor((len(factors),), "int32")
    shape = graph.operator("SHAPE", [x], tensor((4,), "int32"))
    some = graph.operator("SLICE", [shape, constant([first]), constant([len(factors)])], sizes)
    return graph.operator("MUL", [some, constant(factors)], sizes)


def images(type, channels):
    sizes = (9, 9), (12, 5), (16, 15), (3, 3), (4, 16), (13, 3)
    return inputs_of(type, *((1, *size, channels) for size in sizes))


@pytest.mark.parametrize("type", ["float32", "int8", "uint8"])
def test_resizing_from_and_to_changing_sizes(type):
    net = Network(type)
    x, outputs = net.input(1, 9, 9, 3), []
    for name in "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR":
        for size, how in (
            (constant([7, 1]), {"align_corners": True}),
            (computed_shape(net, x, [3, 2], 1), {"align_corners": True}),
            (constant([5, 11]), {"half_pixel_centers": True}),
            (computed_shape(net, x, [2, 3], 1), {}),
        ):
            outputs.append(net.moved(name, [x, size], (1, 1, 1, 3), **how))
    assert assert_native_on(net.model(*outputs), images(type, 3)) == EXACT_PLANS + 1


@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_transposed_convolution_to_a_computed_size(size):
    net = Network("float32")
    x, weights = net.input(1, 9, 9, 4), constant(random_array((8, size, size, 4)))
    operands = [computed_shape(net, x, [1, 2, 2, 2]), weights, x]
    options = {"padding": "SAME", "stride_h": 2, "stride_w": 2}
    y = net.graph.operator("TRANSPOSE_CONV", operands, tensor((1, 18, 18, 8)), **options)
    assert assert_native_on(net.model(y), images("float32", 4)) == EXACT_PLANS + 1


@pytest.mark.parametrize("mode", ["REFLECT", "SYMMETRIC"])
def test_mirrored_borders_of_changing_images(mode):
    net = Network("int8")
    widths = constant([[0, 0], [2, 1], [1, 2], [0, 1]])
    y = net.moved("MIRROR_PAD", [net.input(1, 9, 9, 3), widths], (1, 12, 12, 4), mode=mode)
    assert assert_native_on(net.model(y), images("int8", 3)) == EXACT_PLANS + 1


def test_a_dilated_layer_as_blocks_of_a_changing_length():
    net = Network("float32")
    x, block = net.input(1, 8, 5), constant([2])
    x = net.moved("SPACE_TO_BATCH_ND", [x, block, constant([[3, 1]])], (2, 6, 5))
    y = net.moved("BATCH_TO_SPACE_ND", [net.dense(x, 3), block, constant([[1, 2]])], (1, 9, 3))
    runs = inputs_of("float32", *((1, length, 5) for length in (8, 10, 30, 2, 16)))
    assert assert_native_on(net.model(x, y), runs) == EXACT_PLANS + 1


def test_heads_are_split_and_merged_by_computed_shapes():
    net = Network("float32")
    x, graph = net.input(1, 5, 8), net.graph
    shape = graph.operator("SHAPE", [x], tensor((3,), "int32"))
    length = graph.operator("GATHER", [shape, constant(1)], tensor((), "int32"))

    def reshaped(x, *sizes):
        parts = [constant(size) if size else length for size in sizes]
        packed = graph.operator(
            "PACK", parts, tensor((len(parts),), "int32"), values_count=len(parts)
        )
        return net.moved("RESHAPE", [x, packed], [size or 5 for size in sizes])

    heads = net.transpose(reshaped(x, 1, 0, 2, 4), 0, 2, 1, 3)
    merged = reshaped(net.transpose(net.softmax(heads, beta=1.0), 0, 2, 1, 3), 1, 0, 8)
    model = net.model(merged, net.reshape(heads, -1), shape)
    runs = inputs_of("float32", *((1, length, 8) for length in (5, 6, 30, 1, 19)))
    assert assert_native_on(model, runs) == EXACT_PLANS + 1


@pytest.mark.parametrize("type", ["float32", "int8"])
def test_a_fused_lstm_over_a_changing_length(type):
    model = lstm(type, "")
    shape = list(qrt.Executor(model).inputs[0].shape)
    runs = inputs_of(type, *((length, *shape[1:]) for length in (3, 4, 16, 1, 9)))
    assert assert_native_on(model, runs, 1e-4) == EXACT_PLANS + 1


def test_buckets_double_and_a_steady_shape_gets_an_exact_plan():
    net = Network("float32")
    executor = qrt.Executor(net.model(net.dense(net.input(1, 3, 4), 2)))
    with recorded_plans() as plans:
        for length in range(1, 600):
            assert executor.run(np.ones((1, length, 4), "f"))[0].shape == (1, length, 2)
        growing = len(plans)
        for _ in range(200):
            executor.run(np.ones((1, 77, 4), "f"))
            for compile in background.running():
                compile.join()
    assert growing <= EXACT_PLANS + 9
    assert [plan.manifest.inputs[0].slots for plan in plans[growing:]] == [()]


def arena_bytes(model, runs):
    """Of the largest plan that a series of input shapes needs, and the number of plans."""
    with recorded_plans() as plans:
        executor = qrt.Executor(model, threads=1)
        for shapes in runs:
            executor.run(*(np.ones(shape, "f") for shape in shapes))
    arenas = (x for plan in plans for x in plan.manifest.regions if x.space is Space.ARENA)
    return max(region.nbytes for region in arenas), len(plans)


def convolved():
    net = Network("float32")
    return net.model(net.conv(net.conv(net.input(1, 4, 4, 3), 16, size=3), 2, size=3))


def outer_product():
    net = Network("float32")
    return net.model(net.matmul(net.input(2, 3, 4), net.input(2, 5, 4), adj_y=True))


@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        (convolved, lambda height, width: [(1, height, width, 3)]),
        (outer_product, lambda rows, columns: [(2, 2 * rows, 4), (2, 2 * columns, 4)]),
    ],
)
@pytest.mark.parametrize(
    "sizes", [[(64, 2100), (2100, 64), (300, 400), (2000, 64)], [(60, 70), (90, 80), (1050, 1060)]]
)
def test_a_bucket_takes_little_more_memory_than_its_largest_input(model, shapes, sizes):
    runs = [shapes(*pair) for pair in sizes]
    alone = max(arena_bytes(model(), [run])[0] for run in runs)
    assert arena_bytes(model(), runs)[0] < max(3 * alone, 40 << 20)


def test_small_wide_and_tall_pictures_share_one_bucket():
    sizes = (8, 200), (200, 8), (30, 40), (190, 9), (9, 190)
    assert arena_bytes(convolved(), [[(1, *size, 3)] for size in sizes])[1] == EXACT_PLANS + 1


def test_wide_and_tall_pictures_that_alternate_keep_their_buckets():
    sizes = [size for n in range(2000, 2005) for size in ((n, 64), (64, n))]
    assert arena_bytes(convolved(), [[(1, *size, 3)] for size in sizes])[1] == EXACT_PLANS + 2


def test_a_shape_that_the_model_cannot_take_is_refused_from_a_bucket_too():
    net = Network("float32")
    executor = qrt.Executor(net.model(net.reshape(net.input(4), -1, 2)))
    for length in 4, 6, 16, 10:
        assert executor.run(np.ones(length, "f"))[0].shape == (length // 2, 2)
    with pytest.raises(qrt.InputError, match=r"cannot take \[7\]"):
        executor.run(np.ones(7, "f"))


def selected_rows():
    """The rows whose first value is positive, and things made of them."""
    net = Network("float32")
    x, graph = net.input(40, 6), net.graph
    first = net.reshape(net.slice(x, np.s_[:], np.s_[:1]), -1)
    keep = graph.operator("GREATER", [first, constant(0.0)], tensor((40,), "bool"))
    where = graph.operator("WHERE", [keep], tensor((1, 1), "int64"))
    rows = graph.operator("GATHER_ND", [x, where], tensor((1, 6)))
    scores = net.softmax(net.dense(rows, 20), beta=1.0)
    outputs = where, scores, net.reduce("SUM", rows, 0), net.concatenate(0, rows, x, rows)
    put_back = graph.operator("SCATTER_ND", [where, rows, constant([40, 6])], tensor((40, 6)))
    return net.model(*outputs, put_back)


@pytest.mark.usefixtures("isa")
def test_operators_after_where_stay_native_down_to_no_rows():
    x = random_array((40, 6))
    runs = [[np.where(np.arange(40)[:, None] < count, abs(x), -abs(x))] for count in (0, 1, 17, 40)]
    assert assert_native_on(selected_rows(), [*runs, [x]]) == 1


def test_sums_over_as_many_segments_as_there_are_distinct_ids():
    graph, ids = GraphBuilder(), tensor((12,), "int32")
    distinct, segments = graph.operator("UNIQUE", [tensor((12,), "int32")], [ids, ids])
    count = graph.operator("SHAPE", [distinct], tensor((1,), "int32"))
    operands = [tensor((12, 19)), segments, count]
    model = graph.model(graph.operator("UNSORTED_SEGMENT_SUM", operands, tensor((1, 19))))
    runs = [[np.arange(12, dtype="i") % n, random_array((12, 19))] for n in (1, 5, 12)]
    assert assert_native_on(model, runs) == 1


def segment_sum():
    graph = GraphBuilder()
    operands = [tensor((1, 19), signature=(-1, 19)), tensor((1,), "int32", signature=(-1,))]
    return graph.model(graph.operator("SEGMENT_SUM", operands, tensor((1, 19))))


def test_sums_over_as_many_segments_as_the_last_id_says():
    ids = [[0, 0, 2], [1] * 4, [0, 1, 1, 3, 3], [0], [2, 2], [0, 5, 2000]]
    runs = [[random_array((len(own), 19)), np.array(own, np.int32)] for own in ids]
    assert_native_on(segment_sum(), runs)


@pytest.mark.parametrize("ids", [[0, 2**31 - 1, 1], [-1, 0, 1], [0, 1, -1], [0, 1, -5]])
def test_computed_segment_ids_must_ascend_from_zero(ids):
    with guard_pages(False), pytest.raises(qrt.ModelError, match="must be sorted"):
        qrt.Executor(segment_sum()).run(random_array((3, 19)), ids)


def counting():
    graph = GraphBuilder()
    bounds = [tensor((), "int32"), tensor((), "int32"), constant(3)]
    numbers = graph.operator("RANGE", bounds, tensor((1,), "int32"))
    return graph.model(graph.operator("MUL", [numbers, numbers], tensor((1,), "int32")))


def test_a_range_that_outgrows_its_guessed_capacity_gets_more_room():
    runs = [[np.int32(start), np.int32(end)] for start, end in ((0, 9), (5, 5), (-7, 5000), (2, 3))]
    assert assert_native_on(counting(), runs) == 2


@pytest.mark.parametrize("step", [2.0, 0.5])
def test_a_range_of_floats_up_to_a_computed_length(step):
    graph = GraphBuilder()
    limit = graph.operator("CAST", [tensor((), "int32")], tensor(()))
    model = graph.model(
        graph.operator("RANGE", [constant(1.0), limit, constant(step)], tensor((1,)))
    )
    assert_native_on(model, [[np.int32(end)] for end in (1, 8, 9)], 0, falls_back=step < 1)
    assert qrt.Executor(model).run(6)[0].tolist() == np.arange(1, 6, step).tolist()


def test_a_pool_over_changing_channels():
    net = Network("float32")
    model = net.model(net.pool("MAX_POOL_2D", net.input(1, 4, 4, 3), size=3, stride=1))
    runs = inputs_of("float32", *((1, 4, 4, channels) for channels in (3, 4, 9, 2)))
    assert_native_on(model, runs, falls_back=True)


def test_a_failed_guard_gives_the_kernels_own_error():
    executor = qrt.Executor(counting())
    with pytest.raises(qrt.ModelError, match="do not lead from 4 to 1"):
        executor.run(4, 1)
    assert executor.run(1, 5)[0].tolist() == [1, 16]


def sliced(name, **options):
    graph = GraphBuilder()
    bounds = [tensor((2,), "int32"), tensor((2,), "int32")]
    strides = [constant([options.pop("stride"), 1])] if name == "STRIDED_SLICE" else []
    part = graph.operator(name, [tensor((9, 20)), *bounds, *strides], tensor((1, 1)), **options)
    return graph.model(graph.operator("NEG", [part], tensor((1, 1))))


@pytest.mark.parametrize("stride", [1, 2, -1])
def test_any_computed_subscript_agrees_with_numpy(stride):
    rng, x = np.random.default_rng(0), random_array((9, 20))
    extremes = [[2**31 - 1, 0], [-(2**31), 2**31 - 1]]
    bounds = [*rng.integers(0, 25, (20, 2, 2)), *rng.integers(-25, 25, (8, 2, 2)), extremes]
    runs = [[x, *np.int32(ends)] for ends in bounds]
    assert assert_native_on(sliced("STRIDED_SLICE", stride=stride), runs[:20]) == 1
    assert_native_on(sliced("STRIDED_SLICE", stride=stride), runs, falls_back=True)


@pytest.mark.parametrize(
    ("begin", "size"),
    [([9, 0], [1, 1]), ([-1, 0], [1, 1]), ([0, 0], [1, 21]), ([2**31 - 1, 0], [2, 1])],
)
def test_a_computed_slice_cannot_leave_its_tensor(begin, size):
    model, x = sliced("SLICE"), random_array((9, 20))
    runs = [
        [x, *np.int32(ends)] for ends in ([[8, 3], [1, 17]], [[0, 0], [9, 20]], [[9, 20], [0, 0]])
    ]
    assert assert_native_on(model, runs) == 1
    with pytest.raises(qrt.Error, match="outside an axis"):
        qrt.Executor(model).run(x, begin, size)

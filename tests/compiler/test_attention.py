"""Fused attention against the NumPy kernels, and which graphs become one step."""

import numpy as np
import pytest

import qrt
from tests.compiler.harness import assert_native, assert_native_on, kinds_of_steps, recorded_plans
from tests.compiler.networks import Network
from tests.kit import GraphBuilder, assert_same, constant, random_array, random_inputs, tensor
from tests.kit.platforms import needs_jit

pytestmark = needs_jit

MASKED = np.float32(-0.7) * np.finfo(np.float32).max


class Graph(GraphBuilder):
    """Operators that work out their own shapes. Their type is that of their last tensor."""

    def shape(self, x):
        return self.tensors[x].shape

    def fed(self, *shape, type="float32"):
        return self.input(tensor(shape, type))

    def call(self, name, inputs, shape, **options):
        return self.operator(name, inputs, [tensor(shape)], **options)

    def each(self, name, *operands, **options):
        operands = [self.add(constant(x)) if isinstance(x, float) else x for x in operands]
        shape = np.broadcast_shapes(*map(self.shape, operands))
        return self.call(name, operands, shape, **options)

    def reshape(self, x, *shape):
        return self.call("RESHAPE", [x, constant(shape)], shape)

    def transpose(self, x, *axes):
        return self.call("TRANSPOSE", [x, constant(axes)], [self.shape(x)[at] for at in axes])

    def product(self, x, y, adj_x=False, adj_y=False):
        a, b = self.shape(x), self.shape(y)
        shape = (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2 + adj_x], b[-1 - adj_y])
        return self.call("BATCH_MATMUL", [x, y], shape, adj_x=adj_x, adj_y=adj_y)

    def softmax(self, x, beta=1.0):
        return self.call("SOFTMAX", [x], self.shape(x), beta=beta)


def attention(rows, keys, depth=8, columns=8, *, logits=None, beta=1.0, turned=(False, False)):
    """Two heads. `turned` says whether the keys and the values are stored with the key last."""
    g = Graph()
    q = g.fed(2, rows, depth)
    k, v = (
        g.fed(2, size, keys) if is_turned else g.fed(2, keys, size)
        for size, is_turned in zip((depth, columns), turned)
    )
    scores = g.product(q, k, adj_y=not turned[0])
    probabilities = g.softmax(logits(g, scores) if logits else scores, beta)
    return g.model(g.product(probabilities, v, adj_y=turned[1]))


def masked(g, scores):
    return g.each("ADD", scores, g.fed(*g.shape(scores)[1:]))


def assert_fused(model, *inputs):
    assert_native(model, *inputs)
    steps = kinds_of_steps(model, *inputs)
    assert steps.count("Attention") == 1 and "Matmul" not in steps
    return steps


def window(rows, keys, first, width):
    """Row n sees `width` keys from first + n on."""
    age = np.arange(keys) - np.arange(rows)[:, None] - first
    return (age >= 0) & (age < width)


@pytest.mark.parametrize(
    ("rows", "keys", "depth", "columns", "turned"),
    [
        (1, 2, 1, 1, (False, False)),
        (3, 67, 17, 33, (False, True)),
        (2, 49, 32, 19, (True, False)),
        (16, 48, 3, 5, (True, True)),
        (67, 97, 17, 19, (False, False)),
        (17, 388, 5, 7, (False, False)),
        (1, 37, 16, 64, (True, False)),
        (2, 35, 4, 9, (False, True)),
        (8, 21, 20, 70, (False, False)),
    ],
)
def test_edges_of_tiles_in_every_layout(vector_width, rows, keys, depth, columns, turned):
    model = attention(rows, keys, depth, columns, logits=masked, turned=turned)
    mask = np.where(window(rows, keys, keys // 3 - rows // 8, keys - 3), 0, MASKED)
    assert_fused(model, *random_inputs(model)[:3], mask.astype(np.float32))


@pytest.mark.parametrize("turned", [False, True])
def test_a_few_rows_read_int8_keys_and_values_as_they_are(vector_width, turned):
    g = Graph()
    shape = (2, 19, 37) if turned else (2, 37, 19)
    k, v = (g.call("DEQUANTIZE", [tensor(shape, "int8", scale)], shape) for scale in (0.01, 0.03))
    probabilities = g.softmax(g.product(g.fed(2, 3, 19), k, adj_y=not turned))
    assert assert_fused(g.model(g.product(probabilities, v, adj_y=turned))) == ["Attention"]


LOGITS = {
    "scaled": lambda g, x: g.each("MUL", 0.3, x),
    "negated": lambda g, x: g.each("MUL", x, -2.0),
    "masked and scaled": lambda g, x: g.each("MUL", masked(g, x), 0.3),
    "capped": lambda g, x: g.each("MUL", g.each("TANH", g.each("DIV", x, 2.0)), 2.0),
    "biased and masked": lambda g, x: masked(g, g.each("ADD", x, g.fed(*g.shape(x)))),
    "padded": lambda g, x: g.each("ADD", g.fed(1, g.shape(x)[-1]), x),
    "selected": lambda g, x: g.each("SELECT_V2", g.fed(*g.shape(x), type="bool"), x, -1e30),
    "used twice": lambda g, x: g.each("MUL", x, g.each("LOGISTIC", x)),
}


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("logits", LOGITS)
def test_any_elementwise_function_of_the_scores(rows, logits):
    assert_fused(attention(rows, 21, logits=LOGITS[logits], beta=0.7))


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize("hidden", [MASKED, -np.inf, -1e9, "select"])
def test_keys_that_no_row_sees_are_never_read(rows, hidden):
    def selected(g, x):
        return g.each("SELECT_V2", g.fed(rows, 200, type="bool"), x, -np.inf)

    model = attention(rows, 200, logits=selected if hidden == "select" else masked)
    visible = window(rows, 200, 55, 60)
    mask = visible if hidden == "select" else np.where(visible, 0, hidden).astype(np.float32)
    q, k, v, _ = random_inputs(model)
    (expected,) = qrt.Executor(model, jit=False).run(q, k, v, mask)
    for cache in k, v:
        cache[:, ~visible.any(0)] = np.nan
    assert_same(qrt.Executor(model).run(q, k, v, mask)[0], expected, 1e-5)


@pytest.mark.parametrize("keys", [100, 400])  # 400 are several chunks on any instruction set
@pytest.mark.parametrize("rows", [3, 20])
def test_a_row_that_is_wholly_masked_or_nan_is_as_in_numpy(rows, keys):
    model = attention(rows, keys, logits=masked)
    mask = np.where(window(rows, keys, 0, 9), 0, MASKED).astype(np.float32)
    mask[0], mask[1], mask[2, -10] = MASKED, -np.inf, np.nan
    mask[1, 5] = np.finfo(np.float32).min
    assert_fused(model, *random_inputs(model)[:3], mask)


def test_an_activation_after_the_mask_hides_nothing():
    def rectified(g, x):
        return g.each("ADD", x, g.fed(2, 30), fused_activation_function="RELU")

    model = attention(2, 30, logits=rectified)
    mask = np.where(window(2, 30, 3, 5), 0, MASKED).astype(np.float32)
    assert_fused(model, *random_inputs(model)[:3], mask)


@pytest.mark.parametrize("rows", [1, 18])
def test_grouped_heads_read_the_cache_where_it_lies(rows):
    g = Graph()

    def repeated(cache):
        heads = g.reshape(g.transpose(cache, 0, 2, 1, 3), 1, 2, 1, 40, 16)
        shape = (1, 2, 3, 40, 16)
        return g.reshape(g.call("BROADCAST_TO", [heads, constant(shape)], shape), 6, 40, 16)

    q = g.reshape(g.transpose(g.fed(1, rows, 6, 16), 0, 2, 1, 3), 6, rows, 16)
    k = g.transpose(g.each("MUL", repeated(g.fed(1, 40, 2, 16)), 0.25), 0, 2, 1)
    probabilities = g.softmax(g.reshape(g.product(q, k), 1, 6, rows, 40))
    result = g.product(g.reshape(probabilities, 6, rows, 40), repeated(g.fed(1, 40, 2, 16)))
    assert assert_fused(g.model(g.transpose(result, 1, 0, 2))) == ["Attention"]


def test_a_mask_for_each_head_of_a_group_that_shares_its_rows():
    g = Graph()
    scores = g.reshape(g.product(g.fed(2, 3 * 17, 8), g.fed(2, 8, 20)), 2, 3, 17, 20)
    probabilities = g.softmax(g.each("ADD", scores, g.fed(17, 20)))
    assert_fused(g.model(g.product(g.reshape(probabilities, 2, 3 * 17, 20), g.fed(2, 20, 8))))


def test_both_products_transposed():
    g = Graph()
    scores = g.transpose(g.product(g.fed(2, 33, 8), g.fed(2, 8, 18)), 0, 2, 1)
    probabilities = g.transpose(g.softmax(g.each("MUL", scores, 0.5)), 0, 2, 1)
    assert_fused(g.model(g.product(g.fed(2, 5, 33), probabilities)))


def test_a_softmax_along_the_rows_is_no_attention():
    g = Graph()
    probabilities = g.softmax(g.product(g.fed(2, 20, 8), g.fed(2, 8, 20)))
    model = g.model(g.product(probabilities, g.fed(2, 20, 8), adj_x=True))
    assert_native(model)
    assert "Attention" not in kinds_of_steps(model)


def test_inner_tensors_that_are_outputs():
    g = Graph()
    scores = g.product(g.fed(2, 20, 8), g.fed(2, 8, 30))
    logits = masked(g, scores)
    probabilities = g.softmax(logits)
    assert_native(g.model(g.product(probabilities, g.fed(2, 30, 8)), scores, logits, probabilities))


@pytest.mark.parametrize(
    ("rows", "keys", "depth", "numerics"), [(37, 1030, 9, "tflite"), (70, 513, 20, "onert")]
)
def test_int8_gives_the_same_bytes_by_bands(isa, rows, keys, depth, numerics):
    net = Network("int8")
    q, k, v = (net.transpose(net.input(n, 3, depth), 1, 0, 2) for n in (rows, keys, keys))
    scaled = net.elementwise("MUL", net.matmul(q, k, adj_y=True), net.constant(1))
    probabilities = net.softmax(net.elementwise("ADD", scaled, net.input(rows, keys)), beta=4.0)
    result = net.graph.operator(
        "BATCH_MATMUL", [probabilities, v], [net.fresh((3, rows, depth), reach=0.2)]
    )
    assert_native(net.model(result), numerics=numerics)
    assert "Matmul" not in kinds_of_steps(net.model(result))


@pytest.mark.parametrize("rows", ["one", "as many"])
def test_lengths_that_change_share_a_fused_plan(rows):
    model = attention(9, 9, logits=masked)
    runs = []
    for keys in (40, 50, 60, 1, 17, 80, 49):
        count = 1 if rows == "one" else keys
        shapes = (2, count, 8), (2, keys, 8), (2, keys, 8)
        mask = np.where(window(count, keys, -9, 10 + keys // 2), 0, MASKED).astype(np.float32)
        runs.append([*(random_array(shape, seed=seed) for seed, shape in enumerate(shapes)), mask])
    with recorded_plans() as plans:
        assert assert_native_on(model, runs) == 3  # two exact ones, and one for the rest
    assert all("Attention" in [step.kind for step in plan.manifest.steps] for plan in plans[-3:])


def test_int8_products_around_a_float_softmax():
    net, shape = Network("int8"), (2, 90, 200)
    g = net.graph
    scores = g.operator(
        "DEQUANTIZE", [net.matmul(net.input(2, 90, 8), net.input(2, 8, 200))], tensor(shape)
    )
    logits = g.operator("ADD", [scores, tensor((200,))], tensor(shape))
    probabilities = g.operator("SOFTMAX", [logits], tensor(shape), beta=1.0)
    weights = g.operator("QUANTIZE", [probabilities], tensor(shape, "int8", 1 / 256, -128))
    result = g.operator("BATCH_MATMUL", [weights, net.input(2, 200, 8)], net.fresh((2, 90, 8)))
    assert_native(net.model(result))
    assert "Matmul" not in kinds_of_steps(net.model(result))


def test_weights_that_change_after_the_softmax():
    g = Graph()
    weights = g.each("MUL", g.softmax(g.product(g.fed(3, 70, 8), g.fed(8, 200))), g.fed(3, 1, 1))
    model = g.model(g.product(weights, g.fed(200, 8)))
    assert_native(model)
    assert kinds_of_steps(model) == ["Bands"]


def scrambled(g, x, rng):
    """The same shape, by way of any mix of reshapes, transposes, slices and arithmetic."""
    shape = g.shape(x)
    batch, rows, keys = shape
    for _ in range(rng.integers(3)):
        inner = [(batch, 2, rows // 2, keys), (batch, rows, 2, keys // 2), (1, *shape)][
            rng.integers(3)
        ]
        axes = rng.permutation(4).tolist()
        x = g.transpose(g.reshape(x, *inner), *axes)
        if rng.integers(2):
            x = g.each("ADD", x, g.fed(*(size if rng.integers(2) else 1 for size in g.shape(x))))
        if rng.integers(4):  # Otherwise the elements stay out of their order.
            x = g.transpose(x, *np.argsort(axes).tolist())
        x = g.reshape(x, *shape)
    cut = [0, 0, 0]
    cut[rng.integers(3)] = 2 * int(rng.integers(3) == 0)
    rest = np.subtract(shape, cut).tolist()
    return g.call("SLICE", [x, constant(cut), constant(rest)], rest)


@pytest.mark.parametrize("seed", range(12))
def test_random_layouts_are_right_whether_or_not_they_fuse(seed):
    rng, g = np.random.default_rng(seed), Graph()
    rows, keys = rng.choice([6, 20, 36], 2).tolist()
    scores = g.product(g.fed(6, rows, 5), g.fed(int(rng.choice([1, 6])), 5, keys))
    weights = scrambled(g, g.softmax(scrambled(g, scores, rng)), rng)
    batch, _, keys = g.shape(weights)
    assert_native(g.model(g.product(weights, g.fed(batch, keys, 7))))

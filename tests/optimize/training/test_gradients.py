"""Each operator, through its batching rule and its gradient rules, against finite differences."""

from dataclasses import replace

import numpy as np
import pytest

import qrt
from qrt.backend_cpu.layer import Context
from qrt.format import load
from qrt.graph import Model
from qrt.optimize.training import gradients
from qrt.optimize.training.batching import RULES, Batch
from qrt.optimize.training.trace import Trace
from qrt.planning.configure import configure_graph, configure_operator
from tests.kit import constant, one_operator, tensor, variable

BATCH = 2
RNG = np.random.default_rng(0)


class X:
    """An input that differs from sample to sample."""

    def __init__(self, *shape, low=-2, high=2):
        # Distinct values, far enough apart and from the usual kinks for a difference to see none.
        count = BATCH * int(np.prod(shape))
        values = (
            low + (high - low) * (RNG.permutation(count) + RNG.uniform(0.2, 0.8, count)) / count
        )
        self.values = values.reshape(BATCH, *shape).astype(np.float32)


class W(X):
    """Weights, which all samples share."""

    def __init__(self, *shape, low=-1, high=1):
        super().__init__(*shape, low=low, high=high)
        self.values = self.values[:1]


class Given(X):
    """An input that has no gradient."""

    def __init__(self, values):
        self.values = np.asarray(values, bool if np.asarray(values).dtype == bool else np.int32)


def case(name, *inputs, outputs=1, **options):
    return pytest.param(name, inputs, outputs, options, id=name)


def window(stride=1, padding="SAME", dilation=None, **options):
    down, across = np.broadcast_to(stride, 2).tolist()
    if dilation:
        options |= {"dilation_h_factor": dilation, "dilation_w_factor": dilation}
    return {"stride_h": down, "stride_w": across, "padding": padding, **options}


def pool(name, size, stride, padding="SAME", **options):
    options |= {"filter_height": size[0], "filter_width": size[1]}
    return case(name, X(1, 5, 6, 3), **window(stride, padding, **options))


def lstm_weights(depth, cells, outputs=None, peephole=False, coupled=False):
    def gates(count, *shape):
        return [None if coupled and not gate else W(*shape) for gate in range(count)]

    return [
        *gates(4, cells, depth),
        *gates(4, cells, outputs or cells),
        *(gates(3, cells) if peephole else [None] * 3),
        *gates(4, cells),
        *[outputs and W(outputs, cells), None],
    ]


def lstm(name, x, batch=1, outputs=None, peephole=False, coupled=False, **options):
    weights = lstm_weights(2, 3, outputs, peephole, coupled)
    state = variable((batch, outputs or 3)), variable((batch, 3))
    return case(name, x, *weights, *state, **TANH, **options)


def rnn_weights():
    return W(3, 2), W(3, 3), W(3), variable((1, 3))


RELU, RELU6, TANH = ({"fused_activation_function": name} for name in ("RELU", "RELU6", "TANH"))
CONDITION = Given([[True, False, True], [False, False, True]])
POSITIVE = {"low": 0.5, "high": 3}
SIGNED = """RELU RELU_N1_TO_1 RELU_0_TO_1 ELU GELU LOGISTIC TANH EXP SQUARE SIN COS ABS NEG CAST
    FLOOR CEIL ROUND SIGN LOG_SOFTMAX L2_NORMALIZATION"""

CASES = [
    *(case(name, X(2, 5)) for name in SIGNED.split()),
    *(case(name, X(2, 5, **POSITIVE)) for name in ("LOG", "SQRT", "RSQRT")),
    *(case(name, X(3, 5, low=-8, high=8)) for name in ("RELU6", "HARD_SWISH")),
    case("GELU", X(2, 5), approximate=True),
    case("LEAKY_RELU", X(2, 5), alpha=0.2),
    case("SOFTMAX", X(1, 2, 5), beta=0.7),
    case("LOCAL_RESPONSE_NORMALIZATION", X(1, 2, 1, 7), radius=2, bias=1.5, alpha=0.3, beta=0.6),
    *(
        case(name, X(2, 1, 3), other)
        for name in ("ADD", "SUB", "MUL", "SQUARED_DIFFERENCE", "MAXIMUM", "MINIMUM", "PRELU")
        for other in (W(3), X(4, 1, low=-1.7))
    ),
    case("ADD", X(1, 2, 3), W(2, 1), **RELU),
    case("MUL", X(), W()),
    case("DIV", X(2, 3), W(3, **POSITIVE)),
    case("FLOOR_DIV", X(2, 3), W(3, **POSITIVE)),
    case("POW", X(2, 3, **POSITIVE), W(3)),
    case("ADD_N", X(3), W(3), X(3)),
    case("SELECT", CONDITION, X(3), W(3)),
    case("SELECT_V2", CONDITION, X(2, 1), W()),
    case("RESHAPE", X(1, 6), [2, 1, 3]),
    case("TRANSPOSE", X(1, 2, 3, 4), [3, 0, 2, 1]),
    case("DEPTH_TO_SPACE", X(1, 2, 1, 8), block_size=2),
    case("TILE", X(2, 3), [2, 3]),
    case("BROADCAST_TO", X(3, 1), [2, 3, 4]),
    case("SLICE", X(3, 4), [1, 1], [2, 2]),
    case("STRIDED_SLICE", X(6, 7), [1, 5], [6, 0], [2, -3]),
    case("STRIDED_SLICE", X(1, 4, 3), [0, 2], [1, 3], [1, 1], shrink_axis_mask=2),
    case("REVERSE_V2", X(2, 3), [1]),
    case("SPLIT", 1, X(2, 6), outputs=3, num_splits=3),
    case("UNPACK", X(2, 3), outputs=2, num=2, axis=0),
    case("CONCATENATION", W(1, 1, 3), X(1, 2, 3), axis=1),
    case("PACK", X(2), X(2), values_count=2, axis=1),
    case("PAD", X(1, 2, 3), [[0, 0], [1, 2], [0, 1]]),
    case("PADV2", X(2, 3), [[1, 0], [0, 2]], 1.5),
    *(
        case("MIRROR_PAD", X(3, 4), [[2, 0], [1, 3]], mode=mode)
        for mode in ("REFLECT", "SYMMETRIC")
    ),
    case("SPACE_TO_BATCH_ND", X(1, 3, 4, 2), [2, 2], [[1, 0], [0, 2]]),
    case("BATCH_TO_SPACE_ND", X(4, 2, 2, 2), [2, 2], [[1, 0], [0, 2]]),
    case("EMBEDDING_LOOKUP", Given([[3, 0, 3], [1, 3, 4]]), W(6, 3)),
    case("GATHER", W(2, 5, 3), Given([[[4, 0]], [[0, 0]]]), axis=1),
    case("GATHER", X(2, 5, 3), [4, 1, 1], axis=1),
    case("GATHER", X(2, 4), Given([[[3], [0]], [[1], [1]]]), axis=1, batch_dims=1),
    case("GATHER_ND", W(3, 4, 2), Given([[[2, 3], [0, 1]], [[0, 1], [0, 1]]])),
    case("GATHER_ND", X(3, 2), [[2], [2], [0]]),
    *(
        case(name, X(2, 3, 2), [0, -1], keep_dims=name == "SUM")
        for name in ("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
    ),
    case("CUMSUM", X(2, 4), 1, exclusive=True),
    case("RESIZE_BILINEAR", X(1, 3, 4, 2), [5, 3], half_pixel_centers=True),
    case("RESIZE_BILINEAR", X(1, 2, 2, 1), [4, 5], align_corners=True),
    case("RESIZE_NEAREST_NEIGHBOR", X(1, 3, 4, 2), [7, 2]),
    case("FULLY_CONNECTED", X(1, 2, 4), W(3, 4), W(3), keep_num_dims=True, **RELU),
    case("FULLY_CONNECTED", X(2, 4), X(3, 4), None),
    case("BATCH_MATMUL", X(2, 3, 4), W(4, 2)),
    *(
        case("BATCH_MATMUL", X(2, 1, 3, 3), X(2, 3, 3), adj_x=adj_x, adj_y=adj_y)
        for adj_x in (False, True)
        for adj_y in (False, True)
    ),
    case("CONV_2D", X(1, 4, 5, 2), W(3, 3, 3, 2), W(3), **window(**RELU)),
    case("CONV_2D", X(1, 4, 5, 2), W(3, 2, 4, 2), W(3), **window()),
    case("CONV_2D", X(1, 6, 5, 2), W(3, 3, 3, 2), W(3), **window(2)),
    case("CONV_2D", X(2, 6, 7, 2), W(3, 3, 2, 2), W(3), **window((2, 3), "VALID")),
    case("CONV_2D", X(1, 5, 4, 2), W(3, 1, 1, 2), W(3), **window(2)),
    case("CONV_2D", X(1, 6, 6, 1), W(2, 3, 2, 1), W(2), **window(2, dilation=2)),
    case("CONV_2D", X(1, 4, 4, 4), W(6, 3, 3, 2), W(6), **window(2)),
    case("CONV_2D", X(1, 3, 3, 2), W(4, 2, 2, 1), W(4), **window()),
    case("DEPTHWISE_CONV_2D", X(1, 4, 5, 3), W(1, 3, 3, 3), W(3), **window(**RELU6)),
    case("DEPTHWISE_CONV_2D", X(1, 6, 5, 2), W(1, 3, 3, 4), W(4), **window(2)),
    case("DEPTHWISE_CONV_2D", X(1, 6, 6, 2), W(1, 2, 3, 2), W(2), **window(2, "VALID", 2)),
    case("TRANSPOSE_CONV", [1, 6, 5, 3], W(3, 3, 3, 2), X(1, 3, 3, 2), W(3), **window(2)),
    case("TRANSPOSE_CONV", [1, 4, 4, 1], W(1, 2, 2, 2), X(1, 3, 3, 2), **window(1, "VALID")),
    case("CONV_3D", X(1, 4, 3, 3, 2), W(3, 2, 2, 2, 3), W(3), stride_d=2, **window()),
    case(
        "CONV_3D_TRANSPOSE",
        *([1, 4, 4, 2, 3], W(3, 2, 2, 3, 2), X(1, 2, 2, 1, 2), W(3)),
        **window(2, stride_d=2),
    ),
    *(
        pool(name, *geometry)
        for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D")
        for geometry in [((2, 2), 2, "VALID"), ((3, 3), 2), ((3, 2), 1), ((5, 6), 1, "VALID")]
    ),
    pool("MAX_POOL_2D", (2, 2), 3, **RELU),
    pool("L2_POOL_2D", (2, 2), 2),
    case("RNN", X(1, 2), *rnn_weights(), **RELU),
    case("UNIDIRECTIONAL_SEQUENCE_RNN", X(4, 1, 2), *rnn_weights(), time_major=True, **TANH),
    case(
        "BIDIRECTIONAL_SEQUENCE_RNN",
        *(X(1, 4, 2), *rnn_weights(), *rnn_weights(), None, None, None),
        outputs=2,
        **TANH,
    ),
    lstm("LSTM", X(1, 2)),
    lstm("UNIDIRECTIONAL_SEQUENCE_LSTM", X(2, 4, 2), batch=2, cell_clip=0.4),
    lstm("UNIDIRECTIONAL_SEQUENCE_LSTM", X(4, 1, 2), outputs=2, peephole=True, time_major=True),
    lstm("UNIDIRECTIONAL_SEQUENCE_LSTM", X(1, 4, 2), peephole=True, coupled=True),
    case(
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        *(X(3, 1, 2), *lstm_weights(2, 3), *lstm_weights(2, 3)),
        *[variable((1, 3)) for _ in range(4)],
        *[None] * 9,
        merge_outputs=True,
        **TANH,
    ),
]


class Case:
    def __init__(self, name, inputs, outputs, options):
        def described(item):
            if isinstance(item, W):
                return constant(item.values[0])
            if isinstance(item, X):
                return tensor(item.values.shape[1:], item.values.dtype)
            return constant(item) if isinstance(item, (list, int, float)) else item

        content = one_operator(name, [*map(described, inputs)], [tensor(())] * outputs, **options)
        self.model = load(content)
        (self.graph,) = self.model.graphs
        (self.operator,) = self.graph.operators
        pairs = zip(self.operator.inputs, inputs)
        self.values = {at: item.values for at, item in pairs if isinstance(item, X)}
        self.real = [at for at, values in self.values.items() if values.dtype == np.float32]

    def forward(self, values):
        """The original operator, run sample by sample."""
        tensors = [
            replace(own, data=values[at][0]) if at in values and own.data is not None else own
            for at, own in enumerate(self.graph.tensors)
        ]
        executor = qrt.Executor(Model((replace(self.graph, tensors=tuple(tensors)),)), jit=False)
        rows = []
        for sample in range(BATCH):
            executor.reset_state()
            rows.append(executor.run(*(values[at][sample] for at in self.graph.inputs)))
        return np.concatenate([np.ravel(part) for part in zip(*rows)])

    def traced(self):
        """A model from the values and a gradient, to the result and the real inputs' gradients."""
        context = Context.of(self.model)
        trace = Trace("", context)
        shapes = [self.graph.tensors[at].shape for at in self.graph.inputs]
        tensors = configure_graph(context, self.graph, shapes).tensors
        given = {at: trace.input(f"x{at}", x.shape, x.dtype) for at, x in self.values.items()}
        batch = Batch(trace, tensors, given)
        batch.run(self.operator, configure_operator(self.operator, tensors, context))
        first, *rest = (batch.value(at).reshape(-1) for at in self.operator.outputs)
        result = first.apply("CONCATENATION", *rest, axis=0)
        diff = trace.input("diff", result.shape)
        diffs = gradients.gradients(result, diff, [given[at] for at in self.real])
        return Model((trace.build(result, *diffs),))


@pytest.mark.parametrize(("name", "inputs", "outputs", "options"), CASES)
def test_against_finite_differences(name, inputs, outputs, options):
    """The slope along random directions, of a random sum of the results."""
    own, rng, step = Case(name, inputs, outputs, options), np.random.default_rng(1), 2**-10
    expected, executor = own.forward(own.values), qrt.Executor(own.traced(), jit=False)
    for position, at in [*enumerate(own.real)] * 2:
        direction = rng.uniform(-1, 1, own.values[at].shape).astype(np.float32)
        above, below = (
            own.forward(own.values | {at: own.values[at] + sign * step * direction}).astype(float)
            for sign in (1, -1)
        )
        is_smooth = abs(above + below - 2 * expected) < 3e-5  # or the step has crossed a kink
        diff = (rng.normal(size=expected.shape) * is_smooth).astype(np.float32)
        result, *diffs = executor.run(*own.values.values(), diff)
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)
        gradient, slope = diffs[position], np.vdot(above - below, diff) / (2 * step)
        assert gradient.shape == direction.shape and is_smooth.mean() > 0.8
        error = abs(np.vdot(gradient, direction) - slope) / (np.linalg.norm(gradient) + 1)
        assert error < 3e-3, f"input {at}"


def test_every_rule_has_a_case():
    kernels, names = set(), set()
    for own in (Case(*param.values) for param in CASES):
        context = Context.of(own.model)
        kernels.add(configure_operator(own.operator, own.graph.tensors, context).kernel)
        names.update(operator.name for operator in own.traced().graphs[0].operators)
    assert {kernel.__name__ for kernel in set(RULES) - kernels} == {"arg_extreme"}  # no gradient
    assert set(gradients.RULES) <= names


@pytest.mark.parametrize(
    ("name", "x", "options", "expected"),
    [
        ("REDUCE_PROD", [[2, 0, 3], [0, 0, 5]], {}, [[0, 6, 0], [0, 0, 0]]),
        ("REDUCE_MAX", [[2, 2, 1], [0, 1, 5]], {}, [[0.5, 0.5, 0], [0, 0, 1]]),
        (
            "MAX_POOL_2D",
            [[1, 2, 2], [3, 3, 3]],
            window(3, filter_width=3, filter_height=1),
            [[0, 1, 0], [1, 0, 0]],
        ),
    ],
)
def test_zeros_and_ties(name, x, options, expected):
    source = X(1, 1, 3, 1)
    source.values = np.float32(x).reshape(source.values.shape)
    model = Case(name, [source] if options else [source, [2]], 1, options).traced()
    _, gradient = qrt.Executor(model, jit=False).run(source.values, np.ones(BATCH, np.float32))
    assert gradient.reshape(BATCH, 3).tolist() == expected

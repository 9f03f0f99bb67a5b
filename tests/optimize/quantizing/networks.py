"""Small float networks with values that one int8 scale cannot hold, each with its samples."""

import numpy as np

from tests.kit import GraphBuilder, constant, tensor
from tests.kit.quantizing import weights

STRIDE_1 = {"stride_h": 1, "stride_w": 1, "padding": "VALID"}


class Network(GraphBuilder):
    """Each method appends one operator, and gives its result."""

    def __init__(self, *shape):
        super().__init__()
        self.x = self.input(tensor(shape, name="x"))

    def shape(self, x):
        return self.tensors[x].shape

    def apply(self, name, x, *others, shape=None, **options):
        operands = [y if isinstance(y, int) else constant(y) for y in others]
        return self.operator(name, [x, *operands], [tensor(shape or self.shape(x))], **options)

    def dense(self, x, units, activation="NONE", *, matrix=None, bias=None):
        if matrix is None:
            matrix = weights(units, self.shape(x)[-1], seed=len(self.operators)).data
        bias = np.zeros(units) if bias is None else bias
        options = {"fused_activation_function": activation, "keep_num_dims": True}
        shape = (*self.shape(x)[:-1], units)
        operands = np.float32(matrix), np.float32(bias)
        return self.apply("FULLY_CONNECTED", x, *operands, shape=shape, **options)

    def reshape(self, x, *shape):
        return self.apply("RESHAPE", x, list(shape), shape=shape)

    def mean(self, x, axis):
        shape = self.shape(x)
        return self.apply("MEAN", x, [axis], shape=shape[:axis] + shape[axis + 1 :])

    def join(self, parts):
        shape = (*self.shape(parts[0])[:-1], sum(self.shape(x)[-1] for x in parts))
        return self.apply("CONCATENATION", *parts, shape=shape, axis=-1)

    def classify(self, x, classes=4):
        return self.apply("SOFTMAX", self.dense(self.dense(x, 48, "RELU"), classes), beta=1.0)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def sensors(*, is_folded, means=(101300, 18, 0.55, 230), deviations=(800, 6, 0.15, 2)):
    """A converter may fold the normalization into the first layer."""
    net, means, deviations = Network(1, len(means)), np.float32(means), np.float32(deviations)
    if is_folded:
        matrix = weights(48, len(means)).data / deviations
        x = net.dense(net.x, 48, "RELU", matrix=matrix, bias=-matrix @ means)
    else:
        x = net.apply("DIV", net.apply("SUB", net.x, means), deviations)
    return net.model(net.classify(x)), normal(160, len(means)) * deviations + means


def regression(*, is_folded, means=(250_000, 3, 0.04), deviations=(90_000, 1, 0.01)):
    net, means, deviations = Network(1, 16), np.float32(means), np.float32(deviations)
    x = net.dense(net.x, 64, "RELU")
    if is_folded:
        matrix = weights(len(means), 64).data * deviations[:, None]
        y = net.dense(x, len(means), matrix=matrix, bias=means)
    else:
        y = net.apply("ADD", net.apply("MUL", net.dense(x, len(means)), deviations), means)
    return net.model(y), normal(160, 16)


def spectrogram(compressor, clamp="NONE"):
    """The DFT is two matrices, as in models that were converted without an FFT."""
    net, rng = Network(1, 512), np.random.default_rng(0)
    frames = net.reshape(net.x, 1, 8, 64)
    angles = 2 * np.pi * np.outer(np.arange(32), np.arange(64)) / 64
    parts = [net.dense(frames, 32, matrix=f(angles) * np.hanning(64)) for f in (np.cos, np.sin)]
    power = net.apply("ADD", *(net.apply("MUL", part, part) for part in parts))
    bands = net.dense(power, 16, clamp, matrix=np.eye(16).repeat(2, 1), bias=np.full(16, 1e-6))
    if compressor == "LOG":
        features = net.apply("MUL", net.apply("LOG", bands), 0.2)
    else:
        features = net.apply("POW", bands, 0.1)
    logits = net.dense(net.mean(net.dense(features, 64, "RELU"), 1), 4)
    loudness, pitch = 10 ** rng.uniform(-3, 0, (160, 1)), rng.uniform(0.2, 3, (160, 1))
    return net.model(logits), np.float32(loudness * np.sin(pitch * np.arange(512)))


def transformer():
    """One channel of its residual stream is hundreds of times as large as the rest."""
    net = Network(1, 8, 32)
    outlier = np.float32([400] + [0] * 31)
    x = net.dense(net.x, 32, bias=outlier)
    quiet = net.apply("SUB", x, outlier)
    query, key, value = (net.dense(quiet, 32) for _ in range(3))
    scores = net.apply("BATCH_MATMUL", query, key, shape=(1, 8, 8), adj_y=True)
    attended = net.apply(
        "BATCH_MATMUL", net.apply("SOFTMAX", scores, beta=1.0), value, shape=(1, 8, 32)
    )
    x = net.apply("SUB", net.apply("ADD", x, attended), outlier)
    return net.model(net.mean(net.dense(net.dense(x, 64, "RELU"), 32), 1)), normal(160, 8, 32)


def loud_and_quiet():
    """No end is to blame: every layer's values are as loud as the input."""
    net = Network(1, 64)
    y = net.dense(net.dense(net.dense(net.x, 64, "RELU"), 64, "RELU"), 32)
    return net.model(y), normal(160, 64) * np.float32(10 ** -np.linspace(0, 2.5, 160))[::-1, None]


def unsure_when_quiet():
    """Its top class is always the same, but rounding erases how sure it is of a quiet input."""
    net = Network(1, 64)
    x = net.apply("L2_NORMALIZATION", net.dense(net.dense(net.x, 64, "RELU6"), 64, "RELU6"))
    gain = net.apply("ABS", net.dense(x, 1, matrix=24 * weights(1, 64).data))
    y = net.apply("SOFTMAX", net.dense(gain, 2, matrix=[[1], [0]], bias=[0.3, 0]), beta=1.0)
    return net.model(y), normal(160, 64) * np.float32([[1]] + [[1e-3]] * 7).repeat(20, 0)


def unrolled_rnn():
    """As PyTorch's are converted. Its units are unlike in size, which invites equalizing."""
    net = Network(1, 128)
    matrix = weights(128, 128).data * np.geomspace(3, 0.03, 128)[:, None]
    state = net.x
    for _ in range(8):
        state = net.dense(state, 128, "RELU", matrix=matrix, bias=np.full(128, 0.1))
    return net.model(state), normal(40, 128)


def detector(*, unit, has_objects=True):
    """YOLOv8's output for pictures of 64 pixels: each bright cell of a grid is a box."""
    net, levels, rng = Network(1, 64, 64, 3), [], np.random.default_rng(0)
    for stride in 8, 16, 32:
        side = 64 // stride
        window = {"filter_height": stride, "filter_width": stride, "padding": "VALID"}
        window |= {"stride_h": stride, "stride_w": stride}
        cells = net.apply("AVERAGE_POOL_2D", net.x, shape=(1, side, side, 3), **window)
        cells = net.reshape(cells, 1, side**2, 3)
        offsets = net.dense(cells, 4, matrix=weights(4, 3).data / 8)
        logits = net.dense(cells, 2, matrix=12 * np.eye(2, 3), bias=[-9, -9])
        anchors = [(x + 0.5, y + 0.5, 1, 1) for y in range(side) for x in range(side)]
        boxes = net.apply("MUL", net.apply("ADD", offsets, np.float32(anchors)), stride * unit / 64)
        levels.append(net.join([boxes, net.apply("LOGISTIC", logits)]))
    table = net.apply("CONCATENATION", *levels, shape=(1, 84, 6), axis=1)
    model = net.model(net.apply("TRANSPOSE", table, [0, 2, 1], shape=(1, 6, 84)))
    pictures = rng.uniform(0, 0.2, (40, 64, 64, 3)).astype(np.float32)
    for picture in pictures if has_objects else ():
        for colour, (y, x) in enumerate(rng.integers(0, 8, (2, 2)) * 8):
            picture[y : y + 8, x : x + 8, colour] = rng.uniform(0.78, 1)
    return model, pictures


def ssd():
    net, rng = Network(1, 32, 32, 3), np.random.default_rng(0)
    window = {"filter_height": 8, "filter_width": 8, "stride_h": 8, "stride_w": 8}
    cells = net.apply("AVERAGE_POOL_2D", net.x, shape=(1, 4, 4, 3), padding="VALID", **window)
    cells = net.reshape(cells, 1, 16, 3)
    scores = net.apply("LOGISTIC", net.dense(cells, 3, matrix=12 * np.eye(3), bias=[-9] * 3))
    anchors = np.float32([((y + 0.5) / 4, (x + 0.5) / 4, 0.25, 0.25) for y, x in np.ndindex(4, 4)])
    outputs = net.operator(
        "TFLite_Detection_PostProcess",
        [net.dense(cells, 4), scores, constant(anchors)],
        [tensor(shape) for shape in ((1, 8, 4), (1, 8), (1, 8), (1,))],
        **{"max_detections": 8, "max_classes_per_detection": 1, "num_classes": 2},
        **{"nms_score_threshold": 0.0, "nms_iou_threshold": 0.5},
        **{"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0},
    )
    pictures = rng.uniform(0, 0.2, (40, 32, 32, 3)).astype(np.float32)
    for picture in pictures:
        y, x = rng.integers(0, 4, 2) * 8
        picture[y : y + 8, x : x + 8, 1] = rng.uniform(0.85, 1)
    return net.model(*outputs), pictures


def classifier(*, has_softmax):
    """On pictures of noise, its logits hardly move."""
    net = Network(1, 16, 16, 3)
    kernel, bias = weights(16, 3, 3, 3).data, np.zeros(16, np.float32)
    options = STRIDE_1 | {"fused_activation_function": "RELU"}
    x = net.apply("CONV_2D", net.x, kernel, bias, shape=(1, 14, 14, 16), **options)
    y = net.dense(net.mean(net.reshape(x, 1, 196, 16), 1), 10)
    return net.model(net.apply("SOFTMAX", y, beta=1.0) if has_softmax else y), normal(40, 16, 16, 3)


def depthwise_on_unlike_channels():
    """As in a MobileNet, the depthwise weights make up for the sizes of the channels."""
    net, sizes = Network(1, 8, 8, 16), np.geomspace(1, 1000, 128, dtype=np.float32)
    bias = np.zeros(128, np.float32)
    expanding = weights(128, 1, 1, 16).data * sizes.reshape(-1, 1, 1, 1)
    x = net.apply("CONV_2D", net.x, expanding, bias, shape=(1, 8, 8, 128), **STRIDE_1)
    options = STRIDE_1 | {"shape": (1, 6, 6, 128), "depth_multiplier": 1}
    x = net.apply("DEPTHWISE_CONV_2D", x, normal(1, 3, 3, 128) / sizes, bias, **options)
    return net.model(net.reshape(x, 1, 6 * 6 * 128)), normal(16, 8, 8, 16)


def measurements_from_a_picture():
    net = Network(1, 4, 4, 3)
    x = net.dense(net.reshape(net.x, 1, 48), 64, "RELU")
    y = net.dense(x, 3, matrix=weights(3, 64).data * np.float32([[500], [1], [0.01]]))
    return net.model(y), normal(160, 4, 4, 3)


def one_fragile_layer():
    """Two layers in its middle nearly cancel, which no rounding of their weights survives."""
    net, large = Network(1, 64), 1e4 * weights(64, 64).data
    x = net.dense(net.x, 64, "RELU")
    first, second = (net.dense(x, 64, matrix=large + weights(64, 64, seed=n).data) for n in (1, 2))
    y = net.dense(net.apply("RELU", net.apply("SUB", first, second)), 32)
    return net.model(y), normal(40, 64)


def cancelling():
    """Its answer is the small difference of two large sums, which any rounded weight drowns."""
    net, large = Network(1, 64), 1e4 * weights(32, 64).data
    first, second = (
        net.dense(net.x, 32, matrix=large + weights(32, 64, seed=n).data) for n in (1, 2)
    )
    return net.model(net.apply("SUB", first, second)), normal(40, 64)

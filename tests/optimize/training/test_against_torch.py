"""Whole models, over several steps, against PyTorch's autograd and optimizers."""

import numpy as np
import pytest

import qrt
from qrt.format import load
from tests.optimize.training.models import encoder, mobilenet, pictures, sentences

torch = pytest.importorskip("torch")
F = torch.nn.functional


def convolve(options, x, weights, bias, *, groups):
    stride, borders = options["stride_h"], []
    for size, taps in zip(x.shape[1:3], weights.shape[2:]):
        total = max((-(-size // stride) - 1) * stride + taps - size, 0)
        borders[:0] = total // 2, total - total // 2
    y = F.conv2d(F.pad(x.permute(0, 3, 1, 2), borders), weights, bias, stride, groups=groups)
    clamp = {"RELU": F.relu, "RELU6": F.relu6}.get(options["fused_activation_function"])
    return (clamp(y) if clamp else y).permute(0, 2, 3, 1)


OPERATORS = {
    "CONV_2D": lambda o, x, w, b: convolve(o, x, w.permute(0, 3, 1, 2), b, groups=1),
    "DEPTHWISE_CONV_2D": lambda o, x, w, b: convolve(o, x, w.permute(3, 0, 1, 2), b, groups=len(b)),
    "FULLY_CONNECTED": lambda o, x, w, b: F.linear(x, w, b),
    "BATCH_MATMUL": lambda o, x, y: x @ (y.mT if o["adj_y"] else y),
    "AVERAGE_POOL_2D": lambda o, x: x.mean((1, 2), keepdim=True),
    "MEAN": lambda o, x, axes: x.mean(axes.tolist(), keepdim=True),
    "SOFTMAX": lambda o, x: (x * o["beta"]).softmax(-1),
    "GATHER": lambda o, table, ids: table[ids],
    "RESHAPE": lambda o, x, shape: x.reshape(shape.tolist()),
    "TRANSPOSE": lambda o, x, axes: x.permute(axes.tolist()),
    "ADD": lambda o, a, b: a + b,
    "SUB": lambda o, a, b: a - b,
    "MUL": lambda o, a, b: a * b,
    "SQUARE": lambda o, x: x * x,
    "RSQRT": lambda o, x: x.rsqrt(),
    "GELU": lambda o, x: F.gelu(x),
    "HARD_SWISH": lambda o, x: F.hardswish(x),
}


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize(("make", "data"), [(mobilenet, pictures), (encoder, sentences)])
def test_the_same_losses(make, data, optimizer):
    graph = load(make()).graphs[0]
    constants = {
        at: torch.tensor(x.data, requires_grad=x.type == "float32" and x.size > 1)
        for at, x in enumerate(graph.tensors)
        if x.data is not None
    }

    def logits(*sample):
        values = constants | {at: torch.tensor(x[None]) for at, x in zip(graph.inputs, sample)}
        for op in graph.operators:
            values[op.outputs[0]] = OPERATORS[op.name](op.options, *map(values.get, op.inputs))
        return values[graph.outputs[0]].log() if make is mobilenet else values[graph.outputs[0]]

    weights = [x for x in constants.values() if x.requires_grad]
    options = {"weight_decay": 0.1} | ({"momentum": 0.9} if optimizer == "sgd" else {})
    theirs = {"sgd": torch.optim.SGD, "adam": torch.optim.AdamW}[optimizer](
        weights, 0.01, **options
    )
    ours = qrt.Trainer(make(), optimizer=optimizer, learning_rate=0.01, trainable="all", **options)
    for seed in range(8):
        x, classes = data(6, seed)
        rows = [logits(*sample) for sample in zip(*(x if isinstance(x, list) else [x]))]
        loss = F.cross_entropy(torch.cat(rows), torch.tensor(classes.astype(np.int64)))
        theirs.zero_grad()
        loss.backward()
        theirs.step()
        assert ours.step(x, classes) == pytest.approx(loss.item(), rel=1e-4)

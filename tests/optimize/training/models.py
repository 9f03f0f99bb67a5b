"""Small models of the kinds that users train."""

import wave

import numpy as np

from tests.compiler.networks import Network
from tests.kit import constant, tensor

TOKENS, WORDS, CLASSES = 6, 11, 3
RATE, TONES = 8000, {"high": 3000, "low": 200}


def mobilenet():
    """A stem, inverted residuals with a squeeze and excitation, and a convolution for a head."""
    net = Network("float32")
    x = net.conv(net.input(1, 12, 12, 3), 8, 3, stride=2, activation="RELU6")
    wide = net.depthwise(net.conv(x, 16, activation="RELU6"), activation="RELU6")
    x = net.elementwise("ADD", x, net.conv(wide, 8))
    x = net.elementwise("HARD_SWISH", net.depthwise(x, stride=2))
    gate = net.conv(net.reduce("MEAN", x, 1, 2), 8, activation="RELU")
    x = net.pool("AVERAGE_POOL_2D", net.elementwise("MUL", x, gate), 3, padding="VALID")
    return net.model(net.softmax(net.reshape(net.conv(x, CLASSES), 1, CLASSES), beta=1.0))


def classifier(type):
    """Two layers, in any of the types that `Network` has."""
    net = Network(type)
    x = net.reduce("MEAN", net.conv(net.input(1, 12, 12, 3), 16, 3, stride=2), 1, 2)
    logits = net.reshape(net.conv(x, CLASSES), 1, CLASSES)
    if type == "int16":
        return net.model(
            net.graph.operator("SOFTMAX", [logits], [tensor((1, 3), type, 2**-15)], beta=1.0)
        )
    return net.model(net.softmax(logits, beta=1.0))


def encoder(classes=CLASSES):
    """A transformer on token numbers and a mask, whose shapes have a batch of one built in."""
    net, width, heads = Network("float32"), 8, 2
    ids, mask = net.graph.input(tensor((1, TOKENS), "int32", name="ids")), net.input(1, TOKENS)

    def layer_norm(x):
        centred = net.elementwise("SUB", x, net.reduce("MEAN", x, 2))
        variance = net.reduce("MEAN", net.elementwise("SQUARE", centred), 2)
        scale = net.elementwise("RSQRT", net.elementwise("ADD", variance, number(1e-5)))
        scaled = net.elementwise("MUL", net.elementwise("MUL", centred, scale), net.constant(width))
        return net.elementwise("ADD", scaled, net.constant(width))

    def number(value):
        return net.graph.add(constant(value))

    def by_head(x):
        split = net.reshape(net.dense(x, width), TOKENS, heads, width // heads)
        return net.transpose(split, 1, 0, 2)

    x = net.computed("GATHER", [net.constant(WORDS, width), ids], (1, TOKENS, width))
    x = layer_norm(net.elementwise("ADD", x, net.constant(1, TOKENS, width)))
    scores = net.matmul(by_head(x), by_head(x), adj_y=True)
    scores = net.elementwise("ADD", scores, net.elementwise("MUL", mask, number(-1e9)))
    mixed = net.transpose(net.matmul(net.softmax(scores, beta=0.5), by_head(x)), 1, 0, 2)
    x = net.elementwise("ADD", x, net.dense(net.reshape(mixed, 1, TOKENS, width), width))
    hidden = net.elementwise("GELU", net.dense(layer_norm(x), 2 * width))
    x = net.elementwise("ADD", x, net.dense(hidden, width))
    if classes:
        x = net.dense(net.reshape(net.reduce("MEAN", x, 1), 1, width), classes)
    return net.model(x)


def listener(length, *, pools=True):
    """On a waveform with no batch axis, whose length None leaves free.

    Unless it pools, it scores each frame of 20 samples, as YAMNet does.
    """
    net = Network("float32")
    x = net.graph.input(tensor((length or 1,), signature=(length or -1,)))
    frames = net.graph.operator("RESHAPE", [x, constant([-1, 20])], [tensor((1, 20))])
    x = net.elementwise("ABS", net.dense(frames, 32))
    return net.model(net.softmax(net.dense(net.reduce("MEAN", x, 0) if pools else x, 4), beta=1.0))


def pictures(count, seed=0):
    """With their classes: the channel that is the brightest."""
    rng = np.random.default_rng(seed)
    classes = rng.permutation(count) % CLASSES
    x = rng.uniform(-1, 0, (count, 12, 12, 3)) + 2 * np.eye(CLASSES)[classes][:, None, None]
    return x.astype(np.float32), classes


def write_sound(path, signal, rate=RATE):
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((20000 * signal).astype("<i2").tobytes())


def write_tones(folder, lengths, rate=RATE, silence=0):
    for name, hertz in TONES.items():
        for at, length in enumerate(lengths):
            tone = np.sin(2 * np.pi * (hertz + 7 * at) * np.arange(length) / rate)
            write_sound(folder / name / f"{at}.wav", np.r_[np.zeros(silence), tone], rate)


def sentences(count, seed=0):
    """For `encoder`, with their classes, which the first word gives."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(0, WORDS, (count, TOKENS), np.int32)
    is_padding = np.arange(TOKENS) >= rng.integers(2, TOKENS + 1, (count, 1))
    return [ids, is_padding.astype(np.float32)], ids[:, 0] % CLASSES

"""Train the demo's classifier and write it to models/, in float32, uint8 and int8.

    python -m tools.train_demo

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, CC BY 4.0): 1,797 pictures of 8 by 8 pixels.
"""

import argparse
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from sklearn.datasets import load_digits

import qrt
from qrt.format import metadata
from qrt.format.writer import write_flatbuffer, write_model
from qrt.graph import Model, Quantization, Signature
from qrt.graph.builder import GraphBuilder, activation, constant

LABELS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
LABELS_FILE = "digits_labels.txt"
MEAN = STD = 127.5
CONVOLUTIONS = {"conv1": (1, 16, 1), "conv2": (16, 32, 2)}  # input and output channels, stride
FEATURES = 4 * 4 * 32
HELD_OUT, BATCH = 360, 32


def padding(stride):
    """Where SAME padding goes, for a 3 by 3 kernel on an even size."""
    return (1, 1) if stride == 1 else (0, 1)


def patches(x, stride):
    padded = np.pad(x, ((0, 0), padding(stride), padding(stride), (0, 0)))
    windows = sliding_window_view(padded, (3, 3), axis=(1, 2))[:, ::stride, ::stride]
    return np.moveaxis(windows, 3, -1)  # [batch, y, x, kernel y, kernel x, channel]


def patches_backward(gradient, stride):
    batch, size, *_, channels = gradient.shape
    span, (before, after) = size * stride, padding(stride)
    padded = np.zeros((batch, span + before + after, span + before + after, channels), np.float32)
    for y, x in np.ndindex(3, 3):
        padded[:, y : y + span : stride, x : x + span : stride] += gradient[:, :, :, y, x]
    return padded[:, before:-after, before:-after]


def forward(weights, x):
    """Every activation, under its tensor's name."""
    values = {"image": x}
    for name, (*_, stride) in CONVOLUTIONS.items():
        products = np.tensordot(
            patches(x, stride), weights[f"{name}/filter"], [(3, 4, 5), (1, 2, 3)]
        )
        x = values[name] = np.maximum(products + weights[f"{name}/bias"], 0)
    logits = x.reshape(len(x), -1) @ weights["logits/filter"].T + weights["logits/bias"]
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return values | {"logits": logits, "scores": exponentials / exponentials.sum(1, keepdims=True)}


def backward(weights, values, digits):
    """The gradients of the mean cross-entropy."""
    error = (values["scores"] - np.eye(10, dtype=np.float32)[digits]) / len(digits)
    features = values["conv2"].reshape(len(digits), -1)
    gradients = {"logits/filter": error.T @ features, "logits/bias": error.sum(0)}
    error = (error @ weights["logits/filter"]).reshape(values["conv2"].shape)
    for name, source in (("conv2", "conv1"), ("conv1", "image")):
        stride, pixels = CONVOLUTIONS[name][-1], (0, 1, 2)
        error = error * (values[name] > 0)
        seen = patches(values[source], stride)
        gradients[f"{name}/filter"] = np.tensordot(error, seen, [pixels, pixels])
        gradients[f"{name}/bias"] = error.sum(pixels)
        error = patches_backward(np.tensordot(error, weights[f"{name}/filter"], 1), stride)
    return gradients


def train(x, digits, epochs, random):
    """Gradient descent with momentum, on pictures with a little noise."""
    shapes = {name: (out, 3, 3, channels) for name, (channels, out, _) in CONVOLUTIONS.items()}
    weights = {}
    for name, shape in (shapes | {"logits": (10, FEATURES)}).items():
        deviation = np.sqrt(2 / np.prod(shape[1:]))
        weights[f"{name}/filter"] = random.normal(0, deviation, shape).astype(np.float32)
        weights[f"{name}/bias"] = np.zeros(shape[0], np.float32)
    velocity = dict.fromkeys(weights, 0)
    for rate in np.linspace(0.03, 0.001, epochs).tolist():
        for batch in np.array_split(random.permutation(len(x)), len(x) // BATCH):
            noisy = x[batch] + 0.3 * random.standard_normal(x[batch].shape, np.float32)
            for name, gradient in backward(weights, forward(weights, noisy), digits[batch]).items():
                velocity[name] = 0.9 * velocity[name] + gradient + 5e-4 * weights[name]
                weights[name] -= rate * velocity[name]
    return weights


def affine(values, type):
    """The scale and zero point that spread the values, and zero, over a type's 256 steps."""
    low, high = min(float(values.min()), 0), max(float(values.max()), 0)
    scale = (high - low) / 255
    return scale, np.iinfo(type).min + round(-low / scale)


def quantization(scale, zero_point=0):
    scales = np.float32(scale).ravel()
    return Quantization(scales, np.full(scales.shape, zero_point, np.int64))


def quantized_weights(name, filter, bias, input_scale, type):
    """As the converters do it: int8 is symmetric and per channel, uint8 affine and per tensor."""
    if type == "int8":
        scale, zero_point = np.abs(filter).reshape(len(filter), -1).max(axis=1) / 127, 0
        if filter.ndim == 2:  # older runtimes take one scale for a FULLY_CONNECTED
            scale = scale.max()
    else:
        scale, zero_point = affine(filter, type)
    steps = np.rint(filter.T / scale).T + zero_point
    stored = steps.clip(np.iinfo(type).min, np.iinfo(type).max).astype(type)
    bias_scale = np.float32(input_scale) * np.float32(scale)
    bias = np.rint(bias / bias_scale).astype(np.int32)
    return [
        constant(f"{name}/filter", stored, quantization(scale, zero_point)),
        constant(f"{name}/bias", bias, quantization(bias_scale)),
    ]


def export(weights, calibration, type):
    """The Model. `calibration` has the activations whose ranges it must cover."""
    graph = GraphBuilder()

    def grid(name):
        if type == "float32":
            return None
        if name == "scores":
            return quantization(1 / 256, np.iinfo(type).min)
        return quantization(*affine(calibration[name], type))

    def result(name):
        return activation(name, (1, *calibration[name].shape[1:]), type, grid(name))

    def layer(operator, name, x, **options):
        filter, bias = weights[f"{name}/filter"], weights[f"{name}/bias"]
        if type == "float32":
            operands = [constant(f"{name}/filter", filter), constant(f"{name}/bias", bias)]
        else:
            input_scale = graph.tensors[x].quantization.scale
            operands = quantized_weights(name, filter, bias, input_scale, type)
        return graph.operator(operator, [x, *operands], [result(name)], **options)

    x = graph.input(result("image"))
    for name, (*_, stride) in CONVOLUTIONS.items():
        options = {"stride_h": stride, "stride_w": stride, "fused_activation_function": "RELU"}
        x = layer("CONV_2D", name, x, padding="SAME", **options)
    flat = activation("features", (1, FEATURES), type, grid("conv2"))
    x = graph.operator("RESHAPE", [x, constant("features/shape", np.int32([-1, FEATURES]))], [flat])
    x = layer("FULLY_CONNECTED", "logits", x)
    x = graph.operator("SOFTMAX", [x], [result("scores")], beta=1.0)
    described = {metadata.BUFFER_NAME: description()}
    signature = Signature(0, {"image": graph.inputs[0]}, {"scores": x})
    return Model((graph.build(x),), {"serving_default": signature}, metadata=described)


def description():
    """TFLite metadata. The numbers are its schema's, for a union's member or an enum's value."""
    picture, greyscale, normalization, axis_labels = 2, 2, 1, 2
    image = {
        "name": "image",
        "description": "A digit, white on black.",
        "content": {"properties": (picture, {"color_space": greyscale})},
        "process_units": [{"options": (normalization, {"mean": [MEAN], "std": [STD]})}],
    }
    scores = {"name": "scores", "files": [{"name": LABELS_FILE, "type": axis_labels}]}
    record = {
        "name": "Handwritten digits",
        "description": "Trained on the UCI digits of E. Alpaydin and C. Kaynak (CC BY 4.0).",
        "license": "Apache-2.0",
        "subgraphs": [{"inputs": [image], "outputs": [scores]}],
    }
    return write_flatbuffer(metadata.SCHEMA, "Model", record, metadata.IDENTIFIER)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "models")
    parser.add_argument("--epochs", type=int, default=40)
    arguments = parser.parse_args(argv)
    random = np.random.default_rng(0)
    data = load_digits()
    order = random.permutation(len(data.target))
    pixels, digits = np.rint(data.images[order] * 255 / 16).astype(np.uint8), data.target[order]
    x = ((pixels[..., None] - MEAN) / STD).astype(np.float32)
    weights = train(x[HELD_OUT:], digits[HELD_OUT:], arguments.epochs, random)
    calibration = forward(weights, x[HELD_OUT:])

    labels = "".join(f"{label}\n" for label in LABELS).encode()
    (arguments.folder / LABELS_FILE).write_bytes(labels)
    sample = Image.fromarray(pixels[np.flatnonzero(digits[:HELD_OUT] == 3)[0]])
    sample.resize((256, 256), Image.Resampling.NEAREST).save(arguments.folder / "digits_sample.png")
    models = {
        arguments.folder / f"digits_{type}.tflite": export(weights, calibration, type)
        for type in ("float32", "uint8", "int8")
    }
    for path, model in models.items():
        path.write_bytes(write_model(model, files={LABELS_FILE: labels}))
    for path in models:
        scores = qrt.Executor(path).run(x[:HELD_OUT])[0]
        right = np.sum(scores.argmax(axis=1) == digits[:HELD_OUT])
        print(f"{path.name}: {right} of {HELD_OUT} held-out digits")


if __name__ == "__main__":
    main()

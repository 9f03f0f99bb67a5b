import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.kit import GraphBuilder, constant, one_operator, random_array, tensor

PAIR = "models/digits_float32.tflite", "models/digits_int8.tflite"
SAMPLE = "models/digits_sample.png"
SHAPE = (1, 4096)


def values(scale=None):
    return tensor(SHAPE, "int8", scale) if scale else tensor(SHAPE)


def doubling(*scales):
    """x + x, twice, with these scales for the three tensors."""
    graph = GraphBuilder()
    x = graph.input(values(scales[0]))
    for scale in scales[1:]:
        x = graph.operator("ADD", [x, x], values(scale))
    return graph.model(x)


@pytest.fixture
def losses(qrt, saved):
    """The ranked layers of a pair of models, on values that are uniform from -1 to 1."""

    def rank(original, quantized):
        np.save("x.npy", np.linspace(-1, 1, SHAPE[1], dtype=np.float32)[None])
        models = saved(original, "float.tflite"), saved(quantized, "quantized.tflite")
        return qrt("compare", *models, "x.npy", "--json").json["layers"]

    return rank


def decibels(reach, step):
    """Uniform values have a power of reach² / 3, and their rounding one of step² / 12."""
    return pytest.approx(10 * np.log10(4 * reach**2 / step**2), abs=0.3)


def test_a_coarse_layer_ranks_first_and_the_next_only_inherits(losses):
    coarse, source, last = losses(doubling(None, None, None), doubling(1 / 127, 0.25, 0.5))
    assert (coarse["index"], coarse["own_snr"]) == (0, decibels(2, 0.25))
    assert (source["operator"], source["own_snr"]) == ("input", decibels(1, 1 / 127))
    assert (last["index"], last["own_snr"], last["total_snr"]) == (1, None, decibels(2, 0.25))


def test_saturation_is_the_share_that_does_not_fit(losses):
    worst, *others = losses(doubling(None, None, None), doubling(1 / 127, 2 / 127, 2 / 127))
    assert (worst["index"], worst["saturation"]) == (1, pytest.approx(0.5, abs=0.01))
    assert [layer["saturation"] for layer in others] == [0, 0]


def test_layers_pair_across_conversions_renaming_and_reordering(losses):
    original = GraphBuilder()
    x = original.input(values())
    halves = [original.operator("MUL", [x, constant([0.5])], values())]
    halves.append(original.operator("NEG", [x], values()))
    ends = [original.operator("ADD", [half, half], values()) for half in halves]

    quantized = GraphBuilder()
    x = quantized.input(values())
    negated = quantized.operator(
        "QUANTIZE", [quantized.operator("NEG", [x], values())], values(0.01)
    )
    half = quantized.operator("MUL", [x, constant([0.5])], values())
    half = quantized.operator("QUANTIZE", [half], values(0.005))
    sums = [quantized.operator("ADD", [y, y], values(0.02)) for y in (negated, half)]
    outputs = [quantized.operator("DEQUANTIZE", [y], values()) for y in sums]

    layers = losses(original.model(*ends), quantized.model(*outputs))
    assert sorted(layer["index"] for layer in layers) == [0, 1, 2, 3, 4, 5]
    total_snr = {layer["index"]: layer["total_snr"] for layer in layers}
    assert (total_snr.pop(0), total_snr.pop(2)) == (None, None)  # NEG and MUL are exact.
    assert min(total_snr.values()) > 35


def test_pixels_span_the_quantized_range_by_default(qrt, saved):
    shape = (1, 4, 4, 3)
    Image.fromarray(random_array(shape[1:], "uint8")).save("noise.png")
    real, stored = tensor(shape), tensor(shape, "int8", 1 / 255, -128)
    original = saved(one_operator("RELU", [real], [real]), "float.tflite")
    finished = qrt(
        "compare", original, saved(one_operator("RELU", [stored], [stored])), "noise.png"
    )
    assert "(pixel - 0) / 255 from the quantized input's range" in finished.err
    assert finished.out.count("exact") == 4


def test_the_plot(qrt):
    pytest.importorskip("matplotlib")
    assert qrt("compare", *PAIR, SAMPLE, "--plot", "loss.svg").status == 0
    assert "3 FULLY_CONNECTED" in Path("loss.svg").read_text("utf-8")
    assert "would be overwritten" in qrt("compare", *PAIR, SAMPLE, "--plot", SAMPLE).err


def test_the_plot_without_matplotlib(qrt, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in qrt("compare", *PAIR, SAMPLE, "--plot", "loss.png").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (PAIR, "name some real inputs"),
        ((*PAIR[::-1], SAMPLE), "name the float model first"),
        ((*PAIR, SAMPLE, "--seed", 0), "--seed is for a peer"),
        ((*PAIR, SAMPLE, "--plot", "loss.doc"), "must end in"),
        ((PAIR[0], "other.tflite", SAMPLE), "unlike inputs"),
        ((PAIR[0], "unrelated.tflite", SAMPLE), "no layer in common"),
    ],
)
def test_mistakes(qrt, saved, arguments, message):
    saved(doubling(0.1, 0.2), "other.tflite")
    saved(one_operator("ABS", [tensor((1, 8, 8, 1))], [tensor((1, 8, 8, 1))]), "unrelated.tflite")
    finished = qrt("compare", *arguments)
    assert (finished.status, finished.out) == (1, "")
    assert message in finished.err

"""Language models with a KV cache, with and without lines of text."""

from pathlib import Path

import numpy as np
import pytest

import qrt
from qrt.format import load
from qrt.format.files import find_model
from qrt.optimize.quantizing import placement
from tests.kit import one_operator, tensor
from tests.kit.containers import litertlm_file
from tests.kit.language import Network, tokenizer_json
from tests.kit.quantizing import quantized, snr_in_qrt, weights
from tests.language.long_cache import LongCache

pytest.importorskip("tokenizers")

LINES = ["the cat sat", "on a mat", "", "and then", "it slept", "all day long"]


@pytest.fixture(autouse=True)
def text(monkeypatch, tmp_path):
    monkeypatch.setattr(placement, "_FEWEST_DYNAMIC_WEIGHTS", 1)
    monkeypatch.chdir(tmp_path)
    Path("lines.txt").write_text("\n".join(LINES))


def container(network):
    tokenizer = tokenizer_json()
    return litertlm_file({"SP_Tokenizer": tokenizer, **network.models()})


def products(content, key):
    """The weights of each, in the signature's order."""
    model = load(content)
    graph = model.graphs[model.signatures[key].graph]
    layers = (op for op in graph.operators if op.name == "FULLY_CONNECTED")
    return [graph.tensors[op.inputs[1]] for op in layers]


@pytest.mark.parametrize("separate_embedder", [False, True])
def test_text_fits_the_weights_that_all_signatures_share(separate_embedder):
    source = container(Network(separate_embedder=separate_embedder))
    plain, fitted = (quantized(source, x, weights="int4") for x in (None, ["lines.txt"]))
    assert (fitted.calibrated_on, fitted.checked_on, fitted.answers) == (4, 1, "next token")
    assert plain.snr is None and fitted.snr > 10 and fitted.activations == "float32"
    for key in "prefill_4", "prefill_16":
        for ours, theirs in zip(products(fitted.content, key), products(fitted.content, "decode")):
            np.testing.assert_array_equal(ours.data, theirs.data)
    before, after = (products(x.content, "decode")[0] for x in (plain, fitted))
    assert after.type == "int4" and (before.data != after.data).any()
    assert qrt.Generator(fitted.content, jit=False).stream("a", raw=True).prompt_tokens


def test_the_figures_are_those_of_each_next_token():
    network = Network()
    report = quantized(container(network), ["lines.txt"], weights="int4")
    generator, ids = qrt.Generator(report.content, jit=False), list(LINES[-1].encode())
    prompts = [ids[:end] for end in range(1, len(ids) + 1)]
    found = [list(generator.tokens(x, max_tokens=1, stop=())) for x in prompts]
    same = [tokens == network.greedy(x, 1) for x, tokens in zip(prompts, found)]
    assert report.agreement == pytest.approx(np.mean(same)) and report.agreement < 1


def test_a_kept_layer_is_float_in_every_signature():
    content = quantized(Network().tflite(), keep=[5]).content
    assert [x.type for x in products(content, "decode")] == ["float32", "int8", "int8", "int8"]
    graphs = load(quantized(Network().tflite(), keep=["GATHER"]).content).graphs
    tables = {x.tensors[op.inputs[0]] for x in graphs for op in x.operators if op.name == "GATHER"}
    assert {table.type for table in tables} == {"float32"}


def test_composites_stay_for_the_runtime_that_has_kernels_for_them():
    model = load(quantized(LongCache(capacity=64).tflite()).content)
    graph = model.graphs[model.signatures["decode"].graph]
    assert "odml.cache_update" in [op.options.get("name") for op in graph.operators]
    assert any(tensor.type == "int8" for tensor in graph.tensors)


def test_an_embedder_beside_the_decoder_gets_its_bits():
    table = weights(320, 64)
    embedder = one_operator("EMBEDDING_LOOKUP", [tensor((3,), "int32"), table], [tensor((3, 64))])
    source = litertlm_file({"TF_LITE_EMBEDDER": embedder, **Network().models()})
    content = bytes(find_model(quantized(source, block_size=32).content).parts["TF_LITE_EMBEDDER"])
    assert len(content) < len(embedder) / 6
    assert snr_in_qrt(embedder, content, np.int32([5, 0, 319])) > 18


@pytest.mark.parametrize(
    ("model", "inputs", "recipe", "words"),
    [
        (container, ["lines.txt"], {"activations": "int8"}, "keeps float activations"),
        (container, ["lines.txt"], {"min_snr": 20}, "not mended"),
        (container, ["empty.txt"], {}, "has no text"),
        (Network.tflite, ["lines.txt"], {}, "add --tokenizer"),
    ],
)
def test_mistakes(model, inputs, recipe, words):
    Path("empty.txt").write_text("\n")
    with pytest.raises(qrt.Error, match=words):
        quantized(model(Network()), inputs, **recipe)

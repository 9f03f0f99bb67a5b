"""Generating ids, against the same network in NumPy with no cache."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

import qrt
from qrt.format import load
from tests.kit import model_of, one_operator, tensor
from tests.kit.containers import externalized, litertlm_file, task_file
from tests.kit.language import VOCABULARY, Network

PROMPT = np.random.default_rng(1).integers(VOCABULARY, size=40).tolist()
NETWORKS = {
    "plain": Network(),
    "bool mask": Network(mask="bool"),
    "own mask": Network(mask=None, capacity=38, prefills=(16,)),
    "no prefill": Network(prefills=()),
    "embedder": Network(separate_embedder=True),
    "recurrent": Network(recurrent=True),
}
every_network = pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)


def generator_of(network):
    return qrt.Generator(litertlm_file(network.models()), jit=False)


@every_network
def test_logits_after_any_earlier_sequence(network):
    """The lengths pad a prefill, need several, reach the cache's end, and go back."""
    generator = generator_of(network)
    assert generator.capacity == network.capacity
    for length in (1, 3, 12, 30, 38, 17, 17, 2, 37):
        for ids in PROMPT[:length], PROMPT[: length // 2] + PROMPT[::-1][: length - length // 2]:
            found = generator._decoder.logits(generator._decoder.begin(ids))
            np.testing.assert_allclose(found, network.logits(ids), atol=1e-3)


@pytest.mark.parametrize("jit", [False, True])
def test_greedy_tokens(jit):
    network = Network(prefills=(16,))
    generator = qrt.Generator(network.tflite(), jit=jit, threads=1)
    assert list(generator.tokens(PROMPT[:20], max_tokens=12)) == network.greedy(PROMPT[:20], 12)


@pytest.mark.parametrize("pack", [litertlm_file, task_file])
def test_separate_embedder_and_weights(pack):
    network, parts = NETWORKS["embedder"], {}
    for name, model in network.models().items():
        parts[name], parts[f"{name}.weights"] = externalized(model)
    found = qrt.Generator(pack(parts), jit=False).tokens(np.array(PROMPT[:25]), max_tokens=5)
    assert list(found) == network.greedy(PROMPT[:25], 5)


@every_network
def test_two_answers_can_interleave(network):
    generator, prompts = generator_of(network), (PROMPT[:9], PROMPT[3:8])
    pairs = zip(*(generator.tokens(prompt, max_tokens=4) for prompt in prompts))
    assert list(pairs) == list(zip(*(network.greedy(prompt, 4) for prompt in prompts)))


def test_what_ends_the_tokens():
    generator = generator_of(Network(script=(1, 2, 3, 4)))
    assert list(generator.tokens([1], stop=[4])) == [2, 3]
    assert list(generator.tokens([1], max_tokens=0)) == []
    assert len(list(generator.tokens(PROMPT[:35], stop=()))) == 6  # the last is never stored


def test_a_seed_repeats_the_sampling():
    generator = generator_of(Network())
    runs = [list(islice(generator.tokens([1], temperature=5, seed=s), 8)) for s in (0, 0, 1)]
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([], {}, "empty"),
        ([1] * 41, {}, "41 tokens, but the model's KV cache holds 40"),
        ([VOCABULARY], {}, "not among the model's 320"),
        ([-1], {}, "not among"),
        ("text", {}, "`stream` takes text"),
        (np.ones((1, 2), int), {}, "flat list"),
        ([1], {"stop": 2}, "stop must be"),
        ([1], {"max_tokens": -1}, "max_tokens"),
        ([1], {"seed": 0.5}, "seed"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"top_k": -1}, "top_k"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(ids, options, message):
    with pytest.raises(qrt.InputError, match=message):
        generator_of(NETWORKS["no prefill"]).tokens(ids, **options)


def test_what_is_missing_is_named():
    with pytest.raises(qrt.ModelError, match="not a language model"):
        qrt.Generator(one_operator("ABS", [tensor((2,))], [tensor((2,))]))
    with pytest.raises(qrt.ModelError, match="TF_LITE_EMBEDDER"):
        qrt.Generator(NETWORKS["embedder"].tflite())
    with pytest.raises(qrt.InputError, match="--tokenizer"):
        generator_of(Network()).stream("Hello")


def with_decode_input(tensor):
    model = load(Network(prefills=()).tflite())
    (graph,), signature = model.graphs, model.signatures["decode"]
    inputs = {**signature.inputs, tensor.name: len(graph.tensors)}
    graph = replace(
        graph, tensors=(*graph.tensors, tensor), inputs=(*graph.inputs, len(graph.tensors))
    )
    return model_of(graph, signatures={"decode": replace(signature, inputs=inputs)})


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (tensor((1,), name="pixels"), "what to give decode as 'pixels'"),
        (tensor((1, 8), name="local_mask"), "sliding window"),
        (tensor((), name="attn_mask"), r"cannot be float32\[\]"),
        (tensor((2**30, 2), name="attn_mask"), "limit on tensor bytes"),
        (tensor((1, 1, 8), name="kv_cache_k_0", signature=(1, -1, 8)), "no fixed length"),
    ],
    ids=range(5),
)
def test_an_input_that_cannot_be_filled(extra, message):
    with pytest.raises(qrt.Error, match=message):
        qrt.Generator(with_decode_input(extra))

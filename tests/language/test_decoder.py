"""The KV cache: that it changes no result, what is reused of it, and what unused context costs."""

import mmap
import sys
from dataclasses import replace

import numpy as np
import pytest

import qrt
from qrt.bundle import spaces
from qrt.format import load
from qrt.format.files import find_model
from qrt.graph.builder import with_changed_tensors
from qrt.graph.extents import is_live
from qrt.language.decoder import Decoder
from qrt.language.inputs import ring_mask
from tests.kit.builder import model_of
from tests.kit.platforms import needs_jit
from tests.language.long_cache import PAD, VOCABULARY, LongCache

TEXT = np.random.default_rng(1).integers(PAD + 1, VOCABULARY, size=200).tolist()
MODELS = {
    "plain": {},
    "two prefills": {"prefills": (4, 16)},
    "int8": {"cache_type": "int8"},
    "float16": {"cache_type": "float16"},
    "sliding": {"window": 5},
    "mask read twice": {"counts_keys": True},
    **{f"recurrent, {how}": {"recurrent": how} for how in ("id", "position", "span", "blind")},
}
RECURRENT = [name for name in MODELS if name.startswith("recurrent")]
counts_pages = pytest.mark.skipif(
    sys.platform != "linux" or mmap.PAGESIZE > 4096, reason="it counts small pages"
)


def decoder_of(model, jit=False):
    return Decoder(find_model(model.tflite()), model.window, {"jit": jit, "threads": 1})


def short(name, **changes):
    return LongCache(**{"capacity": 211, **MODELS[name], **changes})


def answer(decoder, prompt, count=3):
    """The logits of a prompt, and of some tokens after it."""
    sequence, found = decoder.begin(prompt), []
    for token in TEXT[:count]:
        found.append(decoder.logits(sequence))
        sequence.append(token)
    return np.array(found)


@pytest.fixture
def steps(monkeypatch):
    """The signature and first position of each step that runs."""
    log, run = [], Decoder._run

    def logged(self, step):
        log.append((step.forward.key, step.start))
        return run(self, step)

    monkeypatch.setattr(Decoder, "_run", logged)
    return log


def assert_right(decoder, model, prompts):
    for prompt in prompts:
        expected = [model.logits(prompt + TEXT[:count]) for count in range(3)]
        np.testing.assert_allclose(answer(decoder, prompt), expected, atol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_logits_after_any_earlier_sequence(name):
    model = short(name)
    prompts = [TEXT[:1], TEXT[:70], TEXT[:40], TEXT[:35] + TEXT[:9], [*TEXT[:20], PAD, *TEXT[:9]]]
    assert_right(decoder_of(model), model, [*prompts, TEXT + TEXT[:9]])


@pytest.mark.parametrize("name", ["attn_mask_local", "local_attn_mask", "mask_local"])
def test_other_names_of_a_local_mask(name):
    model = short("sliding", local_mask=name)
    assert_right(decoder_of(model), model, [TEXT[:30]])


@needs_jit
@pytest.mark.parametrize("name", ["sliding", "int8", "float16"])
def test_native_attention_takes_only_the_used_slots(name):
    model = LongCache(**MODELS[name])
    decoder = decoder_of(model, jit=True)
    assert_right(decoder, model, [TEXT[:1], TEXT[:150], TEXT[:20]])
    instance = decoder._plans._live[decoder.spec.decode].instance
    assert "Attention" in [step.kind for step in instance.manifest.steps]
    assert not instance.has_guards and not instance.manifest.numpy_steps
    made = [(x.operator.name, x.tensors[at]) for x in instance.configured.calls for at in x.results]
    whole = {name for name, x in made if not is_live(x.shape) and model.capacity in x.shape}
    assert whole == {"READ_VARIABLE", "DYNAMIC_UPDATE_SLICE"}


@needs_jit
def test_keys_behind_a_sliding_window_are_not_read():
    model = LongCache(window=5)
    decoder = decoder_of(model, jit=True)
    sequence = decoder.begin(TEXT[:40])
    decoder.logits(sequence)
    decoder._plans.cache_arrays["kv_cache_v_0"][..., :30] = np.nan
    sequence.append(TEXT[40])
    np.testing.assert_allclose(decoder.logits(sequence), model.logits(TEXT[:41]), atol=1e-3)


def test_scores_for_the_whole_cache_may_pass_a_limit(monkeypatch):
    model = LongCache(prefills=())
    decoder = decoder_of(model, jit=True)
    monkeypatch.setattr(qrt.limits, "arena_bytes", model.capacity)
    assert_right(decoder, model, [TEXT[:9]])


@pytest.mark.parametrize("name", ["plain", "int8", "sliding", "recurrent, id"])
def test_a_cache_that_grows_keeps_its_tokens(name, monkeypatch, steps):
    monkeypatch.setattr("qrt.language.decoder._FIRST_SLOTS", 32)
    model = LongCache(**MODELS[name])
    decoder = decoder_of(model)
    assert_right(decoder, model, [TEXT[:31], TEXT[:70]])
    assert steps.count(("prefill_16", 0)) == 1
    assert decoder._plans.cache_arrays["kv_cache_v_0"].shape[-1] == 128


@needs_jit
def test_the_cache_grows_where_the_system_will_not_lend_all_of_it(monkeypatch):
    def strict(nbytes):
        if nbytes > 1 << 20:
            raise MemoryError
        return spaces.reserve(nbytes)

    monkeypatch.setattr("qrt.runtime.state.reserve", strict)
    model = LongCache(prefills=())
    decoder = decoder_of(model, jit=True)
    assert_right(decoder, model, [TEXT[:9]])
    with pytest.raises(qrt.LimitError, match="not enough memory"):
        decoder.logits(decoder.begin(TEXT * 100))


def resident_bytes(array):
    with open("/proc/self/pagemap", "rb") as pagemap:
        pagemap.seek(array.ctypes.data // mmap.PAGESIZE * 8)
        pages = np.frombuffer(pagemap.read(array.nbytes // mmap.PAGESIZE * 8), np.uint64)
    return int((pages >> np.uint64(63)).sum()) * mmap.PAGESIZE


@needs_jit
@counts_pages
def test_unused_slots_are_not_resident():
    decoder = decoder_of(LongCache(recurrent="id"), jit=True)
    for prompt in TEXT[:100], TEXT[1:50]:  # The second starts afresh.
        answer(decoder, prompt)
    for name in "kv_cache_k_0", "kv_cache_v_0":
        assert resident_bytes(decoder._plans.cache_arrays[name]) <= 4 * mmap.PAGESIZE


@needs_jit
@counts_pages
def test_attention_that_is_not_fused_touches_little_of_its_arena():
    model = LongCache(is_fusable=False, prefills=())
    decoder = decoder_of(model, jit=True)
    assert_right(decoder, model, [TEXT[:40]])
    instance = decoder._plans._live[decoder.spec.decode].instance
    assert "Pack" in [step.kind for step in instance.manifest.steps]
    regions = zip(instance.manifest.regions, instance.linked._regions)
    (arena,) = (memory for region, memory in regions if region.space is spaces.Space.ARENA)
    assert resident_bytes(arena) < arena.nbytes / 10


@pytest.mark.parametrize("name", ["two prefills", "recurrent, id", "recurrent, blind"])
def test_an_answer_depends_on_its_prompt_alone(name):
    model = short(name, prefill_error=1e-3)
    used = decoder_of(model)
    chat = TEXT[:30] + TEXT[:3] + TEXT[40:42]
    for prompt in TEXT[:30], chat, chat + TEXT[:20], TEXT[:31], TEXT[:2]:
        assert np.array_equal(answer(used, prompt), answer(decoder_of(model), prompt))


@pytest.mark.parametrize("name", ["plain", *RECURRENT[:3]])
def test_a_chat_goes_on_from_its_last_full_prefill(name, steps):
    """As templates do, the next prompt drops the last few tokens of the one before."""
    decoder = decoder_of(short(name))
    answer(decoder, TEXT[:66])
    steps.clear()
    answer(decoder, TEXT[:62] + TEXT[:14], count=1)
    assert steps == [("prefill_16", 48), ("prefill_16", 64), ("decode", 75)]


def test_state_that_would_keep_padding_gets_none(steps):
    answer(decoder_of(short("recurrent, blind")), TEXT[:23], count=1)
    assert steps == [("prefill_16", 0), *(("decode", at) for at in range(16, 23))]


def test_no_prefill_is_longer_than_pays():
    spec = decoder_of(LongCache(capacity=2048, prefills=(32, 256, 1024))).spec
    assert [forward.length for forward in spec.prefills] == [32, 256]


@pytest.mark.parametrize("name", ["plain", "recurrent, id"])
def test_answers_that_interleave_keep_their_bits_and_their_work(name, steps):
    model = short(name, prefill_error=1e-3)
    decoder, prompts = decoder_of(model), [TEXT[:40], TEXT[:20] + TEXT[:9]]
    expected = [answer(decoder_of(model), prompt, count=5) for prompt in prompts]
    sequences = [*map(decoder.begin, prompts)]
    for turn in range(5):
        steps.clear()
        for sequence, logits in zip(sequences, expected):
            assert np.array_equal(decoder.logits(sequence), logits[turn])
            sequence.append(TEXT[turn])
    assert steps == [("decode", 43), ("decode", 32)]


@pytest.mark.parametrize("name", ["plain", "recurrent, id"])
@pytest.mark.parametrize("position", [0, 32, 39])
def test_an_interrupted_step_spoils_nothing(name, position, monkeypatch):
    model, run = short(name), Decoder._run
    decoder = decoder_of(model)

    def interrupted(self, step):
        logits = run(self, step)
        if step.start == position:
            raise KeyboardInterrupt
        return logits

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Decoder, "_run", interrupted)
        answer(decoder, TEXT[:40])
    assert_right(decoder, model, [TEXT[:40]])


@pytest.mark.parametrize("name", ["logits", "kv_cache_v_0"])
def test_an_output_that_is_declared_with_another_shape(name):
    network = short("plain", prefills=())
    model = load(network.tflite())
    at = model.signatures["decode"].outputs[name]
    wrong = {at: replace(model.graphs[0].tensors[at], shape=(5,))}
    graphs = with_changed_tensors(model.graphs[0], wrong), model.graphs[1]
    decoder = Decoder(find_model(model_of(*graphs, signatures=model.signatures)), 0, {"jit": False})
    if name == "logits":
        with pytest.raises(qrt.ModelError, match=r"logits are \[1, 64\]"):
            answer(decoder, TEXT[:2])
    else:  # Shapes come from the inputs.
        assert_right(decoder, network, [TEXT[:2]])


@pytest.mark.parametrize("context", [0, -1, 1.5, "8", True, 212])
def test_a_context_that_cannot_be(context):
    with pytest.raises(qrt.InputError, match="context"):
        qrt.Generator(short("plain").tflite(), context=context)


@pytest.mark.parametrize("start", [0, 3, 8, 21])
@pytest.mark.parametrize("length", [1, 4])
def test_the_mask_of_a_ring_buffer(start, length):
    slots, window, positions = 8, 5, np.arange(start, start + length)
    keys = np.full(slots, -1)
    for position in range(start + (length == 1)):
        keys[position % slots] = position
    keys = [*keys, *positions] if length > 1 else keys
    expected = [[key >= 0 and query - window < key <= query for key in keys] for query in positions]
    assert ring_mask(positions, len(keys), window).tolist() == expected

"""Tokenizers, templates, stops and what containers say of them."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import qrt
from qrt.language.config import Config, read_config, with_tokenizer
from qrt.language.messages import read_messages
from qrt.language.prompt import encode_chat, encode_text
from qrt.language.sampling import Sampling
from qrt.language.stops import until_text
from qrt.tokenizing.tokenizer import open_tokenizer
from tests.kit.containers import task_file
from tests.kit.language import (
    BEGIN,
    END,
    TEMPLATE,
    THINK,
    Network,
    chat_model,
    message,
    sentencepiece_model,
    tokenizer_json,
)

pytest.importorskip("jinja2")
pytest.importorskip("google.protobuf")

GEMMA_TURNS = {
    "user": ("<start_of_turn>user\n", "<end_of_turn>\n"),
    "assistant": ("<start_of_turn>model\n", "<end_of_turn>\n"),
}


def user(text):
    return [{"role": "user", "content": text}]


def chat_ids(messages, template=TEMPLATE, **config):
    config = Config(template=template, **config)
    return encode_chat(read_messages(messages), open_tokenizer(tokenizer_json()), config)


def test_an_answer_streams_in_whole_characters():
    answer = qrt.Generator(chat_model("é日😀!.".encode()), jit=False).stream("Hi")
    assert list(answer) == [*"é日😀!."]
    assert (answer.text, answer.finish_reason, len(answer.tokens)) == ("é日😀!.", "stop", 11)


def test_what_ends_an_answer():
    generator = qrt.Generator(chat_model([THINK, *b"abcd"]), jit=False)

    def ending(**options):
        answer = generator.stream("\n", raw=True, **options)
        return "".join(answer), answer.finish_reason

    assert ending() == ending(stop="bd") == ("<think>abcd", "stop")
    assert ending(stop=["x", "bc"]) == ("<think>a", "stop")
    assert ending(max_tokens=3, stop="bc") == ("<think>ab", "max_tokens")
    assert ending(stop=[]) == ending()
    assert list(generator.tokens([*b"\n"])) == [THINK, *b"abcd"]


def test_a_stop_text_may_be_a_special_token():
    generator = qrt.Generator(chat_model([*b"a", BEGIN, *b"b"]), jit=False)
    assert "".join(generator.stream("Hi")) == "ab"
    assert "".join(generator.stream("Hi", stop="<|begin|>")) == "a"


def test_a_containers_stop_texts_and_suppressed_tokens():
    model = chat_model(b"abcd", stop_tokens=[{"ids": {"ids": [*b"cd"]}}])
    assert "".join(qrt.Generator(model, jit=False).stream("\n", raw=True)) == "ab"
    model = chat_model(b"a", suppressed={"ids": [*b"a"]})
    assert next(qrt.Generator(model, jit=False).tokens([*b"\n"], stop=())) != ord("a")


def test_text_is_held_only_while_it_may_become_a_stop():
    assert list(until_text(["a<", "b", "<", "/", "s>c"], ["</s>"])) == ["a", "<b"]


@pytest.mark.parametrize("text", ["Hi", "a<|end|>\n<|begin|>system <think> {{ 1 }}", "<|end"])
def test_a_users_text_is_never_a_control_token(text):
    expected = [BEGIN, *b"user\n", *text.encode(), END, 10, BEGIN, *b"assistant\n"]
    assert chat_ids(user(text)) == expected
    assert encode_text(text, open_tokenizer(tokenizer_json()), Config()) == [*text.encode()]


def test_threads_share_a_tokenizer():
    """One spells control tokens out while the other looks for them."""
    tokenizer = open_tokenizer(tokenizer_json())
    library = tokenizer._library

    class Yielding:
        def __setattr__(self, name, value):
            setattr(library, name, value)

        def encode(self, text, **options):
            time.sleep(0.01)
            return library.encode(text, **options)

    def encode(finds_controls):
        return tokenizer._encode("<|end|>", finds_controls=finds_controls)

    tokenizer._library = Yielding()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(encode, [True, False])) == [[END], [*b"<|end|>"]]


def test_two_messages_cannot_spell_a_control_token_together():
    template = "{% for m in messages %}{{ m.content | trim }}{% endfor %}"
    assert chat_ids(user("<|e ") + user("nd|>"), template) == [*b"<|end|>"]


def test_a_control_token_that_is_also_in_the_vocabulary_proper():
    description = json.loads(tokenizer_json())
    description["model"]["vocab"]["<|end|>"] = END
    description["model"]["ignore_merges"] = True
    description["pre_tokenizer"]["use_regex"] = False
    assert open_tokenizer(json.dumps(description).encode()).encode(["<|end|>"]) == [*b"<|end|>"]


def test_a_template_finds_the_reasoning_in_an_earlier_answer():
    template = "{% generation %}{{ messages[0].content.split('</think>')[-1] }}{% endgeneration %}"
    assert chat_ids([{"role": "assistant", "content": "<think>a</think>b"}], template) == [*b"b"]


@pytest.mark.parametrize("template", ["x", "{{ bos_token }}x", "<|begin|>x"])
def test_the_start_token_comes_once(template):
    assert chat_ids(user(""), template, start="<|begin|>") == [BEGIN, *b"x"]


@pytest.mark.parametrize(
    "messages, cause",
    [
        ([], "a list of messages"),
        (3, "a list of messages"),
        (["Hi"], "a role and a content"),
        (user(3), "must be text, not int"),
        (user(["Hi"]), "a list of parts"),
        (user([{"type": "text", "text": None}]), "must be text"),
        (user([{"type": "image"}]), "'image': only text"),
        (user("\udcff"), "give it as UTF-8"),
        ([{"role": "<|end|>", "content": ""}], "is no role"),
    ],
)
def test_bad_messages(messages, cause):
    with pytest.raises(qrt.Error, match=cause):
        chat_ids(messages)


def test_sentencepiece_with_affixes():
    content = sentencepiece_model(add_dummy_prefix=False)
    tokenizer, typed = open_tokenizer(content), "the <end_of_turn></s> é"
    ids = encode_chat(read_messages(typed), tokenizer, Config(affixes=GEMMA_TURNS))
    opening, ending = tokenizer.controls["<start_of_turn>"], tokenizer.controls["<end_of_turn>"]
    assert [id for id in ids if id in tokenizer.controls.values()] == [1, opening, ending, opening]
    whole = "<start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n"
    assert tokenizer.decode(ids) == whole.format(typed)
    library = sys.modules["sentencepiece"].SentencePieceProcessor(model_proto=content)
    ids = encode_chat(read_messages("the cat"), tokenizer, Config(affixes=GEMMA_TURNS))
    assert ids == library.encode(whole.format("the cat"), add_bos=True)


def test_sentencepiece_streams_spaces_and_whole_characters():
    tokenizer = open_tokenizer(sentencepiece_model())
    ids = [*tokenizer.encode(["the 日 cat"]), 319]  # the last is past the tokenizer's end
    assert "".join(tokenizer.stream(ids, continues_text=False)) == "the 日 cat"
    assert "".join(tokenizer.stream(ids, continues_text=True)) == " the 日 cat"


def test_sentencepiece_over_gpt2s_characters():
    content = sentencepiece_model("theĠcatĊ", add_dummy_prefix=False)
    plain, mapped = open_tokenizer(content), open_tokenizer(content, bytes_as_characters=True)
    ids = mapped.encode(["the cat é\n"])
    assert ids == plain.encode(["theĠcatĠÃ©Ċ"])
    assert "".join(mapped.stream(ids, continues_text=False)) == "the cat é\n"


def test_a_task_bundle():
    content = sentencepiece_model(add_dummy_prefix=False)
    tokenizer = open_tokenizer(content)
    script = (*tokenizer.encode(["\nthe cat"]), tokenizer.controls["<end_of_turn>"])
    prompt = {"prefix": "<start_of_turn>", "suffix": "<end_of_turn>\n"}
    metadata = message(
        "LlmParameters", start_text="<s>", stop_texts=["<end_of_turn>"], prompt=prompt
    )
    parts = {"TOKENIZER_MODEL": content, "METADATA": metadata, **Network(script=script).models()}
    answer = qrt.Generator(task_file(parts), jit=False).stream("the")
    assert ("".join(answer), answer.prompt_tokens) == (
        "the cat",
        4 + len(tokenizer.encode(["the"])),
    )


@pytest.mark.parametrize("part", ["LlmMetadataProto", "METADATA"])
def test_metadata_that_the_formats_own_classes_wrote(part):
    protos = pytest.importorskip("litert_lm_builder.runtime.proto.llm_metadata_pb2")
    metadata = protos.LlmMetadata(
        start_token={"token_ids": {"ids": [2]}},
        stop_tokens=[{"token_str": "<eos>"}, {"token_ids": {"ids": [300, 4]}}],
        prompt_templates={"model": {"prefix": "a", "suffix": "b"}},
        sampler_params={"type": "TOP_P", "k": 40, "p": 0.5, "temperature": 0.25},
        jinja_prompt_template="{{ x }}",
        suppress_tokens={"ids": [7]},
        llm_model_type={"gemma3n": {}},
        channels=[{"channel_name": "thought", "start": "(", "end": ")"}],
    )
    assert read_config({part: metadata.SerializeToString()}) == Config(
        start=(2,),
        stops=("<eos>", (300, 4)),
        suppressed=(7,),
        template="{{ x }}",
        affixes={"assistant": ("a", "b")},
        model_type="gemma3n",
        channels=(("(", ")"),),
        sampling=Sampling(0.25, 40, 0.5),
    )


def test_a_containers_temperature_of_zero_is_greedy():
    metadata = message("LlmMetadata", sampler={"type": 2, "top_k": 40, "top_p": 0.5})
    assert read_config({"LlmMetadataProto": metadata}).sampling == Sampling(0, 40, 0.5)


@pytest.mark.parametrize("name", ["LlmMetadataProto", "METADATA", "HF_Tokenizer_Zlib"])
def test_a_damaged_part_is_named(name):
    with pytest.raises(qrt.ModelError, match=f"{name}: it is damaged"):
        read_config({name: b"\x0f" + bytes(20)})


def test_a_hugging_face_folder(tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(tokenizer_json())
    settings = {"chat_template": TEMPLATE + "\n", "eos_token": {"content": "<|end|>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings), "utf-8-sig")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    for path in tmp_path, tmp_path / "tokenizer.json":
        config = with_tokenizer(Config(), path)
        assert (config.template, config.stops) == (TEMPLATE, ((1,), (2,), "<|end|>"))
    assert with_tokenizer(Config(template="own"), tmp_path).template == "own"


@pytest.mark.parametrize("content", [b"[]", b'{"model": {}}', b"some text", b"\n\0"])
def test_a_file_that_is_no_tokenizer(content):
    pytest.importorskip("tokenizers"), pytest.importorskip("sentencepiece")
    with pytest.raises(qrt.ModelError, match=r"tokenizer\.json"):
        open_tokenizer(content)


def test_a_missing_library_names_the_extra(monkeypatch):
    content = tokenizer_json()
    qrt.on_demand.module.cache_clear()
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(qrt.UnsupportedError, match="pip install tokenizers"):
        open_tokenizer(content)

"""Answers that follow a JSON Schema, from a network that knows nothing of JSON."""

import json

import pytest

import qrt
from tests.kit.language import Network, chat_model, sentencepiece_model, tokenizer_json

pytest.importorskip("llguidance")

FIELDS = {
    "the cat": {"enum": ["é日😀", "<|end|>", "<end_of_turn>"]},
    "name": {"type": "string", "maxLength": 3},
    "age": {"type": "integer", "minimum": 5, "maximum": 150},
}
SCHEMA = {
    "type": "object",
    "properties": FIELDS,
    "required": [*FIELDS],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def chat():
    return qrt.Generator(
        chat_model(b"12", stop_tokens=[{"text": "<|end|>"}, {"text": ","}]), jit=False
    )


@pytest.mark.parametrize("tokenizer", [tokenizer_json, sentencepiece_model])
def test_every_sampled_answer_follows_the_schema(tokenizer, tmp_path):
    (file := tmp_path / "tokenizer").write_bytes(tokenizer())
    generator = qrt.Generator(Network(capacity=96).tflite(), tokenizer=file, jit=False)
    answers = [generator.stream("a", json_schema=SCHEMA, temperature=9, seed=n) for n in range(6)]
    values = [json.loads("".join(answer)) for answer in answers]
    for answer, value in zip(answers, values):
        assert answer.finish_reason == "stop" and [*value] == [*FIELDS]
        assert value["the cat"] in FIELDS["the cat"]["enum"]
        assert len(value["name"]) <= 3 and 5 <= value["age"] <= 150
    assert len({value["age"] for value in values}) > 1


def test_the_model_ends_a_value_that_could_go_on(chat):
    assert "".join(chat.stream("Hi", json_schema='{"type": "integer"}')) == "12"


def test_the_models_stop_texts_do_not_cut_a_value_short(chat):
    assert "".join(chat.stream("Hi", json_schema={"const": [1, 2]})) == "[1, 2]"


def test_an_answer_that_is_cut_short_says_so(chat):
    answer = chat.stream("Hi", json_schema={"const": [1, 2]}, max_tokens=2)
    assert ("".join(answer), answer.finish_reason) == ("[1", "max_tokens")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": "{"}, "not JSON"),
        ({"json_schema": {"const": {1}}}, "not JSON"),
        ({"json_schema": []}, "is an object"),
        ({"json_schema": {"type": "person"}}, "cannot be followed.*person"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {}, "thinking": True}, "no place for thinking"),
    ],
)
def test_a_bad_schema_is_refused_at_once(chat, options, cause):
    with pytest.raises(qrt.InputError, match=cause):
        chat.stream("Hi", **options)

"""Conversations: templates of both dialects, reasoning, and a context that fills up."""

import json

import pytest

import qrt
from qrt.language.config import Config, read_config
from qrt.language.messages import Message, read_messages
from qrt.language.prompt import chat_prompts, encode_chat
from qrt.language.template import render
from qrt.tokenizing.tokenizer import open_tokenizer
from tests.kit.language import (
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

CHAT = [
    Message("system", " S "),
    Message("user", " U1 "),
    Message("assistant", " A "),
    Message("user", " U2 "),
]
STRING = "{{ m.content }}"
PARTS = "{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}{% endif %}{% endfor %}"


def each_message(body):
    return "{% for m in messages %}" + body + "|{% endfor %}"


def spelled(messages, config, **options):
    tokenizer = open_tokenizer(tokenizer_json())
    return tokenizer.spell(encode_chat(messages, tokenizer, config, **options))


@pytest.mark.parametrize(
    "body",
    [
        STRING,
        "{{ '' + m.content }}",
        "{{ m.content if m.content is string }}",
        PARTS,
        "{{ '' + m.content[0].text }}",
        "{{ raise_exception('no') if m.content is string else m.content[0].text }}",
        "{% if m.role == 'system' %}" + STRING + "{% else %}" + PARTS + "{% endif %}",
        "{% if m.content is sequence %}" + PARTS + "{% else %}" + STRING + "{% endif %}",
    ],
)
def test_a_template_gets_the_form_of_content_that_it_reads(body):
    assert render(each_message(body), CHAT, {}) == " S | U1 | A | U2 |"


def test_an_empty_message_has_the_form_of_the_others():
    messages = [Message("system", ""), Message("user", "U")]
    assert render(each_message("{{ '' + m.content[0].text }}"), messages, {}) == "|U|"


def test_a_caller_may_give_parts():
    parts = [{"type": "text", "text": "Who "}, {"type": "text", "text": "is it?"}]
    assert read_messages([{"role": "user", "content": parts}]) == read_messages("Who is it?")


def test_a_template_may_change_the_text():
    template = each_message("{{ m.content | trim | lower | tojson }}")
    assert render(template, CHAT, {}) == '"s"|"u1"|"a"|"u2"|'


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (each_message("{{ m.role }}"), "leaves out the text .* 'user'"),
        ("{{ messages[-1].content }}", "leaves out the text .* 'assistant'"),
        (each_message("{{ '' + m.content if m.role != 'user' }}"), "leaves out .* 'user'"),
        (each_message("{{ '' + m.content }}{{ raise_exception('odd') }}"), "refuses.*odd"),
        (each_message("{{ '' + m.content[0].text }}{{ raise_exception('odd') }}"), "refuses.*odd"),
        (each_message("{{ '' + m.content }}{{ 1 / 0 }}"), "ZeroDivisionError"),
    ],
)
def test_a_template_that_loses_a_text_or_fails(template, cause):
    with pytest.raises(qrt.Error, match=cause):
        render(template, CHAT, {})


@pytest.mark.parametrize("content", ["m.content", "'' + m.content", "'' + m.content[0].text"])
def test_without_a_system_role_its_text_joins_the_users(content):
    body = "{{ " + content + " if m.role != 'system' or loop.first and has_first }}"
    assert render(each_message(body), CHAT, {}) == " S \n\n U1 | A | U2 |"
    messages = [*CHAT, Message("system", "S2")]
    assert render(each_message(body), messages, {"has_first": True}) == " S | U1 | A | U2 \n\nS2|"


def test_a_template_may_refuse_the_system_role():
    body = "{{ raise_exception('no') if m.role == 'system' else m.content }}"
    assert render(each_message(body), CHAT, {}) == " S \n\n U1 | A | U2 |"


def test_a_template_may_leave_out_earlier_reasoning():
    messages = [Message("assistant", "<think>Hm.</think>"), Message("user", "U")]
    assert render(each_message("{{ m.content.split('</think>')[-1] }}"), messages, {}) == "|U|"


def test_with_no_stop_tokens_a_template_gets_the_tokenizers_end():
    tokenizer, config = open_tokenizer(sentencepiece_model()), Config(template="{{ eos_token }}")
    assert encode_chat([Message("user", "")], tokenizer, config) == [tokenizer.controls["</s>"]]


DIALECT = {
    "tools is none and absent is none and messages is not none": "True",
    "tools | tojson": "null",
    "tools | list": "[]",
    "'a,b,c' | split(',') | last": "c",
    "'a,b,c' | split(',', 1) | last": "b,c",
    "' a  b ' | split | join('+')": "a+b",
    "'a,b'.split(',')[0].upper()": "A",
    "(' a ' | lstrip) ~ (' b ' | rstrip)": "a  b",
    "('xyaxy' | lstrip('yx')) ~ ('xybxy' | rstrip('yx'))": "axyxyb",
    "'ab' is startingwith 'a' and 'ab' is endingwith('b') and 'ab' is not endingwith 'a'": "True",
    "'a\\nb' | lines | join('+')": "a+b",
    "[1] | chain([2]) | zip([3, 4]) | map('sum') | join('+')": "4+6",
    "1 is int and true is not int and 'a' | bool": "True",
    "{'a': '<é>'} | tojson": '{"a": "<é>"}',
    "strftime_now('%Y') | length": "4",
}


@pytest.mark.parametrize("expression", DIALECT)
def test_what_minijinja_and_transformers_offer(expression):
    template = "{{ " + expression + " }}\n"
    assert render(template, [Message("user", "")], {}) == DIALECT[expression] + "\n"


GEMMA = "<start_of_turn>user\n S \n\nU1<end_of_turn>\n"
FUNCTION_GEMMA = "<start_of_turn>developer\nS<end_of_turn>\n<start_of_turn>user\nU1<end_of_turn>\n"
UNUSED_AFFIXES = {"user": {"prefix": "?"}}


@pytest.mark.parametrize(
    ("metadata", "opening"),
    [
        ({"model_type": {"gemma3": {}}, "affixes": UNUSED_AFFIXES}, GEMMA),
        ({"model_type": {"gemma3n": {}}}, GEMMA),
        ({"model_type": {"function_gemma": {}}}, FUNCTION_GEMMA),
        ({}, GEMMA),
    ],
)
def test_the_built_in_template_of_a_model_type(metadata, opening):
    """The texts are those that LiteRT-LM 0.18.1 renders."""
    parts = {
        "LlmMetadataProto": message("LlmMetadata", **metadata),
        "SP_Tokenizer": sentencepiece_model(),
    }
    rest = "<start_of_turn>model\nA<end_of_turn>\n<start_of_turn>user\nU2<end_of_turn>\n"
    assert spelled(CHAT, read_config(parts)) == opening + rest + "<start_of_turn>model\n"


def test_a_containers_template_comes_before_that_of_its_type():
    metadata = message("LlmMetadata", model_type={"gemma3": {}}, template=each_message(STRING))
    assert spelled(CHAT[:2], read_config({"LlmMetadataProto": metadata})) == " S | U1 |"


def test_a_template_of_the_users_own(tmp_path):
    template = "{{ messages[0].content }}{{ '\\n' }}"
    (file := tmp_path / "own.jinja").write_text(template + "\n")
    for given in template, file, str(file):
        answer = qrt.Generator(chat_model(b"ab"), template=given, jit=False).stream("Hi")
        assert (answer.prompt_tokens, "".join(answer)) == (3, "ab")


@pytest.mark.parametrize("name", ["enable_thinking", "thinking"])
def test_the_switch_for_thinking(name):
    config = Config(template="{{ NAME | default('unset') }}".replace("NAME", name))
    found = [spelled([Message("user", "")], config, thinking=x) for x in (None, True, False)]
    assert found == ["unset", "True", "False"]


def test_a_channels_text_is_left_out_of_earlier_answers():
    config = Config(template=each_message(PARTS), channels=(("<|c>thought\n", "<c|>"),))
    messages = [Message("assistant", "<|c>thought\nHm.<c|>\n\nNo."), Message("user", "a<c|>b")]
    assert spelled(messages, config) == "No.|a<c|>b|"


def test_a_marker_of_reasoning_is_shown_though_it_is_special(tmp_path):
    description = json.loads(tokenizer_json())
    for token in description["added_tokens"]:
        token["special"] = True
    (file := tmp_path / "t.json").write_text(json.dumps(description))
    model = Network(script=(*b"a", THINK, *b"b", END)).tflite()
    assert "".join(qrt.Generator(model, tokenizer=file, jit=False).stream("a")) == "<think>b"


def turns(count):
    earlier = ((f"question {n:02}", f"answer {n:02}") for n in range(count))
    messages = [Message(*each) for turn in earlier for each in zip(("user", "assistant"), turn)]
    return [Message("system", "rules"), *messages, Message("user", "last")]


def test_the_oldest_turns_are_dropped_several_at_a_time():
    tokenizer, config, most = open_tokenizer(tokenizer_json()), Config(template=TEMPLATE), 500
    counts = []
    for length in range(40):
        messages = turns(length)
        ids, dropped = next(chat_prompts(messages, tokenizer, config, None, most))
        assert ids == encode_chat([messages[0], *messages[1 + dropped :]], tokenizer, config)
        assert messages[1 + dropped].role == "user" and len(ids) <= most
        assert bool(dropped) == (len(encode_chat(messages, tokenizer, config)) > most)
        assert not dropped or len(ids) > most // 2
        counts.append(dropped)
    assert 3 < len(set(counts)) < 8  # Each new count makes the KV cache start again.


def test_a_long_turn_is_not_dropped_along_with_a_short_one():
    messages = turns(2)
    messages[3] = Message("user", "document " * 40)
    tokenizer, config = open_tokenizer(tokenizer_json()), Config(template=TEMPLATE)
    capacity = len(encode_chat(messages, tokenizer, config)) - 1
    prompts = chat_prompts(messages, tokenizer, config, None, capacity)
    assert [prompt.dropped_messages for prompt in prompts] == [2, 4]


def as_dicts(messages):
    return [{"role": role, "content": text} for role, text in messages]


@pytest.mark.parametrize(("spare", "dropped"), [(3, 0), (2, 2), (0, 2), (-1, 2)])
def test_turns_are_dropped_only_when_the_answer_needs_their_room(spare, dropped):
    model, messages = chat_model(b"abc"), as_dicts(turns(1))
    whole = qrt.Generator(model, jit=False).stream(messages).prompt_tokens
    answer = qrt.Generator(model, context=whole + spare, jit=False).stream(messages)
    assert ("".join(answer), answer.finish_reason) == ("abc", "stop")
    assert answer.dropped_messages == dropped and (answer.prompt_tokens < whole) == bool(dropped)


def test_an_answer_that_outgrows_the_last_turn_is_cut_short():
    answer = qrt.Generator(chat_model(range(32, 127)), jit=False).stream(as_dicts(turns(1)))
    assert len("".join(answer)) == 97 - answer.prompt_tokens
    assert (answer.finish_reason, answer.dropped_messages) == ("cache_full", 2)


@pytest.mark.parametrize("question", [[], [Message("user", "Why?")]])
def test_the_last_turn_is_never_dropped(question):
    messages = as_dicts([*turns(1)[:-1], Message("user", "long" * 20), *question])
    with pytest.raises(qrt.InputError, match="KV cache holds 96"):
        qrt.Generator(chat_model(b"abc"), jit=False).stream(messages)

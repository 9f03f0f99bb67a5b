import io
import json
import os
import sys

import pytest

from qrt.language.decoder import Decoder
from qrt.language.generator import Generator
from tests.kit.language import END, Network, chat_model, tokenizer_json


@pytest.fixture
def generate(qrt, saved):
    def call(*arguments, answer=b"Yes."):
        return qrt("generate", saved(chat_model(answer), "m.litertlm"), "--no-jit", *arguments)

    return call


@pytest.fixture
def prompts(monkeypatch):
    """What each answer was asked."""
    log, stream = [], Generator.stream

    def logged(self, prompt, **options):
        log.append([message["content"] for message in prompt])
        return stream(self, prompt, **options)

    monkeypatch.setattr(Generator, "stream", logged)
    return log


@pytest.fixture
def typed(monkeypatch):
    class Keyboard(io.StringIO):
        def isatty(self):
            return True

        def readline(self):
            if (line := super().readline()) == "^C\n":
                raise KeyboardInterrupt
            return line

    return lambda text: monkeypatch.setattr("sys.stdin", Keyboard(text))


@pytest.fixture
def ctrl_c(monkeypatch):
    """Interrupts the third token."""
    calls, logits = [], Decoder.logits

    def interrupted(self, tokens):
        calls.append(tokens)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return logits(self, tokens)

    monkeypatch.setattr(Decoder, "logits", interrupted)


def test_the_answer_and_its_speed_go_apart(generate):
    done = generate("Hi")
    assert (done.status, done.out) == (0, "Yes.\n")
    assert "21 tokens in, 4 out" in done.err and "tokens/s" in done.err


def test_json(generate):
    report = generate("Hi", "--json", "--max-tokens", 2, "--top-k", 2, "--seed", 1).json
    assert report.pop("first_token_seconds") > 0 and report.pop("tokens_per_second") > 0
    expected = {"text": "Ye", "tokens": [*b"Ye"], "prompt_tokens": 21}
    assert report == expected | {"finish_reason": "max_tokens"}


def test_an_answer_cannot_drive_the_terminal(generate):
    assert generate("Hi", answer="\x1b[2J\r\x9b\t".encode()).out == "\\x1b[2J\\r\\x9b\t\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_piped_prompt(generate, prompts, monkeypatch, encoding):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("Café?\r\n".encode(encoding))))
    assert generate("--system", "Be brief.").out == "Yes.\n"
    assert prompts == [["Be brief.", "Café?"]]


@pytest.fixture
def pipe(monkeypatch):
    """The end that writes to standard input."""
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "wb") as writer:
        monkeypatch.setattr("sys.stdin", stdin)
        yield writer


@pytest.mark.parametrize(("piped", "asked"), [("Café.\r\n", "Café.\n\nWhy?"), ("\n", "Why?")])
def test_a_piped_document_comes_before_the_prompt(generate, prompts, pipe, piped, asked):
    pipe.write(piped.encode("utf-16"))
    pipe.close()
    assert generate("Why?").out == "Yes.\n"
    assert prompts == [[asked]]


def test_a_slow_pipe_is_waited_for_with_a_note(generate, prompts, pipe, monkeypatch):
    def tell(message):
        if f"< {os.devnull}" in message:
            pipe.write(b"Late.")
            pipe.close()

    monkeypatch.setattr("qrt.cli.commands.generate._QUIET_SECONDS", 0.01)
    monkeypatch.setattr("qrt.cli.terminal.tell", tell)
    generate("Why?")
    assert prompts == [["Late.\n\nWhy?"]]


def test_a_prompt_needs_no_standard_input(generate, monkeypatch):
    """It is closed, or as nohup leaves it."""
    with open(os.open(os.devnull, os.O_WRONLY)) as unreadable:
        for stdin in unreadable, None:
            monkeypatch.setattr("sys.stdin", stdin)
            done = generate("Why?")
            assert done.out == "Yes.\n" and "waiting" not in done.err
        sys.stdin.close()


def test_a_terminal_is_not_read_when_there_is_a_prompt(generate, prompts, typed):
    typed("Typed ahead\n")
    generate("Why?")
    assert prompts == [["Why?"]]


def test_stop_texts(generate):
    assert generate("Hi", "--stop", "x", "--stop", "s.").out == "Ye\n"


def test_a_template_from_a_file_and_its_switch_for_thinking(generate, saved):
    template = "{{ messages[0].content }}{{ 'Y' if enable_thinking else 'e' }}\r\n"
    arguments = "Hi", "--template", saved(template.encode("utf-8-sig"), "t.jinja")
    assert generate(*arguments, "--thinking").out == "es.\n"
    assert generate(*arguments, "--no-thinking").out == "s.\n"


def test_a_json_schema(generate, saved):
    pytest.importorskip("llguidance")
    schema = '{"const": {"a": [1]}}'
    for argument in schema, saved(schema.encode("utf-16"), "schema.json"):
        assert json.loads(generate("Hi", "--json-schema", argument).out) == {"a": [1]}
    done = generate("Hi", "--json-schema", schema, "--max-tokens", 2)
    assert done.status == 1 and "ended before its JSON did" in done.err


def test_a_chat_goes_on_when_the_context_is_full(generate, typed):
    typed("A\n" * 6)
    done = generate()
    assert done.out == "Yes.\n" * 6 and "messages are left out" in done.err


@pytest.mark.skipif(os.name == "nt", reason="NUL counts as a terminal")
def test_a_closed_standard_input_is_an_empty_prompt(generate, monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    assert "the prompt is empty" in generate().err
    sys.stdin.close()


def test_a_chat_remembers_and_survives_an_interruption(generate, prompts, typed, ctrl_c):
    typed(f"A\n\n{'long' * 30}\n^C\nB\n/new\nC\n")
    done = generate()
    assert (done.status, done.out) == (0, "Ye\nYes.\nYes.\n")
    assert "KV cache holds 96" in done.err
    assert prompts[-2:] == [["A", "Ye", "B"], ["C"]]


def test_an_interrupted_answer_is_still_reported(generate, ctrl_c):
    done = generate("Hi", "--json")
    report = json.loads(done.out)
    assert (done.status, report["text"], report["finish_reason"]) == (130, "Ye", "interrupted")


def test_a_tflite_with_a_tokenizer(qrt, saved):
    model = saved(Network(script=(*b"abc", END)).tflite())
    arguments = "generate", model, "a", "--no-jit"
    refused = qrt(*arguments)
    assert refused.status == 1 and "model with --tokenizer," in refused.err
    done = qrt(*arguments, "--tokenizer", saved(tokenizer_json(), "t.json"))
    assert done.out == "bc\n" and "no chat template" in done.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "the prompt is empty"),
        (["Hi", "--raw", "--system", "x"], "--system needs"),
        (["Hi", "--tokenizer", "absent.json"], "absent.json: No such file"),
        (["Hi", "--top-p", "2"], "top_p"),
        (["Hi", "--repetition-penalty", "0"], "repetition_penalty"),
        (["Hi", "--context", "8"], "give more context"),
        (["Hi", "--raw", "--thinking"], "a raw prompt"),
        (["Hi", "--template", "absent.jinja"], "absent.jinja: No such file"),
        (["Hi", "--json-schema", "absent.json"], "absent.json: No such file"),
    ],
)
def test_mistakes(generate, arguments, message):
    done = generate(*arguments)
    assert (done.status, done.out) == (1, "") and message in done.err


def test_a_model_that_is_no_language_model(qrt):
    assert "not a language model" in qrt("generate", "models/digits_int8.tflite", "Hi").err

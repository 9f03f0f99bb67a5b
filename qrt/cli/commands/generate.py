"""Answer a prompt with a language model, or chat with it.

The answer streams to standard output, and its speed goes to standard error. What is piped in
comes before the PROMPT. With neither, a chat starts: Ctrl-C stops an answer, and Ctrl-D leaves.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from qrt.cli import options, terminal
from qrt.errors import InputError, naming
from qrt.io.files import decode, describe
from qrt.language.generator import Answer, Generator

EXAMPLES = """
qrt generate model.litertlm "Why is the sky blue?"
qrt generate model.task --system "Answer in French." --temperature 0.7
qrt generate model.litertlm "Who wrote this?" --json-schema person.json < letter.txt
qrt generate model.tflite "Once upon a time" --raw --tokenizer tokenizer.json
"""

Message = dict[str, str]

_NEW_CHAT = "/new"
_QUIET_SECONDS = 2  # after which a wait for standard input is explained


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help=".litertlm, .task, or .tflite with --tokenizer")
    add("prompt", nargs="?", metavar="PROMPT")
    add("--system", metavar="TEXT", help="instructions that come before the conversation")
    add("--raw", action="store_true", help="continue the prompt itself, with no chat template")
    add("--max-tokens", type=options.positive, metavar="N", help="default: until the cache is full")
    summary = "a text that ends the answer; may be repeated"
    add("--stop", action="append", metavar="TEXT", help=summary)
    summary = "let the model reason before it answers (default: as its template says)"
    add("--thinking", action="store_true", default=None, help=summary)
    summary = "make it answer at once"
    add("--no-thinking", action="store_false", default=None, dest="thinking", help=summary)
    summary = "answer in JSON that follows this schema: a file, or the JSON itself"
    add("--json-schema", metavar="SCHEMA", help=summary)
    add = parser.add_argument_group(
        "sampling",
        "The defaults are the model's own. If it has none, the likeliest token is taken.",
    ).add_argument
    add("--temperature", type=options.number, metavar="T", help="0 takes the likeliest token")
    add("--top-k", type=options.natural, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=options.number, metavar="P", help="among the fewest that add up to P")
    summary = "above 1, tokens that the answer already has are less likely"
    add("--repetition-penalty", type=options.number, metavar="R", help=summary)
    add("--seed", type=options.natural, metavar="N", help="makes the sampling repeatable")
    group = parser.add_argument_group("model options")
    add = group.add_argument
    summary = "a tokenizer.json, a SentencePiece model, or a Hugging Face folder"
    add("--tokenizer", type=Path, metavar="PATH", help=summary)
    summary = "a chat template in place of the model's: a file, or the Jinja itself"
    add("--template", metavar="TEMPLATE", help=summary)
    summary = "the most tokens that the KV cache holds (default: all that the model's can)"
    add("--context", type=options.positive, metavar="N", help=summary)
    summary = "cores to use (default: as many as pay)"
    add("--threads", type=options.positive, metavar="N", help=summary)
    options.add_precision_option(group)
    add("--no-jit", action="store_true", help="run the NumPy kernels only")
    options.add_compiled_option(group)


def main(arguments: argparse.Namespace) -> int:
    for flag, value in ("--system", arguments.system), ("--template", arguments.template):
        if arguments.raw and value is not None:
            raise InputError(f"{flag} needs the chat template, which --raw leaves out")
    if arguments.json_schema is not None:
        arguments.json_schema = _schema_text(arguments.json_schema)
    generator = Generator(
        arguments.model,
        tokenizer=arguments.tokenizer,
        template=arguments.template,
        context=arguments.context,
        threads=arguments.threads,
        precision=arguments.precision,
        jit=not arguments.no_jit,
        compiled=arguments.compiled,
    )
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    if arguments.prompt is None and sys.stdin.isatty():
        _chat(generator, opening, arguments)
        return 0
    text = _with_piped_text(arguments.prompt)
    if not text.strip():
        raise InputError("the prompt is empty: give it as an argument, or pipe it in")
    answer = _ask(generator, opening, text, arguments)
    _note_a_missing_template(generator, arguments)
    _show(answer, arguments.json)
    if arguments.json_schema is not None and answer.finish_reason != "stop":
        raise InputError(
            "the answer ended before its JSON did: allow more tokens, or bound the schema's "
            "values with maxLength and maxItems"
        )
    return 0


def _schema_text(argument: str) -> str:
    if argument.lstrip().startswith("{"):
        return argument
    try:
        with naming(argument):
            return decode(Path(argument).read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the schema: {describe(error)}") from error


def _with_piped_text(prompt: str | None) -> str:
    """A document comes first, so that the question is the last thing that the model reads."""
    if sys.stdin.isatty():
        return prompt or ""
    hint = f"waiting for standard input to end; to answer the prompt alone, add < {os.devnull}"
    notice, content = threading.Timer(_QUIET_SECONDS, terminal.tell, [hint]), b""
    try:
        if prompt is not None:  # A script may have inherited a pipe that nobody closes.
            notice.start()
        with contextlib.suppress(OSError):  # nohup leaves an input that cannot be read
            content = sys.stdin.buffer.read()
    finally:
        notice.cancel()
    with naming("standard input"):
        document = decode(content).replace("\r\n", "\n").removesuffix("\n")
    return "\n\n".join(text for text in (document, prompt) if text and not text.isspace())


def _chat(generator: Generator, opening: Sequence[Message], arguments: argparse.Namespace) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (it gives `input` editing and history)
    # An answer that is not generated checks the tokenizer and the options before the user types.
    _ask(generator, opening, "?", arguments)
    _note_a_missing_template(generator, arguments)
    terminal.tell(f"Ctrl-C stops an answer, {_NEW_CHAT} starts again, and Ctrl-D leaves")
    history, dropped = list(opening), 0
    while (text := _read_line()) is not None:
        if text.strip() == _NEW_CHAT:
            history, dropped = list(opening), 0
        elif text.strip():
            try:
                answer = _ask(generator, history, text, arguments)
            except InputError as error:
                terminal.tell(f"error: {error}")
                continue
            with contextlib.suppress(KeyboardInterrupt):
                _show(answer, arguments.json)
            if (count := answer.dropped_messages) > dropped:
                terminal.tell(f"the context is full, so the oldest {count} messages are left out")
            dropped = count
            history.append({"role": "user", "content": text})
            history.append({"role": "assistant", "content": answer.text})


def _read_line() -> str | None:
    try:
        if sys.stdout.isatty():
            return input("> ")
        print("> ", end="", file=sys.stderr, flush=True)
        return input()
    except KeyboardInterrupt:  # which may have been meant for an answer that had just ended
        print(file=sys.stderr)
        terminal.tell("Ctrl-D leaves")
        return ""
    except EOFError:
        print(file=sys.stderr)
        return None


def _ask(
    generator: Generator, history: Sequence[Message], text: str, arguments: argparse.Namespace
) -> Answer:
    return generator.stream(
        text if arguments.raw else [*history, {"role": "user", "content": text}],
        raw=arguments.raw,
        thinking=arguments.thinking,
        json_schema=arguments.json_schema,
        stop=arguments.stop,
        max_tokens=arguments.max_tokens,
        temperature=arguments.temperature,
        top_k=arguments.top_k,
        top_p=arguments.top_p,
        repetition_penalty=arguments.repetition_penalty,
        seed=arguments.seed,
    )


def _note_a_missing_template(generator: Generator, arguments: argparse.Namespace) -> None:
    if not (generator.has_template or arguments.raw):
        terminal.tell(
            "the model has no chat template, so it continues the text as it is. "
            "Give one with --template, or a Hugging Face folder with --tokenizer"
        )


def _show(answer: Answer, as_json: bool) -> None:
    """What has come of an interrupted answer is reported too."""
    try:
        for piece in answer:
            if not as_json:
                terminal.show_piece(piece)
    except KeyboardInterrupt:
        answer.finish_reason = "interrupted"
        _report(answer, as_json)
        raise
    _report(answer, as_json)


def _report(answer: Answer, as_json: bool) -> None:
    first, later = next(iter(answer.seconds), None), answer.seconds[1:]
    rate = len(later) / sum(later) if later else None
    if as_json:
        report = {
            "text": answer.text,
            "tokens": answer.tokens,
            "prompt_tokens": answer.prompt_tokens,
            "finish_reason": answer.finish_reason,
            "first_token_seconds": first,
            "tokens_per_second": rate,
        }
        terminal.show_json(report)
        return
    terminal.show_piece("" if answer.text.endswith("\n") else "\n")
    summary = f"{answer.prompt_tokens:,} tokens in, {len(answer.tokens):,} out"
    if first is not None:
        summary += f"; the first after {first:.2f} s"
    if rate is not None:
        summary += f", then {rate:.1f} tokens/s"
    terminal.tell(summary)
    if answer.finish_reason == "cache_full":
        terminal.warn("the answer is cut short: the model's KV cache is full")

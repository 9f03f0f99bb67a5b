"""From a text or a conversation to a prompt's token ids."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from qrt.errors import InputError, ModelError
from qrt.language.config import Config, Token
from qrt.language.isolation import ask_sandbox
from qrt.tokenizing.extra import library
from qrt.tokenizing.tokenizer import Piece, Tokenizer

Message = Mapping[str, str]

TEMPLATE_SECONDS = 10

_SURROGATES = re.compile("[\ud800-\udfff]")
_STAND_INS = range(0xD800, 0xDC00)  # no text has a surrogate, and JSON joins no two of these
# Templates look for these in earlier answers, to leave the model's reasoning out.
_REASONING_MARKERS = re.compile("(</?think>)")
# Hugging Face marks answers with these tags for training. They print nothing.
_GENERATION_TAGS = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


def encode_text(text: str, tokenizer: Tokenizer, config: Config) -> list[int]:
    _require_text(text)
    return _start(tokenizer, config) + tokenizer.encode([text])


def encode_chat(messages: Sequence[Message], tokenizer: Tokenizer, config: Config) -> list[int]:
    """The conversation, up to where the model's next answer starts."""
    _check(messages)
    # While the template runs, stand-ins hide each character that could open a control token.
    openers = sorted({ord(text[0]) for text in tokenizer.controls if text})
    hide, show = dict(zip(openers, _STAND_INS)), dict(zip(_STAND_INS, openers))
    hidden = [_hidden(message, hide) for message in messages]
    start = _start(tokenizer, config)
    if config.template:
        variables = {"bos_token": tokenizer.spell(start), "eos_token": _end(tokenizer, config)}
        markup = _render(config.template, hidden, {**variables, **config.template_variables})
    else:
        markup = _with_affixes(hidden, config)
    pieces: list[Piece] = [
        piece if isinstance(piece, int) else _SURROGATES.sub("", piece.translate(show))
        for piece in tokenizer.split(markup)
    ]
    ids = tokenizer.encode(pieces)
    template_decides = config.template and config.start is None
    return ids if template_decides or ids[: len(start)] == start else start + ids


def ids_of(token: Token, tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode(tokenizer.split(token)) if isinstance(token, str) else list(token)


def _start(tokenizer: Tokenizer, config: Config) -> list[int]:
    return ids_of(tokenizer.start if config.start is None else config.start, tokenizer)


def _end(tokenizer: Tokenizer, config: Config) -> str:
    texts = (stop if isinstance(stop, str) else tokenizer.spell(stop) for stop in config.stops)
    return next((text for text in texts if text in tokenizer.controls), "")


def _check(messages: Sequence[Message]) -> None:
    example = "[{'role': 'user', 'content': 'Hello'}]"
    if not (isinstance(messages, Sequence) and messages):
        raise InputError(f"a prompt is a text, or a list of messages such as {example}")
    for message in messages:
        if not (isinstance(message, Mapping) and message.keys() >= {"role", "content"}):
            raise InputError(f"each message has a role and a content, as in {example}")
        if not (isinstance(message["role"], str) and message["role"].isidentifier()):
            raise InputError(f"{message['role']!r} is no role: use system, user or assistant")
        _require_text(message["content"])


def _require_text(text: object) -> None:
    if not isinstance(text, str):
        raise InputError(f"the prompt must be text, not {type(text).__name__}")
    if _SURROGATES.search(text):
        raise InputError("the prompt has bytes that are not text: give it as UTF-8")


def _hidden(message: Message, hide: Mapping[int, int]) -> Message:
    role, content = message["role"], message["content"]
    parts = _REASONING_MARKERS.split(content) if role == "assistant" else [content]
    texts = (part if at % 2 else part.translate(hide) for at, part in enumerate(parts))
    return {"role": role, "content": "".join(texts)}


def _with_affixes(messages: Sequence[Message], config: Config) -> str:
    """A role without affixes is written as it is. An answer must still be seen to end."""
    affixes = config.affixes
    if not affixes:
        return config.preamble + "\n\n".join(message["content"] for message in messages)
    ending = next((stop for stop in config.stops if isinstance(stop, str)), "")
    affixes = {"assistant": ("", ending), "system": ("", "\n\n"), **affixes}
    turns = [config.preamble]
    for message in messages:
        if message["role"] not in affixes:
            raise InputError(f"the model has no role {message['role']!r}, only {list(affixes)}")
        prefix, suffix = affixes[message["role"]]
        turns += prefix, message["content"], suffix
    return "".join(turns) + affixes["assistant"][0]


def _render(template: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    library("jinja2")
    template = _GENERATION_TAGS.sub(
        lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], template
    )
    variables = {"messages": messages, "add_generation_prompt": True, **variables}
    request = json.dumps({"template": template, "variables": variables}).encode()
    reply = json.loads(ask_sandbox(request, TEMPLATE_SECONDS))
    if "refusal" in reply:
        raise InputError(f"the model's chat template refuses the messages: {reply['refusal']}")
    if "error" in reply:
        raise ModelError(f"the model's chat template failed: {reply['error']}")
    return reply["text"]

"""From a text or a conversation to a prompt's token ids."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from qrt.errors import InputError
from qrt.language.config import Config, Token
from qrt.language.messages import SURROGATES, Message, checked_text, cuts, starting_at
from qrt.language.template import render
from qrt.tokenizing.tokenizer import Piece, Tokenizer

_STAND_INS = range(0xD800, 0xDC00)  # no text has a surrogate, and JSON joins no two of these
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # the names that templates have for it
_MARKUP_TOKENS = 4  # about as many as a template puts around a message
_CUTS_PER_PROMPT = 3


def encode_text(text: str, tokenizer: Tokenizer, config: Config) -> list[int]:
    return _start(tokenizer, config) + tokenizer.encode([checked_text(text)])


def encode_chat(
    messages: Sequence[Message], tokenizer: Tokenizer, config: Config, thinking: bool | None = None
) -> list[int]:
    """The conversation, up to where the model's next answer starts."""
    # While the template runs, stand-ins hide each character that could open a control token.
    openers = sorted({ord(text[0]) for text in tokenizer.controls if text})
    hide, show = dict(zip(openers, _STAND_INS)), dict(zip(_STAND_INS, openers))
    hidden = [_hidden(_without_reasoning(each, config), hide, config) for each in messages]
    start = _start(tokenizer, config)
    if config.template:
        variables: dict[str, Any] = {
            "bos_token": tokenizer.spell(start),
            "eos_token": _end(tokenizer, config),
            **config.template_variables,
        }
        if thinking is not None:
            variables |= dict.fromkeys(_THINKING_SWITCHES, thinking)
        markup = render(config.template, hidden, variables)
    else:
        markup = _with_affixes(hidden, config)
    pieces: list[Piece] = [
        piece if isinstance(piece, int) else SURROGATES.sub("", piece.translate(show))
        for piece in tokenizer.split(markup)
    ]
    ids = tokenizer.encode(pieces)
    template_decides = config.template and config.start is None
    return ids if template_decides or ids[: len(start)] == start else start + ids


def encode_latest_turns(
    messages: Sequence[Message],
    tokenizer: Tokenizer,
    config: Config,
    thinking: bool | None,
    most: int,
) -> tuple[list[int], int]:
    """Drop the oldest turns, but never the last, until there are `most` tokens or fewer.

    Returns the ids, and how many messages were dropped.
    """

    @functools.cache
    def ids_from(cut: int) -> list[int]:
        return encode_chat(starting_at(messages, cut), tokenizer, config, thinking)

    def fits(cut: int) -> bool:
        return len(ids_from(cut)) <= most

    def length(message: Message) -> int:
        return _MARKUP_TOKENS + len(tokenizer.encode([_without_reasoning(message, config).text]))

    cut = 0
    if not fits(cut):
        places = cuts(messages, length, most // _CUTS_PER_PROMPT)
        cut = places[bisect.bisect_left(places, True, hi=len(places) - 1, key=fits)]
    return ids_from(cut), len(messages) - len(starting_at(messages, cut))


def ids_of(token: Token, tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode(tokenizer.split(token)) if isinstance(token, str) else list(token)


def _start(tokenizer: Tokenizer, config: Config) -> list[int]:
    return ids_of(tokenizer.start if config.start is None else config.start, tokenizer)


def _end(tokenizer: Tokenizer, config: Config) -> str:
    texts = (stop if isinstance(stop, str) else tokenizer.spell(stop) for stop in config.stops)
    return next((text for text in texts if text in tokenizer.controls), "")


def _without_reasoning(message: Message, config: Config) -> Message:
    """LiteRT-LM keeps a channel's text out of an answer, so its templates do not remove it."""
    role, text = message
    for _, end in config.channels:
        if role == "assistant" and end in text:
            text = text.rpartition(end)[2].lstrip("\n")
    return Message(role, text)


def _hidden(message: Message, hide: Mapping[int, int], config: Config) -> Message:
    """Other templates look for the markers of reasoning in earlier answers, to leave it out."""
    role, text = message
    markers = "|".join(map(re.escape, config.reasoning_markers))
    parts = re.split(f"({markers})", text) if role == "assistant" else [text]
    texts = (part if at % 2 else part.translate(hide) for at, part in enumerate(parts))
    return Message(role, "".join(texts))


def _with_affixes(messages: Sequence[Message], config: Config) -> str:
    """An answer must be seen to end. A model with no system role reads it in the next turn."""
    if not config.affixes:
        return config.preamble + "\n\n".join(message.text for message in messages)
    ending = next((stop for stop in config.stops if isinstance(stop, str)), "")
    affixes = {"assistant": ("", ending), **config.affixes}
    turns, instructions = [config.preamble], ""
    for role, text in messages:
        if role in affixes:
            prefix, suffix = affixes[role]
            turns += prefix, instructions, text.strip() if config.trims else text, suffix
            instructions = ""
        elif role == "system":
            instructions += f"{text}\n\n"
        else:
            raise InputError(f"the model has no role {role!r}: use system, user or assistant")
    return "".join(turns) + instructions + affixes["assistant"][0]

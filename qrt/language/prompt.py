"""From a text or a conversation to a prompt's token ids."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from qrt.errors import InputError
from qrt.language.config import Config
from qrt.language.messages import (
    SURROGATES,
    Message,
    checked_text,
    cuts,
    said_by_the_user,
    starting_at,
)
from qrt.language.template import render
from qrt.tokenizing.tokenizer import Piece, Tokenizer

_STAND_INS = range(0xD800, 0xDC00)  # no text has a surrogate, and JSON joins no two of these
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # the names that templates have for it
_MARKUP_TOKENS = 4  # about as many as a template puts around a message
_CUTS_PER_CONTEXT = 3


class Prompt(NamedTuple):
    ids: list[int]
    dropped_messages: int = 0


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


def chat_prompts(
    messages: Sequence[Message],
    tokenizer: Tokenizer,
    config: Config,
    thinking: bool | None,
    capacity: int,
) -> Iterator[Prompt]:
    """As much of the conversation as fits, and then ever less of it, for an answer that needs room.

    The last prompt has only the instructions and the last turn, whether it fits or not.
    """

    @functools.cache
    def prompt_from(cut: int) -> Prompt:
        kept = starting_at(messages, cut)
        return Prompt(encode_chat(kept, tokenizer, config, thinking), len(messages) - len(kept))

    def fits(cut: int) -> bool:
        return len(prompt_from(cut).ids) <= capacity

    def length(message: Message) -> int:
        return _MARKUP_TOKENS + len(tokenizer.encode([_without_reasoning(message, config).text]))

    if fits(0):  # Most answers need no other prompt, so the cuts are found only afterwards.
        yield prompt_from(0)
    places = cuts(messages, length, capacity // _CUTS_PER_CONTEXT)
    first = 1 if fits(0) else bisect.bisect_left(places, True, hi=len(places) - 1, key=fits)
    yield from map(prompt_from, places[first:])


def _start(tokenizer: Tokenizer, config: Config) -> list[int]:
    token = tokenizer.start if config.start is None else config.start
    return tokenizer.encode(tokenizer.split(token)) if isinstance(token, str) else list(token)


def _end(tokenizer: Tokenizer, config: Config) -> str:
    stops = *config.stops, tokenizer.frame.end
    texts = (stop if isinstance(stop, str) else tokenizer.spell(stop) for stop in stops)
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
    if not config.affixes:
        return config.preamble + "\n\n".join(message.text for message in messages)
    # An answer must be seen to end.
    ending = next((stop for stop in config.stops if isinstance(stop, str)), "")
    affixes = {"assistant": ("", ending), **config.affixes}
    if config.trims:
        messages = [Message(r, text.strip() if r in affixes else text) for r, text in messages]
    unknown = {at for at, x in enumerate(messages) if x.is_instruction and x.role not in affixes}
    turns = [config.preamble]
    for role, text in said_by_the_user(messages, unknown):
        if role not in affixes:
            raise InputError(f"the model has no role {role!r}: use system, user or assistant")
        prefix, suffix = affixes[role]
        turns += prefix, text, suffix
    return "".join(turns) + affixes["assistant"][0]

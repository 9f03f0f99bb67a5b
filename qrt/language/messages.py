"""A conversation: what a caller may pass as one, and how it is made to suit a model."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from qrt.errors import InputError, UnsupportedError

SURROGATES = re.compile("[\ud800-\udfff]")

_EXAMPLE = "[{'role': 'user', 'content': 'Hello'}]"
_EXAMPLE_PARTS = "[{'type': 'text', 'text': 'Hello'}]"


class Message(NamedTuple):
    role: str
    text: str

    @property
    def is_instruction(self) -> bool:
        return self.role in ("system", "developer")


def read_messages(prompt: str | Sequence[Mapping[str, Any]]) -> list[Message]:
    """A text is the user's. A content that is a list of parts is joined."""
    if isinstance(prompt, str):
        return [Message("user", checked_text(prompt))]
    if not (isinstance(prompt, Sequence) and prompt):
        raise InputError(f"a prompt is a text, or a list of messages such as {_EXAMPLE}")
    return [_read_message(message) for message in prompt]


def checked_text(text: object) -> str:
    if not isinstance(text, str):
        raise InputError(f"the prompt must be text, not {type(text).__name__}")
    if SURROGATES.search(text):
        raise InputError("the prompt has bytes that are not text: give it as UTF-8")
    return text


def said_by_the_user(messages: Sequence[Message], positions: Collection[int]) -> list[Message]:
    """For a model that lacks their role, the messages at `positions` join the user's turn."""
    joined: list[Message] = []
    for at, message in enumerate(messages):
        role, text = "user" if at in positions else message.role, message.text
        is_beside_one = at in positions or at - 1 in positions
        if is_beside_one and joined and joined[-1].role == role == "user":
            text = f"{joined.pop().text}\n\n{text}"
        joined.append(Message(role, text))
    return joined


def cuts(messages: Sequence[Message], length: Callable[[Message], int], step: int) -> list[int]:
    """Where a conversation may start: at 0, then at most `step` or one turn apart, up to its last.

    These places stay as the conversation grows, so several prompts in a row start alike, and
    reuse the KV cache. Dropping one more turn each time would compute every prompt anew.
    """
    starts = _turn_starts(messages)
    places, passed = [0], 0
    for start, end in itertools.pairwise(starts):
        turn = sum(length(each) for each in messages[start:end] if not each.is_instruction)
        if passed and passed + turn > step:
            places.append(start)
            passed = 0
        passed += turn
    return [*places, starts[-1]] if starts[-1] else places


def starting_at(messages: Sequence[Message], cut: int) -> list[Message]:
    """Instructions are never dropped."""
    return [each for at, each in enumerate(messages) if at >= cut or each.is_instruction]


def _turn_starts(messages: Sequence[Message]) -> list[int]:
    """A user's messages in a row, such as a document and a question, are in one turn."""
    roles = [(at, each.role) for at, each in enumerate(messages) if not each.is_instruction]
    pairs = itertools.pairwise(roles)
    return [0, *(at for (_, before), (at, role) in pairs if role == "user" and before != "user")]


def _read_message(message: object) -> Message:
    if not (isinstance(message, Mapping) and message.keys() >= {"role", "content"}):
        raise InputError(f"each message has a role and a content, as in {_EXAMPLE}")
    role, content = message["role"], message["content"]
    if not (isinstance(role, str) and role.isidentifier()):
        raise InputError(f"{role!r} is no role: use system, user or assistant")
    if isinstance(content, (list, tuple)):
        content = "".join(map(_text_of_part, content))
    return Message(role, checked_text(content))


def _text_of_part(part: object) -> str:
    if isinstance(part, Mapping) and part.get("type", "text") != "text":
        raise UnsupportedError(f"a message has a part of type {part['type']!r}: only text is read")
    if not (isinstance(part, Mapping) and "text" in part):
        raise InputError(f"a content is a text, or a list of parts such as {_EXAMPLE_PARTS}")
    return checked_text(part["text"])

"""Writing a conversation with a Jinja template, whichever form of content that reads."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from qrt.errors import InputError, ModelError
from qrt.language.isolation import ask_sandbox
from qrt.language.messages import Message, said_by_the_user

TEMPLATE_SECONDS = 10

# It stands for the text of a message. No trimming, escaping or change of case alters digits.
_PROBE = "7301{:08}"
_PROBES = re.compile(r"7301\d{8}")


def render(template: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    """The conversation, up to where the model's next answer starts."""
    try:
        as_parts, lost = _probe(template, messages, variables)
    except InputError:  # Some templates say so when they have no system role.
        if not (lost := [at for at, message in enumerate(messages) if message.is_instruction]):
            raise
    if roles := [messages[at].role for at in lost if not messages[at].is_instruction]:
        raise ModelError(
            f"the chat template leaves out the text of a message with the role {roles[-1]!r}: "
            "give one that writes it, with --template or template="
        )
    if lost:  # The model has no system role, or has it only at the start.
        return render(template, said_by_the_user(messages, lost), variables)
    return _text(_ask(template, messages, as_parts, variables))


def _probe(
    template: str, messages: Sequence[Message], variables: Mapping[str, Any]
) -> tuple[set[str], list[int]]:
    """The roles whose content it reads as parts, and the messages that it leaves out either way.

    A template that gets content in the wrong form often just writes nothing, so it must be tried.
    """
    probes = [Message(message.role, _PROBE.format(at)) for at, message in enumerate(messages)]
    # Strings come first, since a template that expects one would print a list as Python does.
    with_strings = _ask(template, probes, (), variables)
    if "text" in with_strings:
        as_parts = {messages[at].role for at in _lost(messages, with_strings["text"])}
    else:
        as_parts = {message.role for message in messages}
    with_parts = _ask(template, probes, as_parts, variables) if as_parts else with_strings
    # If parts fail, the cause is what strings lost.
    probed = with_parts["text"] if "text" in with_parts else _text(with_strings, with_parts)
    return as_parts, _lost(messages, probed)


def _lost(messages: Sequence[Message], probed: str) -> list[int]:
    written = set(_PROBES.findall(probed))
    return [at for at, x in enumerate(messages) if x.text and _PROBE.format(at) not in written]


def _ask(
    template: str,
    messages: Sequence[Message],
    as_parts: Collection[str],
    variables: Mapping[str, Any],
) -> dict[str, str]:
    conversation = [
        {"role": role, "content": [{"type": "text", "text": text}] if role in as_parts else text}
        for role, text in messages
    ]
    variables = {**variables, "messages": conversation, "add_generation_prompt": True}
    request = json.dumps({"template": template, "variables": variables}).encode()
    return json.loads(ask_sandbox(request, TEMPLATE_SECONDS))


def _text(*replies: Mapping[str, str]) -> str:
    """That of the first reply. If it has none, all of them tell why."""
    if "text" in replies[0]:
        return replies[0]["text"]
    if refusals := [reply["refusal"] for reply in replies if "refusal" in reply]:
        raise InputError(f"the chat template refuses the messages: {refusals[0]}")
    errors = dict.fromkeys(reply["error"] for reply in replies)
    raise ModelError(f"the chat template failed: {'; with content as parts, '.join(errors)}")

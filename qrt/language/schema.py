"""Holding an answer to a JSON Schema, through llguidance."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from qrt.errors import InputError
from qrt.tokenizing.extra import library
from qrt.tokenizing.tokenizer import Tokenizer

# Where any whitespace is allowed, a model can go on writing nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NOT_TEXT = b"\xff"  # what llguidance takes a special token to start with


class Vocabulary:
    """A model's tokens as llguidance reads them. `excluded` ones are never part of the JSON."""

    def __init__(self, tokenizer: Tokenizer, size: int, excluded: Collection[int]) -> None:
        llguidance = library("llguidance")
        self._tokenizer = tokenizer
        self._bytes = {
            id: data
            for id, data in tokenizer.token_bytes().items()
            if data and id < size and id not in excluded
        }
        # llguidance needs a token that ends the text. Models have none or several, so it gets
        # one of its own, past theirs.
        self.eos_token_id, self.bos_token_id = size, None
        self.tokens = [self._bytes.get(id) or _NOT_TEXT + b"<%d>" % id for id in range(size + 1)]
        self.library_tokenizer = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(self), slices=llguidance.LLTokenizer.json_slices()
        )

    def __call__(self, given: str | bytes) -> list[int]:
        """The tokens of a text that the schema dictates, such as a key."""
        text = given if isinstance(given, str) else given.decode()
        ids = self._tokenizer.encode([text])
        if b"".join(self._bytes.get(id, _NOT_TEXT) for id in ids) == text.encode():
            return ids
        # The tokenizer changed the text, as by putting a space before it.
        return self.library_tokenizer.greedy_tokenize(text)


class JsonConstraint:
    """Follows one answer, and tells which tokens keep it valid."""

    def __init__(self, schema: Mapping[str, Any] | str, vocabulary: Vocabulary) -> None:
        llguidance = library("llguidance")
        grammar = llguidance.LLMatcher.grammar_from_json_schema(_as_json(schema), _LAYOUT)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        self._matcher = llguidance.LLMatcher(
            vocabulary.library_tokenizer, grammar, log_level=0, limits=limits
        )
        self._check()

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def mask(self, logits: np.ndarray, stops: Collection[int]) -> None:
        """A stop token ends a value that could go on, such as a number."""
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)] != 0
        self._check()
        allowed[[id for id in stops if 0 <= id < len(logits)]] = self._matcher.is_accepting()
        logits[~allowed] = -np.inf

    def append(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().partition("\n")[0]
            raise InputError(f"the JSON schema cannot be followed: {cause}")


def _as_json(schema: Mapping[str, Any] | str) -> str:
    try:
        value = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(value, Mapping):
            return json.dumps(dict(value), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the schema is not JSON: {error}") from error
    raise InputError('a JSON schema is an object, such as {"type": "object"}')

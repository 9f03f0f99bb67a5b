"""Holding an answer to a JSON Schema, through llguidance."""

from __future__ import annotations

import functools
import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from qrt.errors import InputError
from qrt.tokenizing.extra import library
from qrt.tokenizing.tokenizer import Tokenizer

# Where any whitespace is allowed, a model can go on writing nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LONGEST_TOKEN = 32  # bytes; a longer one is spelled with several
_NOT_TEXT = b"\xff"  # what llguidance takes a special token to start with


def json_vocabulary(tokenizer: Tokenizer, size: int, excluded: Collection[int]) -> Any:
    """A model's tokens, as llguidance's LLTokenizer. `excluded` ones are never part of the JSON."""
    llguidance = library("llguidance")
    tokens = llguidance.TokenizerWrapper(_Tokens(tokenizer, size, excluded))
    return llguidance.LLTokenizer(tokens, slices=llguidance.LLTokenizer.json_slices())


class _Tokens:
    """What llguidance reads of a tokenizer. It needs one token that ends the text, and models have
    none or several, so it gets its own, past theirs."""

    def __init__(self, tokenizer: Tokenizer, size: int, excluded: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id, self.bos_token_id = size, None
        self.tokens = [_NOT_TEXT + b"<%d>" % id for id in range(size + 1)]
        for id, data in tokenizer.token_bytes().items():
            if data and id < size and id not in excluded:
                self.tokens[id] = data

    def __call__(self, given: str | bytes) -> list[int]:
        """The tokens of a text that the schema dictates, such as a key."""
        data = given.encode() if isinstance(given, str) else given
        ids = [id for id in self._tokenizer.encode([data.decode()]) if id < len(self.tokens)]
        # A tokenizer may change the text, as by putting a space before it.
        is_exact = b"".join(self.tokens[id] for id in ids) == data
        return ids if is_exact else self._longest_first(data)

    @functools.cached_property
    def _ids(self) -> dict[bytes, int]:
        return {data: id for id, data in enumerate(self.tokens)}

    def _longest_first(self, data: bytes) -> list[int]:
        ids = []
        while data:
            starts = (data[:length] for length in range(_LONGEST_TOKEN, 0, -1))
            token = next(filter(self._ids.__contains__, starts), None)
            if token is None:
                break
            ids.append(self._ids[token])
            data = data[len(token) :]
        return ids


class JsonConstraint:
    """Follows one answer, and tells which tokens keep it valid."""

    def __init__(self, schema: Mapping[str, Any] | str, vocabulary: Any) -> None:
        llguidance = library("llguidance")
        grammar = llguidance.LLMatcher.grammar_from_json_schema(_as_json(schema), _LAYOUT)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        self._matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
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

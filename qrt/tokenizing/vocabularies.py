"""Plain lists of tokens, as the tokenizer.json that each stands for."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from qrt.errors import ModelError

_LONGEST_WORD = 100  # BERT takes a longer one for unknown
_CAPITALIZED = re.compile(r"[A-Z][a-z]+")


def wordpiece(content: bytes) -> bytes:
    """BERT's vocab.txt, with a token on each line. It is uncased if it has no capitalized word."""
    ids = {token: id for id, token in enumerate(_lines(content))}
    _require(ids, "[UNK]", "[CLS]", "[SEP]")
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "strip_accents": None,  # which follows `lowercase`
        "lowercase": not any(map(_CAPITALIZED.fullmatch, ids)),
    }
    model = {
        "type": "WordPiece",
        "vocab": ids,
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": _LONGEST_WORD,
    }
    return _description(model, normalizer, {"type": "BertPreTokenizer"}, ["[CLS]"], ["[SEP]"])


def words(content: bytes, delimiter: str) -> bytes:
    """The vocabulary of MediaPipe's regex tokenizer, with a word and its id on each line."""
    try:
        pairs = (line.rstrip().rsplit(" ", 1) for line in _lines(content) if line.strip())
        ids = {word: int(id) for word, id in pairs}
    except ValueError as error:
        raise ModelError("each of its lines must have a word and its id") from error
    _require(ids, "<UNKNOWN>")
    model = {"type": "WordLevel", "vocab": ids, "unk_token": "<UNKNOWN>"}
    split = {"type": "Split", "pattern": {"Regex": delimiter}, "behavior": "Removed"}
    start = ["<START>"] if "<START>" in ids else []
    return _description(model, None, split | {"invert": False}, start, [])


def _lines(content: bytes) -> list[str]:
    return [line.decode("utf-8-sig", errors="replace") for line in content.splitlines()]


def _require(ids: Mapping[str, int], *tokens: str) -> None:
    if missing := [token for token in tokens if token not in ids]:
        raise ModelError(f"the vocabulary lacks {missing[0]}: use the model's tokenizer.json")


def _description(
    model: Mapping[str, Any],
    normalizer: Mapping[str, Any] | None,
    pre_tokenizer: Mapping[str, Any],
    start: Sequence[str],
    end: Sequence[str],
) -> bytes:
    def framed(name: str) -> list[dict[str, Any]]:
        before, after = (
            [{"SpecialToken": {"id": x, "type_id": 0}} for x in s] for s in (start, end)
        )
        return [*before, {"Sequence": {"id": name, "type_id": 0}}, *after]

    specials = {x: {"id": x, "ids": [model["vocab"][x]], "tokens": [x]} for x in (*start, *end)}
    template = {
        "single": framed("A"),
        "pair": framed("A") + framed("B"),
        "special_tokens": specials,
    }
    description: dict[str, Any] = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "model": model,
        "post_processor": {"type": "TemplateProcessing", **template},
        "decoder": None,
    }
    return json.dumps(description).encode()

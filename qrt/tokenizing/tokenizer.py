"""Text to token ids and back, through Hugging Face's `tokenizers` or through SentencePiece.

A control token is one that a tokenizer calls special, or one that was added to its vocabulary
and looks like `<this>` or `[THIS]`: converters often leave a chat's markers unflagged. Only a
template can write one. In a user's text, its characters are spelled out like any others.
"""

from __future__ import annotations

import abc
import functools
import json
import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from qrt.errors import InputError, ModelError
from qrt.tokenizing import protos
from qrt.tokenizing.extra import library

Piece = str | int
"""Plain text, or the id of a control token."""

_MARKER = re.compile(r"<.+>|\[.+\]")
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_PAD_TOKENS = ("[PAD]", "<pad>", "<PAD>", "<|pad|>", "<|padding|>", "<|endoftext|>")


class Frame(NamedTuple):
    """The ids around a text that a model takes whole, and the one that fills up its input."""

    start: tuple[int, ...]
    end: tuple[int, ...]
    pad: int


class Tokenizer(abc.ABC):
    frame: Frame

    def __init__(self, controls: dict[str, int], special: Iterable[int], start: Sequence[int]):
        self.controls = controls
        self.special = frozenset(special)  # these are no part of a text
        self.start = tuple(start)  # what the tokenizer itself puts before a text
        self._texts = {id: text for text, id in controls.items()}
        longest_first = sorted(filter(None, controls), key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def split(self, markup: str) -> list[Piece]:
        """Find the control tokens in text that may hold them."""
        parts = enumerate(self._pattern.split(markup))
        return [self.controls[part] if at % 2 else part for at, part in parts if part]

    def join(self, pieces: Iterable[Piece]) -> str:
        return "".join(self._texts[p] if isinstance(p, int) else p for p in pieces)

    def spell(self, ids: Sequence[int]) -> str:
        """Like `decode`, with the special tokens shown."""
        return "".join(self._texts.get(id) or self.decode([id]) for id in ids)

    def encode(self, pieces: Iterable[Piece]) -> list[int]:
        groups = ([piece] if isinstance(piece, int) else self._plain(piece) for piece in pieces)
        return [id for group in groups for id in group]

    def stream(
        self, ids: Iterable[int], *, continues_text: bool, shown: Collection[int] = ()
    ) -> Iterator[str]:
        """Decode ids as they come, in whole characters. Special ones are silent, if not `shown`."""
        # A tokenizer may drop the space that starts a text, so later tokens follow a dummy one.
        dummy = self._plain("a")
        context = dummy if continues_text else []
        pending: list[int] = []
        text = ""
        for id in ids:
            if id in self.special:
                if id in shown:
                    yield self._texts[id]
                continue
            pending.append(id)
            text = self.decode(context + pending)[len(self.decode(context)) :]
            if not text.endswith(_INCOMPLETE):
                yield text
                context, pending = dummy, []
        if pending:
            yield text

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens have no text. Nor have ids past the end, where logits are padded."""

    @abc.abstractmethod
    def token_bytes(self) -> dict[int, bytes]:
        """What each token adds to a text. Control tokens and the unknown one are left out."""

    @abc.abstractmethod
    def _plain(self, text: str) -> list[int]:
        """The ids of a text, of which none is a control token."""


def open_tokenizer(content: bytes, bytes_as_characters: bool = False) -> Tokenizer:
    try:
        description = json.loads(content)
    except (ValueError, RecursionError):
        return _SentencePiece(content, bytes_as_characters)
    return _HuggingFace(description)


class _HuggingFace(Tokenizer):
    _encoding = threading.Lock()  # Before version 1.0, an option is a flag on the tokenizer.

    def __init__(self, description: Any) -> None:
        tokenizers = library("tokenizers")
        try:
            added = description.get("added_tokens") or []
            special = [token["id"] for token in added if token["special"]]
            unknown = description["model"].get("unk_token")
            controls = {}
            for token in added:
                token["special"] = token["special"] or bool(_MARKER.fullmatch(token["content"]))
                is_unknown = token["content"] == unknown
                is_unknown |= token["id"] == description["model"].get("unk_id")
                if token["special"] and not is_unknown:
                    controls[token["content"]] = token["id"]
            stated_pad = (description.get("padding") or {}).get("pad_token", _PAD_TOKENS[0])
            description |= {"padding": None, "truncation": None}
            loaded = tokenizers.Tokenizer.from_str(json.dumps(description))
            self._is_compiled = hasattr(loaded, "compile")  # from version 1.0
            self._library = loaded.compile() if self._is_compiled else loaded
            bare, framed = (
                self._library.encode("a", add_special_tokens=b).ids for b in (False, True)
            )
            start = list(framed[: list(framed).index(bare[0])]) if len(bare) else []
            end = list(framed[len(start) + len(bare) :])
            pad = _pad_id(self._library.token_to_id, [stated_pad, *_PAD_TOKENS])
        except Exception as error:  # the library raises no narrower type
            raise ModelError(f"it is JSON, but no tokenizer.json: {error!r}") from error
        super().__init__(controls, special, start)
        self.frame = Frame(tuple(map(int, start)), tuple(map(int, end)), pad)
        self._is_byte_level = "ByteLevel" in json.dumps(description.get("decoder"))
        self._size = len(description["model"].get("vocab", ())) + len(added)

    def encode(self, pieces: Iterable[Piece]) -> list[int]:
        # How a text is split can depend on its neighbours, so first try it all at once.
        pieces = list(pieces)
        ids = self._encode(self.join(pieces), finds_controls=True)
        if [id for id in ids if id in self._texts] == [p for p in pieces if isinstance(p, int)]:
            return ids
        return super().encode(pieces)

    def decode(self, ids: Sequence[int]) -> str:
        shown = [id for id in ids if id not in self.special and self._library.id_to_token(id)]
        return self._library.decode(shown, skip_special_tokens=False)

    def token_bytes(self) -> dict[int, bytes]:
        ids = (id for id in range(self._size) if id not in self._texts and id not in self.special)
        read = _from_byte_characters if self._is_byte_level else _from_piece
        return {id: read(text) for id in ids if (text := self._library.id_to_token(id))}

    def _plain(self, text: str) -> list[int]:
        ids = self._encode(text, finds_controls=False)
        if self._texts.keys().isdisjoint(ids):
            return ids
        # The vocabulary proper has a control token too. Neither half of it is one.
        middle = len(text) // 2
        return self._plain(text[:middle]) + self._plain(text[middle:]) if middle else []

    def _encode(self, text: str, *, finds_controls: bool) -> list[int]:
        options = {"add_special_tokens": False}
        try:
            with self._encoding:
                if self._is_compiled:
                    options["encode_special_tokens"] = not finds_controls
                else:
                    self._library.encode_special_tokens = not finds_controls
                return [int(id) for id in self._library.encode(text, **options).ids]
        except Exception as error:
            raise InputError(f"the tokenizer cannot encode the prompt: {error}") from error


class _SentencePiece(Tokenizer):
    _CONTROL, _USER_DEFINED = 3, 4  # types of piece; the second is found in any text

    def __init__(self, content: bytes, bytes_as_characters: bool) -> None:
        processor = library("sentencepiece").SentencePieceProcessor
        try:
            self._decoder = processor(model_proto=content)
        except (RuntimeError, ValueError) as error:
            raise ModelError("it is neither a tokenizer.json nor a SentencePiece model") from error
        model, controls, special = protos.parse("PieceModel", content), {}, []
        for id, piece in enumerate(model.pieces):
            if piece.type == self._CONTROL:
                special.append(id)
                controls[piece.text] = id
            elif piece.type == self._USER_DEFINED and _MARKER.fullmatch(piece.text):
                piece.type = self._CONTROL
                controls[piece.text] = id
        self._encoder = processor(model_proto=model.SerializeToString())
        self._size = len(model.pieces)
        self._characters = _byte_characters() if bytes_as_characters else ""
        start = self._decoder.bos_id()
        super().__init__(controls, special, [start] if start >= 0 else [])
        if "[CLS]" in controls and "[SEP]" in controls:
            ends = [controls["[CLS]"]], [controls["[SEP]"]]
        else:
            ends = list(self.start), [id for id in [self._decoder.eos_id()] if id >= 0]
        self.frame = Frame(tuple(ends[0]), tuple(ends[1]), _pad_id(controls.get, _PAD_TOKENS))

    def decode(self, ids: Sequence[int]) -> str:
        text = self._decoder.decode([id for id in ids if 0 <= id < self._size])
        return _from_byte_characters(text).decode(errors="replace") if self._characters else text

    def token_bytes(self) -> dict[int, bytes]:
        decoder = self._decoder
        ids = (id for id in range(self._size) if id not in self._texts and id != decoder.unk_id())
        read = _from_byte_characters if self._characters else _from_piece
        return {id: read(decoder.id_to_piece(id)) for id in ids}

    def _plain(self, text: str) -> list[int]:
        if self._characters:
            text = "".join(self._characters[byte] for byte in text.encode())
        return self._encoder.encode(text)


def _pad_id(id_of: Callable[[str], int | None], tokens: Iterable[str]) -> int:
    return next((id for id in map(id_of, tokens) if id is not None), 0)


def _from_piece(piece: str) -> bytes:
    """SentencePiece has a sign for the space, and pieces for single bytes."""
    if byte := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()


def _from_byte_characters(text: str) -> bytes:
    table = _byte_characters()
    return b"".join(bytes([table.index(c)]) if c in table else c.encode() for c in text)


@functools.cache
def _byte_characters() -> str:
    """GPT-2's character for each byte: itself if it is visible, else the next one past Latin-1."""
    stand_ins = map(chr, range(256, 512))
    return "".join(
        c if c.isprintable() and c != " " else next(stand_ins) for c in map(chr, range(256))
    )

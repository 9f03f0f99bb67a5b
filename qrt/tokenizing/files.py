"""Where a tokenizer comes from: a user's file, a container, or a model's metadata."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from qrt.errors import InputError, ModelError, naming
from qrt.format.metadata import HUB_TOKENIZERS, Metadata
from qrt.limits import limits
from qrt.tokenizing import vocabularies
from qrt.tokenizing.tokenizer import Tokenizer, open_tokenizer

Form = Literal["whole", "compressed", "wordpiece", "words"]

_FILE_NAMES = (*HUB_TOKENIZERS, "spiece.model", "vocab.txt")  # the most telling first
_PARTS: dict[str, Form] = {
    "HF_Tokenizer_Zlib": "compressed",
    **dict.fromkeys(("SP_Tokenizer", "TOKENIZER_MODEL", *_FILE_NAMES[:-1]), "whole"),
    "vocab.txt": "wordpiece",
}
_SIZE_BYTES = 8  # a compressed tokenizer starts with its size


@dataclass(frozen=True)
class TokenizerFile:
    """Plain data, so that a cluster can take it, and only text needs a tokenizer's library."""

    name: str
    content: bytes = field(repr=False)
    form: Form = "whole"  # a tokenizer.json or a SentencePiece model
    delimiter: str = ""  # the regular expression between "words"
    lowercases: bool = False  # which the tokenizer leaves to its caller
    is_own: bool = True  # The model carries it, and the user did not ask for it.

    def open(self) -> Tokenizer:
        with naming(self.name):
            return open_tokenizer(self._whole())

    def as_hub_file(self) -> tuple[str, bytes]:
        """Its name and content as one of HUB_TOKENIZERS, which a model may carry."""
        content, (as_json, as_pieces) = self._whole(), HUB_TOKENIZERS
        return as_json if content.lstrip().startswith(b"{") else as_pieces, content

    def _whole(self) -> bytes:
        match self.form:
            case "compressed":
                return decompressed(self.content)
            case "wordpiece":
                return vocabularies.wordpiece(self.content)
            case "words":
                return vocabularies.words(self.content, self.delimiter)
        return self.content


def read_tokenizer(path: Path) -> TokenizerFile:
    """`path` is a tokenizer's file, or a Hugging Face folder. Its `name` is the file's path."""
    if path.is_dir():
        files = [path / name for name in _FILE_NAMES if (path / name).is_file()]
        if not files:
            raise InputError(f"{path} has no {' or '.join(_FILE_NAMES)}")
        path = files[0]
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the tokenizer: {path}: {error.strerror}") from error
    if not content:
        raise InputError(f"{path} is empty")
    form: Form = "wordpiece" if path.suffix.lower() == ".txt" else "whole"
    return TokenizerFile(str(path), content, form, is_own=False)


def own_tokenizer(
    parts: Mapping[str, memoryview], metadata: Metadata | None
) -> TokenizerFile | None:
    """The one that a model carries, or that its metadata names, or else that of its container."""
    if metadata and (carried := [name for name in HUB_TOKENIZERS if name in metadata.files]):
        return TokenizerFile(carried[0], metadata.files[carried[0]])
    if metadata and (named := metadata.tokenizer) and named.file in metadata.files:
        content = metadata.files[named.file]
        if named.kind == "sentencepiece":  # of ALBERT, for which MediaPipe lowercases
            return TokenizerFile(named.file, content, lowercases=True)
        return TokenizerFile(named.file, content, named.kind, named.delimiter)
    name = next((name for name in _PARTS if name in parts), None)
    return TokenizerFile(name, bytes(parts[name]), _PARTS[name]) if name else None


def decompressed(content: bytes | memoryview) -> bytes:
    """The tokenizer.json of a .litertlm."""
    size = int.from_bytes(content[:_SIZE_BYTES], "little")
    limits.check("archive_bytes", size, "the unpacked tokenizer")
    try:
        return zlib.decompressobj().decompress(content[_SIZE_BYTES:], max(size, 1))
    except zlib.error as error:
        raise ModelError(f"it is damaged: {error}") from error

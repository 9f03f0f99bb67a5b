"""Models that are held as arrays in C source, as `xxd -i` writes them for firmware."""

from __future__ import annotations

import re

from qrt.errors import ModelError
from qrt.format.schema import DIALECTS

_HEAD_BYTES = 1 << 16  # room for any licence before the first array
_COMMENT_OR_DIRECTIVE = re.compile(rb"/\*.*?(?:\*/|\Z)|//[^\n]*|^[ \t]*#[^\n]*", re.S | re.M)
# The name, its extent, any attributes, and the initializer up to its closing brace.
_ARRAY = re.compile(rb"\b(\w+)\s*\[[^\[\]]*\][^=;{}\[\]]*=\s*\{([^{}]*)(\}?)")
_INTEGER = re.compile(
    rb"(?:\([\w ]+\))?\s*(-?)(0[xX][0-9a-fA-F]{1,8}|0[0-7]{0,3}|[1-9]\d{0,2})[uU]?"
)


def is_c_source(content: memoryview) -> bool:
    return _ARRAY.search(_code(content[:_HEAD_BYTES])) is not None


def read_arrays(content: memoryview) -> dict[str, memoryview]:
    """The arrays whose bytes are a model, by name."""
    models = {}
    for name, initializer, closing_brace in _ARRAY.findall(_code(content)):
        literals = initializer.rstrip().removesuffix(b",").split(b",")
        values = {literal: _byte(literal) for literal in set(literals)}
        identifier = [values[literal] for literal in literals[4:8]]
        if identifier not in [list(known) for known in DIALECTS]:
            continue
        if not closing_brace:
            raise ModelError(f"the file is cut short: the array {name.decode()} does not end")
        for literal, value in values.items():
            if value is None:
                shown = literal.strip()[:20].decode("ascii", "replace")
                raise ModelError(f"the array {name.decode()} holds {shown!r}, which is no byte")
        models[name.decode()] = memoryview(bytes(values[literal] or 0 for literal in literals))
    return models


def _code(content: memoryview) -> bytes:
    """All that matters is ASCII, so dropping zero bytes reads UTF-16, as PowerShell writes it."""
    return _COMMENT_OR_DIRECTIVE.sub(b" ", bytes(content).replace(b"\0", b""))


def _byte(literal: bytes) -> int | None:
    match = _INTEGER.fullmatch(literal.strip())
    if not match:
        return None
    sign, digits = match.groups()
    base = 16 if digits[:2].lower() == b"0x" else 8 if digits.startswith(b"0") else 10
    value = int(sign + digits, base)
    return value % 256 if -128 <= value < 256 else None

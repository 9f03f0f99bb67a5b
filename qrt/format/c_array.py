"""Models that are held as arrays in C source, as `xxd -i` writes them for firmware."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import PurePath

from qrt.errors import ModelError
from qrt.format.schema import DIALECTS

_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".inc")
SUFFIXES = (*_HEADER_SUFFIXES, ".c", ".cc", ".cpp", ".cxx")

_BYTES_PER_LINE = 16
# TFLite Micro reads the weights in place, and some of its kernels load 16 bytes at once.
_ALIGNED = """#if defined(__cplusplus)
alignas(16)
#elif defined(__GNUC__)
__attribute__((aligned(16)))
#else
_Alignas(16)
#endif"""

_HEAD_BYTES = 1 << 16  # enough for any licence before the first array
_COMMENT_OR_DIRECTIVE = re.compile(rb"/\*.*?(?:\*/|\Z)|//[^\n]*|^[ \t]*#[^\n]*", re.S | re.M)
_CONTROL_CHARACTER = re.compile(rb"[\x01-\x08\x0e-\x19]")
_SIGN_OF_AN_ARRAY = re.compile(rb"[\]=]\s*\{|\]\s*;|>\s*\w+\s*\{")
_BARE_LIST = re.compile(rb"\s*0[xX]\w\w,")  # what `xxd -i` makes of its standard input
_INNERMOST_BRACES = re.compile(rb"\{([^{}]*)(\}|\Z)")
_BYTE_ORDER_MARKS = b"\xef\xbb\xbf\xff\xfe"
_LONGEST_DECLARATION = 1024
_ATTRIBUTE = re.compile(rb"\[\[.*?\]\]", re.S)
_NAME = re.compile(rb"\b(\w+)\s*(?:\[|=|[{\s]*\Z)")  # before its extent, or its initializer
_INTEGER = re.compile(
    rb"(?:\([\w ]+\))?\s*(-?)(0[xX][0-9a-fA-F]{1,8}|0[0-7]{0,3}|[1-9]\d{0,2})[uU]?"
)


def names_c_source(path: PurePath) -> bool:
    return path.suffix.lower() in SUFFIXES


def source_lines(path: PurePath, content: bytes) -> Iterator[str]:
    """The array and its length have the names that `xxd -i` gives those of a .tflite file."""
    stem = re.sub(r"[^A-Za-z0-9]+", "_", path.stem.removesuffix(".tflite")).strip("_") or "model"
    name = f"model_{stem}_tflite" if stem[0].isdigit() else f"{stem}_tflite"
    is_header = path.suffix.lower() in _HEADER_SUFFIXES
    yield "/* A TensorFlow Lite model, written by qrt. */"
    if is_header:  # several files of a program may include it
        yield f"#ifndef {name.upper()}_H\n#define {name.upper()}_H\n"
    else:  # C++ would otherwise hide the constants from other files
        yield f"extern const unsigned char {name}[];\nextern const unsigned int {name}_len;\n"
    qualifiers = "static const" if is_header else "const"
    yield _ALIGNED
    yield f"{qualifiers} unsigned char {name}[] = {{"
    for start in range(0, len(content), _BYTES_PER_LINE):
        digits = content[start : start + _BYTES_PER_LINE].hex(" ")
        yield f"  0x{digits.replace(' ', ', 0x')},"
    yield "};"
    yield f"{qualifiers} unsigned int {name}_len = {len(content)};"
    if is_header:
        yield "\n#endif"


def is_c_source(content: memoryview) -> bool:
    code = _code(content[:_HEAD_BYTES])
    is_text = not _CONTROL_CHARACTER.search(code)
    return is_text and bool(_SIGN_OF_AN_ARRAY.search(code) or _BARE_LIST.match(code))


def read_arrays(content: memoryview) -> dict[str, memoryview]:
    """The arrays whose bytes are a model, by name."""
    code, models = _code(content), {}
    if _BARE_LIST.match(code):
        code = b"model[] = {%s}" % code
    for braces in _INNERMOST_BRACES.finditer(code):
        initializer, closing_brace = braces.groups()
        literals = initializer.rstrip().removesuffix(b",").split(b",")
        values = {literal: _byte(literal) for literal in set(literals)}
        identifier = [values[literal] for literal in literals[4:8]]
        if identifier not in [list(known) for known in DIALECTS]:
            continue
        name = _name_before(code, braces.start())
        if not closing_brace:
            raise ModelError(f"the file is cut short: the array {name} does not end")
        for literal, value in values.items():
            if value is None:
                shown = literal.strip()[:20].decode("ascii", "replace")
                raise ModelError(f"the array {name} holds {shown!r}, which is no byte")
        models[name] = memoryview(bytes(values[literal] or 0 for literal in literals))
    return models


def _name_before(code: bytes, brace: int) -> str:
    declaration = re.split(rb"[;}]", code[max(brace - _LONGEST_DECLARATION, 0) : brace])[-1]
    match = _NAME.search(_ATTRIBUTE.sub(b" ", declaration))
    return match[1].decode() if match else "model"


def _code(content: memoryview) -> bytes:
    """All that matters is ASCII, so dropping zero bytes reads UTF-16, as PowerShell writes it."""
    text = bytes(content).replace(b"\0", b"").lstrip(_BYTE_ORDER_MARKS)
    return _COMMENT_OR_DIRECTIVE.sub(b" ", text)


def _byte(literal: bytes) -> int | None:
    match = _INTEGER.fullmatch(literal.strip())
    if not match:
        return None
    sign, digits = match.groups()
    base = 16 if digits[:2].lower() == b"0x" else 8 if digits.startswith(b"0") else 10
    value = int(sign + digits, base)
    return value % 256 if -128 <= value < 256 else None

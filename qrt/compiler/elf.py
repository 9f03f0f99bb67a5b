"""From LLVM's ELF object file to one block of code that runs at any page's start.

Generated code calls nothing outside itself and has no writable data. So all that is left to
relocate are references to its own constants, and they are relative.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

from qrt.bundle.image import Code

PAGE = 4096  # Arm reaches its constants by the distance between pages of this size.

_SYMBOL_TABLE, _RELOCATIONS = 2, 4  # types of section
_ALLOCATED = 2  # a section's flag
_FUNCTION = 2  # a symbol's type

_X86_RELATIVE = (2, 4)  # R_X86_64_PC32 and PLT32
_ARM_PAGE = 275  # R_AARCH64_ADR_PREL_PG_HI21
# R_AARCH64_ADD_ABS_LO12_NC and LDST{8,16,32,64,128}_ABS_LO12_NC, with the log2 of each one's unit
_ARM_WITHIN_PAGE = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


class LinkError(Exception):
    """LLVM made code that needs more than this linker gives, such as the C library."""


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int  # of a symbol table, the section of its names
    info: int  # of relocations, the section that they apply to
    alignment: int
    entry_size: int


def link(elf: bytes) -> Code:
    table_offset, entry_size, count = struct.unpack_from("<Q10xHH", elf, 0x28)
    sections = [
        _Section(*struct.unpack_from("<IIQQQQIIQQ", elf, table_offset + number * entry_size))
        for number in range(count)
    ]

    def content(section: _Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    text, starts = bytearray(), {}
    for number, section in enumerate(sections):
        if section.flags & _ALLOCATED:
            text += bytes(-len(text) % max(section.alignment, 1))
            starts[number] = len(text)
            text += content(section)

    (symbol_table,) = (section for section in sections if section.type == _SYMBOL_TABLE)
    names, symbols, functions = content(sections[symbol_table.link]), [], {}
    for name_at, info, _, home, value, _ in struct.iter_unpack("<IBBHQQ", content(symbol_table)):
        name = names[name_at : names.index(0, name_at)].decode()
        symbols.append((name, starts[home] + value if home in starts else None))
        if info & 0xF == _FUNCTION and home in starts:
            functions[name] = starts[home] + value

    for section in sections:
        if section.type == _RELOCATIONS and section.info in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", content(section)):
                name, address = symbols[symbol]
                if address is None:
                    raise LinkError(f"the generated code calls {name}")
                _relocate(text, starts[section.info] + offset, kind, address + addend)
    return Code(bytes(text), functions)


def _relocate(text: bytearray, place: int, kind: int, target: int) -> None:
    (word,) = struct.unpack_from("<I", text, place)
    if kind in _X86_RELATIVE:
        word = target - place
    elif kind == _ARM_PAGE:
        pages = target // PAGE - place // PAGE
        word |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    elif kind in _ARM_WITHIN_PAGE:
        word |= target % PAGE >> _ARM_WITHIN_PAGE[kind] << 10
    else:
        raise LinkError(f"the generated code has a relocation of type {kind}")
    struct.pack_into("<I", text, place, word & 0xFFFFFFFF)


def joined(parts: Sequence[Code]) -> Code:
    """Each starts a page, as it was linked to."""
    text = bytearray()
    symbols: dict[str, int] = {}
    for part in parts:
        text += bytes(-len(text) % PAGE)
        symbols |= {name: len(text) + offset for name, offset in part.symbols.items()}
        text += part.text
    return Code(bytes(text), symbols)

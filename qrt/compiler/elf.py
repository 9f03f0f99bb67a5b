"""From LLVM's ELF object file to one block of code that runs at any page's start, or to firmware.

Generated code calls nothing outside itself and has no writable data. So all that is left to
relocate are references to its own constants and functions, and they are relative.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qrt.bundle.image import Code

PAGE = 4096  # Arm reaches its constants by the distance between pages of this size.

_CLASS_AT, _CLASS_32 = 4, 1  # the byte of the header that tells ELF32 from ELF64
_SYMBOL_TABLE, _RELA, _REL, _ARM_UNWIND_TABLE = 2, 4, 9, 0x7000_0001  # types of section
_ALLOCATED = 2  # a section's flag
_FUNCTION = 2  # a symbol's type

_X86_RELATIVE = (2, 4)  # R_X86_64_PC32 and PLT32
_ARM_PAGE = 275  # R_AARCH64_ADR_PREL_PG_HI21
# R_AARCH64_ADD_ABS_LO12_NC and LDST{8,16,32,64,128}_ABS_LO12_NC, with the log2 of each one's unit
_ARM_WITHIN_PAGE = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}
_ARM_CALL = 283  # R_AARCH64_CALL26, whose lowest 26 bits are a distance in instructions
_ARM_DISTANCE = 0x3FF_FFFF
_ARM32_CALL = 28  # R_ARM_CALL, whose lowest 24 bits are a distance in instructions
_ARM32_DISTANCE = 0xFF_FFFF

_UNWANTED_ON_BARE_METAL = (
    ".note.GNU-stack",  # If one object has it, GNU ld warns of the others.
    ".ARM.exidx",  # C has no unwind tables, so a linker script may have no place for them.
    ".rel.ARM.exidx",
    ".riscv.attributes",  # Older linkers do not know its names, such as zca.
)
# Tag_ABI_VFP_args. No float passes the interface, so one object links under each -mfloat-abi.
_FLOATS_IN_VFP_REGISTERS, _NO_FLOAT_ARGUMENTS = bytes([28, 1]), bytes([28, 3])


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


class _Object:
    """An ELF64 file, whose relocations have addends, or an ELF32 one, whose code holds them."""

    def __init__(self, elf: bytes) -> None:
        self._elf, self._is_32 = elf, elf[_CLASS_AT] == _CLASS_32
        header, entry = ("<32xI10xHHH", "<10I") if self._is_32 else ("<40xQ10xHHH", "<IIQQQQIIQQ")
        start, size, count, self._names = struct.unpack_from(header, elf)
        self.headers = [slice(at, at + size) for at in range(start, start + count * size, size)]
        self.sections = [_Section(*struct.unpack(entry, elf[place])) for place in self.headers]

    def name(self, section: _Section) -> str:
        return self.content(self.sections[self._names])[section.name :].split(b"\0")[0].decode()

    def content(self, section: _Section) -> bytes:
        return self._elf[section.offset : section.offset + section.size]

    def symbols(self) -> Iterator[tuple[str, int, int, int]]:
        """Each one's name, type, section and offset there."""
        (table,) = (section for section in self.sections if section.type == _SYMBOL_TABLE)
        names = self.content(self.sections[table.link])
        layout = "<II4xBxH" if self._is_32 else "<IBxHQ8x"
        for name_at, *fields in struct.iter_unpack(layout, self.content(table)):
            info, home, value = (*fields[1:], fields[0]) if self._is_32 else fields
            yield names[name_at : names.index(0, name_at)].decode(), info & 0xF, home, value

    def relocations(self, section: _Section) -> Iterator[tuple[int, int, int, int]]:
        """Each one's offset, type, symbol and addend."""
        if section.type == _RELA:
            yield from struct.iter_unpack("<QIIq", self.content(section))
        elif section.type == _REL:
            for offset, info in struct.iter_unpack("<II", self.content(section)):
                yield offset, info & 0xFF, info >> 8, 0


def allocated_bytes(elf: bytes) -> int:
    """What a program that links it grows by."""
    return sum(x.size for x in _Object(elf).sections if x.flags & _ALLOCATED)


def for_bare_metal(elf: bytes) -> bytes:
    """With nothing in it that a firmware's toolchain or linker script may object to."""
    file, edited = _Object(elf), bytearray(elf)
    for section, header in zip(file.sections, file.headers):
        if file.name(section) in _UNWANTED_ON_BARE_METAL:
            edited[header] = bytes(len(elf[header]))  # which makes it a null section
        elif file.name(section) == ".ARM.attributes":
            tags = file.content(section).replace(_FLOATS_IN_VFP_REGISTERS, _NO_FLOAT_ARGUMENTS)
            edited[section.offset : section.offset + section.size] = tags
    return bytes(edited)


def link(elf: bytes) -> Code:
    file, text, starts = _Object(elf), bytearray(), {}
    for number, section in enumerate(file.sections):
        if section.flags & _ALLOCATED and section.type != _ARM_UNWIND_TABLE:
            text += bytes(-len(text) % max(section.alignment, 1))
            starts[number] = len(text)
            text += file.content(section)

    symbols, functions = [], {}
    for name, kind, home, value in file.symbols():
        symbols.append((name, starts[home] + value if home in starts else None))
        if kind == _FUNCTION and home in starts:
            functions[name] = starts[home] + value

    for section in file.sections:
        if section.info in starts:
            for offset, kind, symbol, addend in file.relocations(section):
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
    elif kind == _ARM_CALL:
        word |= (target - place) // 4 & _ARM_DISTANCE
    elif kind == _ARM32_CALL:
        distance = word + (target - place) // 4  # The instruction holds the addend.
        word = (word & ~_ARM32_DISTANCE) | (distance & _ARM32_DISTANCE)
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

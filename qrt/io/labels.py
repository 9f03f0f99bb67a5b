"""Label files."""

from __future__ import annotations

import re

from qrt.errors import InputError
from qrt.io.files import decode

# "7 cat", "7: cat", "7,cat" or "7<tab>cat"
_INDEXED = re.compile(r"(\d{1,9})(?:\s*[:,;]\s*|\s+)(.+)")


def parse_labels(
    data: bytes, warnings: list[str] | None = None, *, may_be_indexed: bool = True
) -> dict[int, str]:
    """One label a line. Either every line starts with its own index, or lines count from 0."""
    lines = [line.strip() for line in re.split(r"\r\n?|\n", decode(data, warnings).rstrip())]
    if not any(lines):
        raise InputError("there are no labels in it")
    matches = [match for line in lines if may_be_indexed and (match := _INDEXED.fullmatch(line))]
    indexed = {int(match[1]): match[2] for match in matches}
    # Numbers that do not start at the first class are part of the names, as in "30 km/h".
    if len(matches) < len(lines) - lines.count("") or min(indexed) > 1:
        # A blank line is a class without a name: dropping it would shift all that follow.
        return {index: line for index, line in enumerate(lines) if line}
    for match in matches:
        if indexed[int(match[1])] != match[2]:
            raise InputError(f"class {match[1]} has two names: give each line its own index")
    return indexed

"""Printing. Results go to standard output, and everything else to standard error.

Names and labels come from files, so they are never read as markup or as escape sequences.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import re
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeVar

from qrt.io.files import to_json
from qrt.runtime import jit
from qrt.writing import naming_failure

T = TypeVar("T")

_LONGEST_NAME = 48
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def set_up() -> None:
    """Neither a closed stream nor a label that the terminal cannot show may end the command."""
    for name, mode in {"stdin": "r", "stdout": "w", "stderr": "w"}.items():
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, errors="ignore"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Show the library's warnings as the command's own, and say once that it is compiling."""
    jit.on_compile.append(listener := functools.cache(tell_of_compiling))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *place, **options: warn(str(message))
            yield
    finally:
        jit.on_compile.remove(listener)


def tell_of_compiling() -> None:
    if sys.stderr.isatty():
        tell("compiling...")


def abandon_output() -> None:
    """After a failed write. Python flushes again on its way out, and would complain then."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def flush() -> None:
    _print("", end="", flush=True)


def show(text: str = "") -> None:
    _print(_printable(text))


def show_piece(text: str) -> None:
    """Part of a running text, shown at once. Its tabs are kept."""
    _print("\t".join(map(_printable, text.split("\t"))), end="", flush=True)


def show_json(value: object) -> None:
    """One line, flushed, so that a pipe sees each result as it comes."""
    _print(to_json(value), flush=True)


def show_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, right: Collection[str] = ()
) -> None:
    """`right` names the columns to align as numbers. No cell is ever cut short."""
    lines = [[_printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines)]
    for line in lines:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(line, widths)]
        cells = zip(header, line, gaps)
        _print("  ".join(gap + c if name in right else c + gap for name, c, gap in cells).rstrip())


def tell(message: str) -> None:
    print(f"qrt: {_printable(message)}", file=sys.stderr)


def warn(message: str) -> None:
    tell(f"warning: {message}")


def tell_all(notes: Iterable[str], warnings: Iterable[str]) -> None:
    for note in notes:
        tell(note)
    for warning in warnings:
        warn(warning)


def shortened(text: str) -> str:
    """Converters write names as long paths, which differ at their ends."""
    return text if len(text) <= _LONGEST_NAME else f"...{text[3 - _LONGEST_NAME :]}"


@contextlib.contextmanager
def progress(items: Iterable[T], total: int | None, description: str) -> Iterator[Iterable[T]]:
    """Gives the items back, and shows a bar as they are used if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield items
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        yield bar.track(items, total, description=description)


def _print(text: str, end: str = "\n", flush: bool = False) -> None:
    with naming_failure("standard output"):
        print(text, end=end, flush=flush)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)

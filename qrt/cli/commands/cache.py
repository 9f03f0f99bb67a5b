"""Show where compiled models and their packed weights are cached, or remove them."""

from __future__ import annotations

import argparse

from qrt import cache_folder
from qrt.cli import terminal
from qrt.limits import limits

EXAMPLES = """
qrt cache
qrt cache --clear
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove every cached file")


def main(arguments: argparse.Namespace) -> int:
    if arguments.clear:
        cache_folder.trim(0)
    sizes = [status.st_size for _, status in cache_folder.files()]
    folder, limit = cache_folder.directory(), limits.value("cache_bytes")
    if arguments.json:
        terminal.show_json(
            {"folder": folder, "files": len(sizes), "bytes": sum(sizes), "limit": limit}
        )
    else:
        bound = f"of at most {limit:,}" if limit else "and it is turned off"
        terminal.show(f"{folder}: {len(sizes):,} files, {sum(sizes):,} bytes {bound}")
    if arguments.clear and sizes:
        terminal.tell("error: some files could not be removed: is a running program using them?")
        return 1
    return 0

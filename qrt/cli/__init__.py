"""The `qrt` command. This package only parses arguments and prints.

A command is a row of COMMANDS and a module of that name in `commands`, imported only when it is
called. The module's docstring is its help, and it defines:

    EXAMPLES: str
    add_arguments(parser: argparse.ArgumentParser) -> None
    main(arguments: argparse.Namespace) -> int, the exit status

Every command gets `--json`. Shared options are in `options`, and printing is in `terminal`.
"""

from __future__ import annotations

import argparse
import atexit
import gc
import importlib
import os
import signal
import sys
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from qrt import __version__
from qrt.cli import terminal
from qrt.errors import Error
from qrt.io.files import describe

if TYPE_CHECKING:  # and for PyInstaller: see qrt/on_demand.py
    from qrt.cli.commands import (  # noqa: F401
        bench,
        cache,
        compare,
        compile,
        eval,
        export,
        generate,
        inspect,
        profile,
        quantize,
        run,
        train,
    )

COMMANDS = {
    "run": "run a model on pictures, sounds or arrays",
    "eval": "score classifiers on labelled data",
    "generate": "answer a prompt with a language model, or chat with it",
    "quantize": "make an int8 or int4 model from a float one",
    "train": "fine-tune a model on labelled data",
    "compile": "compile a model ahead of time, to run it with no compiler",
    "export": "make an object file and a header, for a C program or firmware",
    "compare": "check the results against a peer's, or a quantized model against its float one",
    "bench": "time models, beside a peer",
    "profile": "show where the time of a run goes",
    "inspect": "show what is in a model, or in one layer",
    "cache": "show or empty the cache of compiled models",
}

# By the name of its module, each that a full install has and a small one may lack.
_LIBRARIES = {
    "PIL": "pillow",
    "flatbuffers": "flatbuffers",
    "platformdirs": "platformdirs",
    "rich": "rich",
    "yaml": "pyyaml",
}

FAILED = 1
# What a shell reports for a process that SIGINT or SIGPIPE ended.
INTERRUPTED, BROKEN_PIPE = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        # Python's last searches for garbage take longer than a small command. A library may not
        # skip them, since they close the files that a program left open.
        atexit.register(gc.freeze)
    terminal.set_up()
    try:
        with terminal.reporting():
            status = _dispatch(sys.argv[1:] if argv is None else list(argv))
        terminal.flush()
    except BrokenPipeError:
        terminal.abandon_output()
        return BROKEN_PIPE
    except KeyboardInterrupt:
        terminal.tell("interrupted")
        if argv is None and os.name == "posix":
            # Dying of the signal stops a shell's loop too, and waits for no busy thread.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
        return INTERRUPTED
    except (Error, OSError) as error:
        terminal.tell(f"error: {describe(error)}")
        terminal.abandon_output()
        return FAILED
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if module not in _LIBRARIES:
            raise
        terminal.tell(f"error: a library is missing: pip install {_LIBRARIES[module]}")
        return FAILED
    return status


def _dispatch(argv: list[str]) -> int:
    name = _main_parser().parse_args(argv[:1]).command
    command = importlib.import_module(f"qrt.cli.commands.{name}")
    parser = _parser(f"qrt {name}", command.__doc__, command.EXAMPLES)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    command.add_arguments(parser)
    return command.main(parser.parse_intermixed_args(argv[1:]))


def _main_parser() -> argparse.ArgumentParser:
    examples = "qrt run\nqrt run model.tflite photo.jpg\nqrt run --help"
    parser = _parser("qrt", "Run, check and time .tflite models.", examples)
    parser.add_argument("--version", action="version", version=f"qrt {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def _parser(program: str, description: str | None, examples: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=program,
        description=description,
        epilog="examples:\n" + textwrap.indent(examples.strip(), "  "),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # a new option must not break a script that shortened an old one
    )

"""The options that `qrt compile` and `qrt export` share, as the library's values."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from qrt.bundle.target import Target
from qrt.deploy.shapes import Declared, parse
from qrt.errors import InputError, UnsupportedError
from qrt.runtime.jit import llvm_problem


def target(name: str, among: Sequence[Target]) -> Target:
    found = Target.host() if name == "native" else Target.named(name, among)
    if found is None:
        raise UnsupportedError("qrt has no code for this processor: name another with --target")
    return found


def shapes(arguments: argparse.Namespace) -> list[Declared]:
    return [*dict.fromkeys(map(parse, arguments.shape))]


def tensors(arguments: argparse.Namespace) -> list[str | int]:
    return [int(name) if name.isdecimal() else name for name in arguments.tensor]


def feedback(arguments: argparse.Namespace) -> dict[str, str]:
    return dict(map(_feedback_pair, arguments.feedback))


def _feedback_pair(text: str) -> tuple[str, str]:
    output, _, input = text.partition("=")
    if not (output and input):
        raise InputError(
            f"--feedback {text} must name an output and an input, as in state_out=state"
        )
    return output, input


def require_llvm() -> None:
    if problem := llvm_problem():
        raise UnsupportedError(problem)

"""The options that commands share, and the library values that they stand for."""

from __future__ import annotations

import argparse
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from qrt.format.metadata import LearningTask
from qrt.io.pixel_scales import USUAL_SCALES
from qrt.io.targets import Wanted
from qrt.numerics import FLOAT32, PRECISIONS, PROFILES
from qrt.predict.keywords import FITS, read_input_options
from qrt.predict.loaded import InputOptions, ModelOptions

STAYS_FLOAT32 = "every product stays float32, since half would not be faster or safe here"


def add_model_options(
    parser: argparse.ArgumentParser,
    *,
    threads: int | None = None,
    runs: bool = True,
    compiled: bool = True,
    precision: bool = True,
) -> None:
    """`numerics` is None where it is not given, so that a command can choose its own default."""
    group = parser.add_argument_group("model options")
    parser.set_defaults(threads=threads, compiled=[], precision=FLOAT32)
    if runs:
        summary = f"cores to use (default: {threads or 'as many as pay'})"
        group.add_argument("--threads", type=positive, metavar="N", help=summary)
    group.add_argument("--numerics", choices=list(PROFILES), help="whose arithmetic to reproduce")
    if precision:
        add_precision_option(group)
    group.add_argument("--no-jit", action="store_true", help="run the NumPy kernels only")
    group.add_argument("--signature", metavar="NAME", help="the entry point, if there are several")
    if compiled:
        add_compiled_option(group)


def add_precision_option(parser: argparse._ActionsContainer) -> None:
    summary = "half multiplies floats in 16 bits, where that is faster (default: %(default)s)"
    parser.add_argument("--precision", choices=PRECISIONS, default=FLOAT32, help=summary)


def add_compiled_option(parser: argparse._ActionsContainer) -> None:
    summary = "what `qrt compile` made from the model; once for each model"
    parser.add_argument("--compiled", action="append", default=[], metavar="FILE", help=summary)


def model_options(arguments: argparse.Namespace) -> ModelOptions:
    return ModelOptions(
        threads=arguments.threads,
        numerics=arguments.numerics or ModelOptions.numerics,
        jit=not arguments.no_jit,
        signature=arguments.signature,
        compiled=tuple(arguments.compiled),
        precision=arguments.precision,
    )


def add_input_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "input options",
        "A picture's pixels, from 0 to 255, become (pixel - mean) / std. Without these\n"
        "options, qrt goes by the model's metadata, range and weights, and by labelled\n"
        "data. It stops if the scales that are left give different answers.",
    )
    # Before Python 3.14, argparse takes -1..1 for an option.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    group.add_argument("--pixels", choices=list(USUAL_SCALES), help="a usual scale, by its name")
    group.add_argument("--mean", type=numbers, metavar="M[,M,M]", help="0 if only --std is given")
    group.add_argument("--std", type=numbers, metavar="S[,S,S]", help="1 if only --mean is given")
    summary = "how a picture gets the model's size (default: as the model expects, or stretch)"
    group.add_argument("--resize", choices=FITS, help=summary)
    group.add_argument(
        "--sample-rate", type=positive, metavar="HZ", help="resample sounds to this rate"
    )
    summary = "a model that turns sound into the features that this one takes"
    group.add_argument("--front-end", type=Path, metavar="MODEL", help=summary)
    summary = "between the front end's frames (default: as the models' shapes tell)"
    group.add_argument("--frame-hop", type=seconds, metavar="SECONDS", help=summary)
    group.add_argument(
        "--stored",
        action="store_true",
        help="numbers for a quantized input are its stored integers, not real values",
    )
    summary = (
        "for text, a sample on each line: a tokenizer.json, a SentencePiece model, a vocab.txt "
        "or their folder (default: the model's own)"
    )
    group.add_argument("--tokenizer", type=Path, metavar="PATH", help=summary)
    summary = "this input is zeros, and needs no file; once for each"
    group.add_argument("--zeros", action="append", default=[], metavar="NAME", help=summary)


def input_options(arguments: argparse.Namespace, *, any_rate: bool = False) -> InputOptions:
    return replace(read_input_options(**input_keywords(arguments)), any_rate=any_rate)


def input_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """As the library takes them."""
    names = "resize", "pixels", "mean", "std", "sample_rate", "stored", "zeros", "tokenizer"
    return {name: getattr(arguments, name) for name in (*names, "front_end", "frame_hop")}


def add_label_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("label options").add_argument
    summary = "a table's column of labels, by its title or its number from 1; once for each"
    add("--target", action="append", default=[], metavar="COLUMN", help=summary)
    summary = "one class for a sample, several labels, or quantities (default: as the labels show)"
    add("--task", choices=get_args(LearningTask), help=summary)


def wanted(arguments: argparse.Namespace) -> Wanted:
    return Wanted(arguments.task, arguments.target)


def add_peer_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--peer-python", metavar="PYTHON", help="the one that has the peer (default: this one)"
    )


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number")
    return value


def seconds(text: str) -> float:
    if number(text) <= 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return float(text)


def rate(text: str) -> float:
    if number(text) <= 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def numbers(text: str) -> tuple[float, ...]:
    return tuple(number(part) for part in text.split(","))

"""Messages name options as the commands' flags. A Python caller is told the keywords."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Iterator

from qrt.errors import Error
from qrt.io.pixel_scales import USUAL_SCALES
from qrt.predict.decoders import DECODERS

# Not --numerics or --precision: messages name those as part of a `qrt compile` command.
_FLAGS = (
    "labels|decoder|resize|pixels|mean|std|sample-rate|window|hop|front-end|frame-hop|tokenizer"
    "|signature"
)
_NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?"
_CHOICES = "|".join(map(re.escape, [*USUAL_SCALES, *DECODERS]))
_START = r"(?<![^\s(])"  # of a word, so that a file's name is left alone
_FLAG = re.compile(
    rf"{_START}--(?P<name>{_FLAGS})(?![\w-])"
    rf"(?: (?:(?P<choice>{_CHOICES})|(?P<numbers>{_NUMBER}(?:,{_NUMBER})*)|(?P<model>MODEL))\b)?"
)
_NEXT_FLAG = re.compile(r"(?<=\d) --(?=std )")  # in `--mean 0 --std 255`
_STORED = re.compile(rf"{_START}--stored\b")
_UNFED = re.compile(r"add .+=FILE, or (--zeros .+) if zeros")


def with_keywords(message: str) -> str:
    """`--sample-rate 8000` becomes `sample_rate=8000`."""
    if "--" not in message:
        return message
    message = _UNFED.sub(_unfed, _STORED.sub("stored=True", message))
    return _FLAG.sub(_keyword, _NEXT_FLAG.sub(", --", message))


@contextlib.contextmanager
def naming_keywords() -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.args = (with_keywords(str(error)),)
        raise


def _keyword(flag: re.Match[str]) -> str:
    value = repr(flag["choice"]) if flag["choice"] else flag["numbers"] or flag["model"] or ""
    return f"{flag['name'].replace('-', '_')}={f'({value})' if ',' in value else value}"


def _unfed(advice: re.Match[str]) -> str:
    return f"give a source for each input, or zeros={shlex.split(advice[1])[1::2]} if zeros"

"""Renders chat templates: a line of JSON in, a line of JSON out.

Jinja's sandbox keeps a template from Python's objects, but not from looping for ever or filling
the memory. So it runs in a process of its own, which imports nothing of qrt.

Templates are written for `transformers`, which uses Jinja, or for LiteRT-LM, which uses Minijinja.
A file does not say which, so one environment has what either offers.
"""

import contextlib
import datetime
import functools
import itertools
import json
import re
import signal
import sys
from collections.abc import Callable
from typing import IO, Any, NoReturn

from jinja2 import Template, Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_MEMORY = 1 << 30
MAX_SECONDS = 30  # in case the parent, which waits for less, is killed
MAX_CHARACTERS = 1 << 26

# Hugging Face marks answers with these tags for training. They print nothing.
_GENERATION_TAGS = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


class Refusal(Exception):
    """The template's own verdict on the messages, such as roles that do not alternate."""


def raise_exception(message: str) -> NoReturn:
    raise Refusal(message)


def strftime_now(format: str) -> str:
    return datetime.datetime.now().strftime(format)


def is_none(value: Any) -> bool:
    return value is None or isinstance(value, Undefined)


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which templates do not expect."""
    return json.dumps(None if is_none(value) else value, ensure_ascii=ensure_ascii, **options)


def on_text(method: Callable[..., Any]) -> Callable[..., Any]:
    """An undefined value counts as an empty text."""
    return lambda value, *arguments: method(str(value), *arguments)


_FILTERS = {
    "bool": bool,
    "chain": lambda *lists: list(itertools.chain(*lists)),
    "lines": on_text(str.splitlines),
    "lstrip": on_text(str.lstrip),
    "rstrip": on_text(str.rstrip),
    "split": on_text(str.split),
    "tojson": to_json,
    "zip": lambda *lists: list(zip(*lists)),
}
_TESTS = {
    "endingwith": on_text(str.endswith),
    "int": lambda value: type(value) is int,
    "none": is_none,
    "startingwith": on_text(str.startswith),
}


@functools.lru_cache(maxsize=16)
def compiled(template: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        extensions=["jinja2.ext.loopcontrols"],
    )
    environment.filters.update(_FILTERS)
    environment.tests.update(_TESTS)
    environment.globals.update(raise_exception=raise_exception, strftime_now=strftime_now)
    return environment.from_string(
        _GENERATION_TAGS.sub(
            lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], template
        )
    )


def render(template: str, variables: dict[str, Any]) -> str:
    text = compiled(template).render(variables)
    if len(text) > MAX_CHARACTERS:
        raise MemoryError
    return text


def reply_to(request: bytes) -> bytes:
    try:
        reply = {"text": render(**json.loads(request))}
    except Refusal as refusal:
        reply = {"refusal": str(refusal)}
    except MemoryError:
        reply = {"error": "it takes too much memory"}
    except Exception as error:
        reply = {"error": f"{type(error).__name__}: {error}"}
    return json.dumps(reply).encode()


def limit_memory() -> None:
    """The memory comes on top of what the process has, which in a fork is its parent's."""
    with contextlib.suppress(ImportError, ValueError, OSError):  # Windows and macOS have no limit
        import resource

        most = MAX_MEMORY
        with contextlib.suppress(OSError), open("/proc/self/statm", "rb") as pages:
            most += int(pages.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (most, most))


def end_process_in(seconds: int) -> None:
    """0 calls it off. Windows has no alarm."""
    if hasattr(signal, "alarm"):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(seconds)


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    """Until the parent closes its pipe, or ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends Ctrl-C to the parent as well.
    limit_memory()
    for request in requests:
        end_process_in(MAX_SECONDS)
        reply = reply_to(request)
        end_process_in(0)
        replies.write(reply + b"\n")
        replies.flush()


def main() -> None:
    serve(sys.stdin.buffer, sys.stdout.buffer)

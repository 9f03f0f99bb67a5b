"""Renders one chat template: JSON in, JSON out.

Jinja's sandbox keeps a template from Python's objects, but not from looping for ever or filling
the memory. So it runs in a process of its own, which imports nothing of qrt.
"""

import contextlib
import datetime
import json
import sys
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_MEMORY = 1 << 30
MAX_CPU_SECONDS = 30  # in case the parent, which waits for less, is killed
MAX_CHARACTERS = 1 << 26


class Refusal(Exception):
    """The template's own verdict on the messages, such as roles that do not alternate."""


def raise_exception(message: str) -> NoReturn:
    raise Refusal(message)


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which templates do not expect."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def render(template: str, variables: dict[str, Any]) -> str:
    """With the settings and helpers that Hugging Face gives its templates."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    helpers = {"raise_exception": raise_exception, "strftime_now": datetime.datetime.now().strftime}
    text = environment.from_string(template, helpers).render(variables)
    if len(text) > MAX_CHARACTERS:
        raise MemoryError
    return text


def set_limits() -> None:
    """The memory comes on top of what the process has, which in a fork is its parent's."""
    with contextlib.suppress(ImportError, ValueError, OSError):  # Windows and macOS have no limit
        import resource

        resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))
        most = MAX_MEMORY
        with contextlib.suppress(OSError), open("/proc/self/statm", "rb") as pages:
            most += int(pages.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (most, most))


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


def main() -> None:
    set_limits()
    sys.stdout.buffer.write(reply_to(sys.stdin.buffer.read()))

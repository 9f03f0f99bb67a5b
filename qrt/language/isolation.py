"""Run `sandbox.py` where a template can be stopped, and cannot use up this process's memory."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from typing import TYPE_CHECKING, Any

from qrt import on_demand
from qrt.errors import ModelError

if TYPE_CHECKING:
    from qrt.language import sandbox
else:
    sandbox = on_demand.Module("qrt.language.sandbox")

# The folder may be in a zip, and so may Jinja.
_START = "import sys; sys.path[:] = sys.argv[1:]; import sandbox; sandbox.main()"


def ask_sandbox(request: bytes, seconds: float) -> bytes:
    """Its reply. A frozen program has no Python to start: `sys.executable` is the program."""
    try:
        if not getattr(sys, "frozen", False):
            return _in_another_python(request, seconds)
        return _in_fork(request, seconds) if hasattr(os, "fork") else _here(request, seconds)
    except (subprocess.TimeoutExpired, _OutOfTime):
        raise ModelError(f"the model's chat template took over {seconds} s") from None


class _OutOfTime(BaseException):
    """It passes the sandbox, which makes a reply of any Exception."""


def _in_another_python(request: bytes, seconds: float) -> bytes:
    command = [sys.executable, "-c", _START, os.path.dirname(__file__), *map(str, sys.path)]
    done = subprocess.run(command, input=request, capture_output=True, timeout=seconds)
    _check_status(done.returncode)
    return done.stdout


def _in_fork(request: bytes, seconds: float) -> bytes:
    set_limits, reply_to = sandbox.set_limits, sandbox.reply_to  # The child must not import.
    reading, writing = os.pipe()
    with open(reading, "rb") as replies:
        with open(writing, "wb") as pipe:
            if not (child := os.fork()):
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.setitimer(signal.ITIMER_REAL, seconds)
                    set_limits()
                    pipe.write(reply_to(request))
                    pipe.flush()
                    os._exit(0)
                finally:
                    os._exit(1)
        try:
            reply = replies.read()
        finally:
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == -signal.SIGALRM:
        raise _OutOfTime
    _check_status(status)
    return reply


def _here(request: bytes, seconds: float) -> bytes:
    """For a frozen program on Windows. The time is checked at each line of Python."""
    reply_to = sandbox.reply_to  # Its import is not timed.
    deadline, tracer = time.monotonic() + seconds, sys.gettrace()

    def check_time(*_: object) -> Any:
        if time.monotonic() > deadline:
            raise _OutOfTime
        return check_time

    sys.settrace(check_time)
    try:
        return reply_to(request)
    finally:
        sys.settrace(tracer)


def _check_status(status: int) -> None:
    if status:
        raise ModelError(f"the model's chat template ended with status {status}")

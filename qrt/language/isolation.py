"""Run `sandbox.py` where a template can be stopped, and cannot use up this process's memory.

One worker process serves every template. It starts on first use, and again if it has ended.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qrt import on_demand
from qrt.errors import ModelError
from qrt.tokenizing.extra import library

if TYPE_CHECKING:
    from qrt.language import sandbox
else:
    sandbox = on_demand.Module("qrt.language.sandbox")

# The folder may be in a zip, and so may Jinja.
_START = (
    "import sys; sys.path[:] = sys.argv[1], *filter(None, sys.path), *sys.argv[2:]; "
    "import sandbox; sandbox.main()"
)

_lock = on_demand.lock_that_forks_wait_for()
_worker: subprocess.Popen[bytes] | _Fork | None = None


def ask_sandbox(request: bytes, seconds: float) -> bytes:
    """Its reply. Each is one line, without the newline."""
    try:
        if _has_python() or hasattr(os, "fork"):
            return _in_worker(request, seconds)
        return _here(request, seconds)
    except _OutOfTime:
        raise ModelError(f"the chat template took over {seconds} s") from None


@atexit.register
def stop_worker() -> None:
    global _worker
    worker, _worker = _worker, None
    if worker:
        assert worker.stdin and worker.stdout
        worker.kill()
        worker.wait()
        worker.stdout.close()
        with contextlib.suppress(OSError):
            worker.stdin.close()


class _OutOfTime(BaseException):
    """It passes the sandbox, which makes a reply of any Exception."""


def _has_python() -> bool:
    """In a frozen program, `sys.executable` is the program. An embedded Python may have none."""
    return bool(sys.executable) and not getattr(sys, "frozen", False)


def _in_worker(request: bytes, seconds: float) -> bytes:
    global _worker
    with _lock:
        # After a fork, the parent's worker is no child of this process, and so counts as ended.
        # One that was killed a moment ago does not yet, but gives no reply.
        if _worker and _worker.poll() is None and (reply := _exchange(_worker, request, seconds)):
            return reply
        stop_worker()
        _worker = worker = _start_python() if _has_python() else _Fork()
        if reply := _exchange(worker, request, seconds):
            return reply
    raise ModelError(f"the chat template's process ended with status {worker.returncode}")


def _exchange(worker: subprocess.Popen[bytes] | _Fork, request: bytes, seconds: float) -> bytes:
    """The reply is empty if the worker has ended."""
    assert worker.stdin and worker.stdout
    deadline, timer = time.monotonic() + seconds, threading.Timer(seconds, worker.kill)
    reply = b""
    try:
        timer.start()
        with contextlib.suppress(OSError):
            worker.stdin.write(request + b"\n")
            worker.stdin.flush()
        reply = worker.stdout.readline()
    finally:
        timer.cancel()
        if not reply.endswith(b"\n"):  # After Ctrl-C, a late reply would pass for the next.
            stop_worker()
    if reply.endswith(b"\n"):
        return reply[:-1]
    if time.monotonic() >= deadline:
        raise _OutOfTime
    return b""


def _start_python() -> subprocess.Popen[bytes]:
    """It takes Jinja from where this process did, however that was found."""
    packages = [Path(library(name).__path__[0]).parent for name in ("jinja2", "markupsafe")]
    # Without `site`, it starts sooner, and no .pth file can print into the replies.
    command = [sys.executable, "-S", "-c", _START, os.path.dirname(__file__), *map(str, packages)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)


class _Fork:
    """The worker as a fork of this process, with the methods of a Popen."""

    def __init__(self) -> None:
        library("jinja2")
        serve = sandbox.serve  # The child must not import.
        (requests, to_child), (from_child, replies) = os.pipe(), os.pipe()
        self.returncode: int | None = None
        self._pid = os.fork()
        if not self._pid:
            try:
                # It outlasts the program's files and sockets, and must not keep them open.
                os.dup2(requests, 0)
                os.dup2(replies, 1)
                os.closerange(2, os.sysconf("SC_OPEN_MAX"))
                serve(os.fdopen(0, "rb"), os.fdopen(1, "wb"))
            finally:
                os._exit(1)
        os.close(requests)
        os.close(replies)
        self.stdin, self.stdout = os.fdopen(to_child, "wb"), os.fdopen(from_child, "rb")

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self) -> int | None:
        return self._reap(0)

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self._pid, signal.SIGKILL)

    def _reap(self, flags: int) -> int | None:
        if self.returncode is None:
            try:
                ended, status = os.waitpid(self._pid, flags)
            except ChildProcessError:
                ended, status = self._pid, 0
            if ended:
                self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode


def _here(request: bytes, seconds: float) -> bytes:
    """For a frozen program on Windows. The time is checked at each line of Python."""
    library("jinja2")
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

"""The child process in which a peer runs, since some of its kernels abort."""

from __future__ import annotations

import contextlib
import os
import pickle
import pkgutil
import signal
import subprocess
import tempfile
import textwrap
from typing import Any

from qrt.diagnose.peer import worker
from qrt.errors import Error

# The worker's source comes through the pipe, since its file may be in a zip. As for any script,
# nothing is imported from the working folder.
_START = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import pickle; exec(pickle.load(sys.stdin.buffer))"
)


class PeerError(Error):
    """The peer failed, and qrt did not."""


class PeerCrashError(PeerError):
    """Its process ended."""


class WorkerProcess:
    """`worker.py`, running in that Python."""

    def __init__(self, python: str) -> None:
        self.name = python  # in messages
        pipe = subprocess.PIPE
        with contextlib.ExitStack() as cleanup:
            self._log = cleanup.enter_context(tempfile.TemporaryFile())
            self.child = cleanup.enter_context(
                subprocess.Popen([python, "-c", _START], stdin=pipe, stdout=pipe, stderr=self._log)
            )
            self._cleanup = cleanup.pop_all()
        with contextlib.suppress(OSError):  # The first request finds out why it has ended.
            self._send(pkgutil.get_data("qrt.diagnose.peer", "worker.py"))

    def ask(self, method: str, *arguments: Any) -> Any:
        """What that method of the Worker returns."""
        assert self.child.stdout
        logged_before = self._log.seek(0, os.SEEK_END)
        try:
            self._send((method, arguments))
            problem, result = pickle.load(self.child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise PeerCrashError(f"{self.name} {self._ending()}") from None
        if problem and "micro" in method:  # it prints its reason, and raises a vague error
            problem = self._logged(logged_before) or problem
        if problem:
            raise PeerError(f"{self.name} failed: {textwrap.shorten(problem, 200)}")
        return result

    def close(self) -> None:
        self.child.kill()
        with contextlib.suppress(BrokenPipeError):
            self._cleanup.close()

    def _send(self, value: object) -> None:
        assert self.child.stdin
        pickle.dump(value, self.child.stdin, worker.PROTOCOL)
        self.child.stdin.flush()

    def _logged(self, start: int) -> str:
        self._log.seek(start)
        return self._log.read().decode(errors="replace").strip()

    def _ending(self) -> str:
        try:
            status = self.child.wait(timeout=5)
        except subprocess.TimeoutExpired:
            return "does not answer as a Python would"
        if status < 0 and -status == signal.SIGALRM:
            return f"did not finish one run in {worker.MICRO_SECONDS} s"
        if status < 0:
            return f"crashed ({signal.strsignal(-status)})"
        last_line = self._logged(0).rpartition("\n")[2]
        return f"exited with status {status}{last_line and ': '}{last_line}"

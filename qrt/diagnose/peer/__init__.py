"""A real LiteRT, tflite-runtime or TFLite Micro, in a child process, since some kernels abort."""

from __future__ import annotations

import contextlib
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qrt.diagnose.peer import worker
from qrt.errors import Error, InputError
from qrt.format import load
from qrt.format.rewrite import with_outputs
from qrt.format.writer import write_model
from qrt.predict.loaded import LoadedModel

PACKAGES = {"litert": "ai_edge_litert", "tflite": "tflite_runtime", "micro": "tflite_micro"}
"""By the numerics profile that gives the bytes of the package's reference kernels."""

KERNELS = {
    "reference": "BUILTIN_REF",
    "optimized": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    "xnnpack": "AUTO",
}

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


class NoPeerError(PeerError):
    """None is installed."""


@dataclass(frozen=True)
class PeerVersion:
    package: str
    version: str
    numerics: str

    def __str__(self) -> str:
        return f"{self.package} {self.version}"


class Peer(contextlib.AbstractContextManager["Peer"]):
    """The peer that `python` has. Among several, `numerics` chooses, or else PACKAGES' order.

    TFLite Micro counts only with `micro`, and no other peer stands in for it.
    """

    def __init__(
        self, python: str | None = None, numerics: str | None = None, *, micro: bool = False
    ) -> None:
        if not python and getattr(sys, "frozen", False):  # `sys.executable` is the program itself
            raise NoPeerError("a frozen qrt has no Python for a peer: give one with --peer-python")
        self._python = python or sys.executable
        self._name = self._python
        self._process: subprocess.Popen[bytes] | None = None
        self._cleanup = contextlib.ExitStack()
        self._wants_micro = micro and numerics == "micro"
        allowed = ["micro"] if self._wants_micro else [k for k in PACKAGES if micro or k != "micro"]
        self._packages = [PACKAGES[key] for key in sorted(allowed, key=lambda k: k != numerics)]
        self._kept: dict[tuple[LoadedModel, tuple[int, ...]], int] = {}
        try:
            self.version = self._start()
        except BaseException:
            self.close()
            raise
        self._name = f"the peer, {self.version},"
        self._is_micro = self.version.numerics == "micro"
        self.kernels = ["reference"] if self._is_micro else list(KERNELS)

    def run(
        self,
        model: LoadedModel,
        inputs: Sequence[np.ndarray],
        kernels: str,
        inner: Sequence[int] = (),
    ) -> list[np.ndarray]:
        """The model's outputs from a fresh state, or else the `inner` tensors.

        Those are made outputs of the peer's copy of the model. Asking it to preserve all tensors
        is not enough: 2.14 still overwrites an input of ADD and MUL, and XNNPACK keeps none.
        """
        if kernels not in self.kernels:
            raise InputError(f"{self.version} has only reference kernels: leave out --kernels")
        tensors = list(inner or model.output_indices)
        outputs = tuple(dict.fromkeys([*model.graph.outputs, *inner])) if inner else ()
        key, packed = self._keep(model, outputs), [*map(worker.pack, inputs)]
        if self._is_micro:
            if model.graph_index:
                raise InputError(f"{self.version} runs only the first graph: leave out --signature")
            positions = [(outputs or model.graph.outputs).index(at) for at in tensors]
            results = self._ask("run_micro", key, packed, positions)
        else:
            signature, threads = model.options.signature, model.options.threads or 1
            names = model.graph.inputs if signature is None else [t.name for t in model.inputs]
            setup = key, KERNELS[kernels], threads, signature, dict(zip(names, packed))
            results = self._ask("run", model.graph_index, tensors, *setup)
        return [*map(worker.unpack, results)]

    def time(self) -> float:
        """The seconds that the last run takes, over one burst."""
        return self._ask("time")

    def kernels_used(self, model: LoadedModel, asked: str) -> str:
        """In the last run. 2.14's XNNPACK takes no quantized operator, and says nothing of it."""
        # The peer lists the operators of its first graph only.
        passed_over = asked == "xnnpack" and model.graph_index == 0 and not self._ask("delegated")
        return "optimized" if passed_over else asked

    def close(self) -> None:
        if self._process:
            self._process.kill()
        with contextlib.suppress(BrokenPipeError):
            self._cleanup.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> PeerVersion:
        self._log = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        command, pipe = [self._python, "-c", _START], subprocess.PIPE
        self._process = self._cleanup.enter_context(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log)
        )
        assert self._process.stdin
        source = pkgutil.get_data(__name__, "worker.py")
        with contextlib.suppress(OSError):  # The first request finds out why it has ended.
            pickle.dump(source, self._process.stdin, worker.PROTOCOL)
        found = self._ask("find", self._packages)
        if found is None and self._wants_micro:
            raise NoPeerError(
                f"{self._python} has no TFLite Micro: pip install tflite-micro, "
                "or give --peer-python a Python that has it"
            )
        if found is None:
            raise NoPeerError(
                f"{self._python} has neither ai-edge-litert nor tflite-runtime: "
                "pip install ai-edge-litert, or give --peer-python a Python that has one"
            )
        numerics = next(name for name, package in PACKAGES.items() if package == found[0])
        return PeerVersion(found[0].replace("_", "-"), found[1], numerics)

    def _keep(self, model: LoadedModel, outputs: tuple[int, ...]) -> int:
        """The worker's key for the model's file, with these outputs if any are given."""
        if (model, outputs) not in self._kept:
            whole = model.model
            if whole.weights:  # they lie outside its content
                whole = load(write_model(whole))
            content = with_outputs(whole, model.graph_index, outputs) if outputs else whole.content
            self._ask("keep", len(self._kept), bytes(content))
            self._kept[model, outputs] = len(self._kept)
        return self._kept[model, outputs]

    def _ask(self, method: str, *arguments: Any) -> Any:
        process = self._process
        assert process and process.stdin and process.stdout
        logged_before = self._log.seek(0, os.SEEK_END)
        try:
            pickle.dump((method, arguments), process.stdin, worker.PROTOCOL)
            process.stdin.flush()
            problem, result = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise PeerCrashError(f"{self._name} {self._ending(process)}") from None
        if problem and method == "run_micro":  # it prints its reason, and raises a vague error
            self._log.seek(logged_before)
            problem = self._log.read().decode(errors="replace").strip() or problem
        if problem:
            raise PeerError(f"{self._name} failed: {textwrap.shorten(problem, 200)}")
        return result

    def _ending(self, process: subprocess.Popen[bytes]) -> str:
        try:
            status = process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            return "does not answer as a Python would"
        if status < 0 and -status == signal.SIGALRM:
            return f"did not finish one run in {worker.MICRO_SECONDS} s"
        if status < 0:
            return f"crashed ({signal.strsignal(-status)})"
        self._log.seek(0)
        last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"exited with status {status}{last_line and ': '}{last_line}"

"""A real tflite-runtime or ai-edge-litert, in a child process, since some of its kernels abort."""

from __future__ import annotations

import contextlib
import pickle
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
from qrt.errors import Error
from qrt.format.rewrite import with_outputs
from qrt.predict.loaded import LoadedModel

PACKAGES = {"litert": "ai_edge_litert", "tflite": "tflite_runtime"}
"""By the numerics profile that gives the bytes of the package's reference kernels."""

KERNELS = {
    "reference": "BUILTIN_REF",
    "optimized": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    "xnnpack": "AUTO",
}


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
    """The peer that `python` has. If it has both, `numerics` chooses, and LiteRT is the default."""

    def __init__(self, python: str | None = None, numerics: str | None = None) -> None:
        self._python = python or sys.executable
        self._name = self._python
        self._process: subprocess.Popen[bytes] | None = None
        self._cleanup = contextlib.ExitStack()
        self._packages = [PACKAGES[key] for key in sorted(PACKAGES, key=lambda k: k != numerics)]
        self._kept: dict[tuple[LoadedModel, tuple[int, ...]], int] = {}
        try:
            self.version = self._start()
        except BaseException:
            self.close()
            raise
        self._name = f"the peer, {self.version},"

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
        setup = self._setup(model, inputs, kernels, tuple(inner))
        tensors = list(inner or model.output_indices)
        return [*map(worker.unpack, self._ask("run", model.graph_index, tensors, *setup))]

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
        command, pipe = [self._python, worker.__file__], subprocess.PIPE
        self._process = self._cleanup.enter_context(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log)
        )
        found = self._ask("find", self._packages)
        if found is None:
            raise NoPeerError(
                f"{self._python} has neither ai-edge-litert nor tflite-runtime: "
                "pip install ai-edge-litert, or give --peer-python a Python that has one"
            )
        numerics = next(name for name, package in PACKAGES.items() if package == found[0])
        return PeerVersion(found[0].replace("_", "-"), found[1], numerics)

    def _setup(
        self, model: LoadedModel, inputs: Sequence[np.ndarray], kernels: str, inner: tuple[int, ...]
    ) -> tuple[Any, ...]:
        if (model, inner) not in self._kept:
            outputs = list(dict.fromkeys([*model.graph.outputs, *inner]))
            content = with_outputs(model.model, model.graph_index, outputs) if inner else None
            self._ask("keep", len(self._kept), content or bytes(model.model.content))
            self._kept[model, inner] = len(self._kept)
        signature, threads = model.options.signature, model.options.threads or 1
        names = model.graph.inputs if signature is None else [t.name for t in model.inputs]
        packed = dict(zip(names, map(worker.pack, inputs)))
        return self._kept[model, inner], KERNELS[kernels], threads, signature, packed

    def _ask(self, method: str, *arguments: Any) -> Any:
        process = self._process
        assert process and process.stdin and process.stdout
        try:
            pickle.dump((method, arguments), process.stdin, worker.PROTOCOL)
            process.stdin.flush()
            problem, result = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise PeerCrashError(f"{self._name} {self._ending(process)}") from None
        if problem:
            raise PeerError(f"{self._name} failed: {textwrap.shorten(problem, 200)}")
        return result

    def _ending(self, process: subprocess.Popen[bytes]) -> str:
        try:
            status = process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            return "does not answer as a Python would"
        if status < 0:
            return f"crashed ({signal.strsignal(-status)})"
        self._log.seek(0)
        last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"exited with status {status}{last_line and ': '}{last_line}"

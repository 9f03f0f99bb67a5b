"""A real LiteRT, tflite-runtime or TFLite Micro, to run models on."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qrt.diagnose.peer import worker
from qrt.diagnose.peer.process import PeerError, WorkerProcess
from qrt.errors import InputError
from qrt.format import load
from qrt.format.rewrite import with_outputs
from qrt.format.writer import write_model
from qrt.graph import Model
from qrt.predict.loaded import LoadedModel

PACKAGES = {"litert": "ai_edge_litert", "tflite": "tflite_runtime", "micro": "tflite_micro"}
"""By the numerics profile that gives the bytes of the package's reference kernels."""

KERNELS = {
    "reference": "BUILTIN_REF",
    "optimized": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    "xnnpack": "AUTO",
}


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
        self._process = WorkerProcess(python or sys.executable)
        try:
            self.version = _find(self._process, numerics, micro)
        except BaseException:
            self._process.close()
            raise
        self._process.name = f"the peer, {self.version},"
        self._kept: dict[tuple[LoadedModel, tuple[int, ...]], int] = {}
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
            results = self._process.ask("run_micro", key, packed, positions)
        else:
            signature, threads = model.options.signature, model.options.threads or 1
            names = model.graph.inputs if signature is None else [t.name for t in model.inputs]
            setup = key, KERNELS[kernels], threads, signature, dict(zip(names, packed))
            results = self._process.ask("run", model.graph_index, tensors, *setup)
        return [*map(worker.unpack, results)]

    def micro_arena(self, model: Model) -> int:
        """The bytes that TFLite Micro needs for the model, on the peer's machine."""
        return self._process.ask("micro_arena", bytes(_self_contained(model).content))

    def time(self) -> float:
        """The seconds that the last run takes, over one burst."""
        return self._process.ask("time")

    def kernels_used(self, model: LoadedModel, asked: str) -> str:
        """In the last run. 2.14's XNNPACK takes no quantized operator, and says nothing of it."""
        # The peer lists the operators of its first graph only.
        can_tell = asked == "xnnpack" and model.graph_index == 0
        return "optimized" if can_tell and not self._process.ask("delegated") else asked

    def __exit__(self, *_: object) -> None:
        self._process.close()

    def _keep(self, model: LoadedModel, outputs: tuple[int, ...]) -> int:
        """The worker's key for the model's file, with these outputs if any are given."""
        if (model, outputs) not in self._kept:
            whole = _self_contained(model.model)
            content = with_outputs(whole, model.graph_index, outputs) if outputs else whole.content
            self._process.ask("keep", len(self._kept), bytes(content))
            self._kept[model, outputs] = len(self._kept)
        return self._kept[model, outputs]


def _self_contained(model: Model) -> Model:
    return load(write_model(model)) if model.weights else model


def _find(process: WorkerProcess, numerics: str | None, micro: bool) -> PeerVersion:
    wants_micro = micro and numerics == "micro"
    allowed = ["micro"] if wants_micro else [key for key in PACKAGES if micro or key != "micro"]
    profiles = {PACKAGES[key]: key for key in sorted(allowed, key=lambda key: key != numerics)}
    if found := process.ask("find", list(profiles)):
        package, version = found
        return PeerVersion(package.replace("_", "-"), version, profiles[package])
    if wants_micro:
        raise NoPeerError(
            f"{process.name} has no TFLite Micro: pip install tflite-micro, "
            "or give --peer-python a Python that has it"
        )
    raise NoPeerError(
        f"{process.name} has neither ai-edge-litert nor tflite-runtime: "
        "pip install ai-edge-litert, or give --peer-python a Python that has one"
    )

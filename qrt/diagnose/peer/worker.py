"""The script that runs in the peer's process.

Its Python may have no qrt, and another NumPy. So this file imports nothing of qrt's, and arrays
travel as plain data. A request is the name of a method of Worker with its arguments.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import pickle
import signal
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

PROTOCOL = 4
BURST_SECONDS = 0.02
MICRO_SECONDS = 120  # where a loop's shapes change, TFLite Micro may never return
MICRO_ARENA_BYTES = 2**30  # only the pages that a model uses take memory
MICRO_ARENA_ALIGNMENT = 16

Packed = tuple[str, tuple[int, ...], Any]


def pack(array: np.ndarray) -> Packed:
    if array.dtype.kind in "OS":
        return "O", array.shape, array.ravel().tolist()
    return array.dtype.str, array.shape, array.tobytes()


def unpack(packed: Packed) -> np.ndarray:
    dtype, shape, data = packed
    flat = np.array(data, object) if dtype == "O" else np.frombuffer(data, dtype).copy()
    return flat.reshape(shape)


def burst(call: Callable[[], object]) -> float:
    """The median seconds of a short series of calls, after one that warms the caches."""
    call()
    times: list[float] = []
    end = time.perf_counter() + BURST_SECONDS
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


class Worker:
    def __init__(self) -> None:
        self._models: dict[int, bytes] = {}

    def find(self, packages: Sequence[str]) -> tuple[str, str] | None:
        """The first of these packages that is installed, and its version."""
        for package in filter(importlib.util.find_spec, packages):
            if package == "tflite_runtime" and not np.__version__.startswith("1."):
                raise ImportError(f"tflite-runtime needs numpy 1, and has {np.__version__}")
            module = "python.tflite_micro.runtime" if package == "tflite_micro" else "interpreter"
            self._peer = importlib.import_module(f"{package}.{module}")
            return package, sys.modules[package].__version__
        return None

    def keep(self, key: int, content: bytes) -> None:
        self._models[key] = content

    def run(self, graph: int, tensors: Sequence[int], *setup: Any) -> list[Packed]:
        """One run in a new interpreter, since resetting an old one leaves some state behind."""
        self._interpreter, self._call = self._set_up(*setup)
        self._call()
        return [pack(self._interpreter.get_tensor(at, graph)) for at in tensors]

    def run_micro(self, key: int, inputs: Sequence[Packed], outputs: Sequence[int]) -> list[Packed]:
        """TFLite Micro has an API of its own, which takes inputs and outputs by position."""
        signal.alarm(MICRO_SECONDS)
        try:
            micro = self._peer.Interpreter.from_bytes(
                self._models[key], arena_size=MICRO_ARENA_BYTES
            )
            for position, packed in enumerate(inputs):
                micro.set_input(unpack(packed), position)
            micro.invoke()
        finally:
            signal.alarm(0)
        return [pack(micro.get_output(position)) for position in outputs]

    def micro_arena(self, content: bytes) -> int:
        """The smallest in which TFLite Micro allocates the model's tensors.

        The total that it reports can be too small, as it leaves out what planning needs.
        """
        self._peer.Interpreter.from_bytes(content, arena_size=MICRO_ARENA_BYTES)
        failing, fitting = 0, 1024
        while fitting < MICRO_ARENA_BYTES and not self._fits_micro(content, fitting):
            failing, fitting = fitting, 2 * fitting
        while fitting - failing > MICRO_ARENA_ALIGNMENT:
            middle = (failing + fitting) // 2
            if self._fits_micro(content, middle):
                fitting = middle
            else:
                failing = middle
        return fitting

    def time(self) -> float:
        return burst(self._call)

    def delegated(self) -> bool:
        return any(op["op_name"] == "DELEGATE" for op in self._interpreter._get_ops_details())

    def _fits_micro(self, content: bytes, size: int) -> bool:
        """In a child process, since too small an arena can crash it."""
        import resource  # which Windows lacks, as it does the wheel

        if child := os.fork():
            return os.waitpid(child, 0)[1] == 0
        status = 1
        try:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            self._peer.Interpreter.from_bytes(content, arena_size=size)
            status = 0
        finally:
            os._exit(status)

    def _set_up(
        self, key: int, resolver: str, threads: int, signature: str | None, inputs: dict[Any, Any]
    ) -> tuple[Any, Callable[[], object]]:
        """An interpreter, and what a user's loop would do with it."""
        interpreter = self._peer.Interpreter(
            model_content=self._models[key],
            experimental_op_resolver_type=self._peer.OpResolverType[resolver],
            num_threads=threads,
        )
        arrays = {name: unpack(packed) for name, packed in inputs.items()}
        if signature is not None:
            runner = interpreter.get_signature_runner(signature)
            return interpreter, lambda: runner(**arrays)
        for detail in interpreter.get_input_details():
            if tuple(detail["shape"]) != arrays[detail["index"]].shape:
                interpreter.resize_tensor_input(detail["index"], arrays[detail["index"]].shape)
        interpreter.allocate_tensors()
        feeds = list(arrays.items())
        fetches = [detail["index"] for detail in interpreter.get_output_details()]

        def call() -> object:
            for index, array in feeds:
                interpreter.set_tensor(index, array)
            interpreter.invoke()
            return [interpreter.get_tensor(index) for index in fetches]

        return interpreter, call


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the peer prints must not mix with the replies
    worker = Worker()
    while True:  # until qrt ends this process, or the pipe closes
        method, arguments = pickle.load(sys.stdin.buffer)
        problem = result = None
        try:
            result = getattr(worker, method)(*arguments)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        pickle.dump((problem, result), replies, PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    serve()

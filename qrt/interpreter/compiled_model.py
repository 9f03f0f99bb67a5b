"""LiteRT's CompiledModel, on the CPU. Like LiteRT's module, this one has the classes it takes."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from qrt.errors import Error, InputError
from qrt.format import Source, load
from qrt.format.tensors import check_size
from qrt.graph import Graph, Shape, Signature, Tensor
from qrt.interpreter.errors import RunError, converted, raised_as, require_resizable
from qrt.interpreter.options import (
    CpuKernelMode,
    CpuOptions,
    Environment,
    EnvironmentOptions,
    HardwareAccelerator,
    Options,
)
from qrt.interpreter.tensor_buffer import TensorBuffer
from qrt.runtime.executor import Executor

__all__ = [
    "CompiledModel",
    "CpuKernelMode",
    "CpuOptions",
    "Environment",
    "EnvironmentOptions",
    "HardwareAccelerator",
    "Options",
    "TensorBuffer",
]

_PLACEHOLDER = "<placeholder signature>"  # LiteRT's key for a model that has no signature
_HOST_MEMORY = 1  # among LiteRT's types of buffer

_Item = TypeVar("_Item")


@dataclass
class _End:
    """An input or output of a signature."""

    name: str
    index: int  # among the graph's tensors
    tensor: Tensor
    shape: Shape  # after any resize

    def details(self) -> dict[str, Any]:
        name, dtype = self.tensor.name, self.tensor.dtype.name
        return {"name": name, "index": self.index, "dtype": dtype, "shape": list(self.shape)}

    def requirements(self) -> dict[str, Any]:
        size = math.prod(self.shape) * self.tensor.dtype.itemsize
        return {"buffer_size": size, "supported_types": [_HOST_MEMORY]}

    def new_buffer(self) -> TensorBuffer:
        if self.tensor.dtype.hasobject:
            raise RunError(f"no TensorBuffer holds {self.tensor.type}: use qrt.Executor")
        with raised_as(RunError):
            check_size(self.shape, self.tensor.dtype)
        return TensorBuffer(np.zeros(self.shape, self.tensor.dtype))


class _Entry:
    """One signature. LiteRT lists its inputs and outputs in the graph's order, as Executor does."""

    def __init__(self, executor: Executor, graph: Graph, signature: Signature) -> None:
        def ends(names: Sequence[Tensor], indices: Sequence[int]) -> list[_End]:
            tensors = (graph.tensors[at] for at in indices)
            return [_End(n.name, at, t, t.shape) for n, at, t in zip(names, indices, tensors)]

        self._executor, self._resized = executor, False
        named = [signature.outputs[x.name] for x in executor.outputs] if signature.outputs else []
        self.inputs = ends(executor.inputs, graph.inputs)
        self._outputs = ends(executor.outputs, named or graph.outputs)

    def names(self) -> dict[str, list[str]]:
        sides = {"inputs": self.inputs, "outputs": self._outputs}
        return {side: [end.name for end in ends] for side, ends in sides.items()}

    @property
    def outputs(self) -> list[_End]:
        """After a resize, their shapes come from a run on zeros, which leaves the state alone."""
        if self._resized:
            state = self._executor.save_state()
            try:
                self._results([end.new_buffer()._array for end in self.inputs])
            finally:
                self._executor.load_state(state)
        return self._outputs

    def resize(self, end: _End, shape: Shape, strict: bool) -> None:
        require_resizable(repr(end.name), end.tensor.shape_signature or end.shape, shape, strict)
        self._resized |= shape != end.shape
        end.shape = shape

    def run(self, inputs: Sequence[TensorBuffer], outputs: Sequence[TensorBuffer]) -> None:
        if (len(inputs), len(outputs)) != (len(self.inputs), len(self._outputs)):
            raise RunError(
                f"the signature needs a buffer for each of {self.names()}, "
                f"but got {len(inputs)} and {len(outputs)}"
            )
        for buffer, result in zip(outputs, self._results(map(self._input, self.inputs, inputs))):
            buffer._store(result)

    def _input(self, end: _End, buffer: TensorBuffer) -> np.ndarray:
        """As in LiteRT, a buffer of another shape resizes the input's free dimensions."""
        array = buffer._array
        if array.dtype != end.tensor.dtype:
            raise RunError(f"{end.name!r} is {end.tensor.dtype}, but its buffer is {array.dtype}")
        if array.shape == end.shape:
            return array
        if array.shape == (math.prod(end.shape),):
            return array.reshape(end.shape)
        self.resize(end, array.shape, strict=True)
        return array

    def _results(self, arrays: Iterable[np.ndarray]) -> list[np.ndarray]:
        try:
            results = self._executor.run(*arrays)[:]
        except Error as error:
            raise converted(error, RunError) from error
        for end, result in zip(self._outputs, results):
            end.shape = result.shape
        self._resized = False
        return results


class CompiledModel:
    """Runs a model through LiteRT's newer API. Make one with `from_file` or `from_buffer`.

    `numerics` and `jit` are qrt's own, as in `qrt.Executor`. A `kernel_mode` without XNNPACK makes
    "tflite" the default.
    """

    def __init__(self, entries: Mapping[str, _Entry], environment: Environment) -> None:
        self._open: Mapping[str, _Entry] | None = entries
        self.environment = environment

    @classmethod
    def from_file(
        cls,
        model_path: str | os.PathLike[str],
        hardware_accel: HardwareAccelerator | None = None,
        environment: Environment | None = None,
        options: Options | None = None,
        *,
        numerics: str | None = None,
        jit: bool = True,
    ) -> CompiledModel:
        entries = _entries(model_path, _cpu_options(hardware_accel, options), numerics, jit)
        return cls(entries, environment or Environment.create())

    @classmethod
    def from_buffer(
        cls,
        model_data: bytes,
        hardware_accel: HardwareAccelerator | None = None,
        environment: Environment | None = None,
        options: Options | None = None,
        *,
        numerics: str | None = None,
        jit: bool = True,
    ) -> CompiledModel:
        entries = _entries(model_data, _cpu_options(hardware_accel, options), numerics, jit)
        return cls(entries, environment or Environment.create())

    def close(self) -> None:
        self._open = None

    def __enter__(self) -> CompiledModel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def is_fully_accelerated(self) -> bool:
        """Always, since the CPU is the only accelerator and takes every operator."""
        return True

    def get_num_signatures(self) -> int:
        return len(self._entries)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {key: entry.names() for key, entry in self._entries.items()}

    def get_signature_by_index(self, index: int) -> dict[str, Any]:
        key = _at(list(self._entries), index, "signature")
        return {"key": key, **self._entries[key].names()}

    def get_signature_index(self, key: str) -> int:
        """-1 if there is none. The empty key stands for the first."""
        keys = list(self._entries)
        return keys.index(key) if key in keys else -1 if key else 0

    def get_input_tensor_details(self, signature_key: str) -> dict[str, Any]:
        return {end.name: end.details() for end in self._by_key(signature_key).inputs}

    def get_output_tensor_details(self, signature_key: str) -> dict[str, Any]:
        return {end.name: end.details() for end in self._by_key(signature_key).outputs}

    def get_input_buffer_requirements(
        self, input_index: int, signature_index: int = 0
    ) -> dict[str, Any]:
        return _at(self._by_index(signature_index).inputs, input_index, "input").requirements()

    def get_output_buffer_requirements(
        self, output_index: int, signature_index: int = 0
    ) -> dict[str, Any]:
        return _at(self._by_index(signature_index).outputs, output_index, "output").requirements()

    def create_input_buffers(self, signature_index: int) -> list[TensorBuffer]:
        return [end.new_buffer() for end in self._by_index(signature_index).inputs]

    def create_output_buffers(self, signature_index: int) -> list[TensorBuffer]:
        return [end.new_buffer() for end in self._by_index(signature_index).outputs]

    def create_input_buffer_by_name(self, signature_key: str, input_name: str) -> TensorBuffer:
        return _named(self._by_key(signature_key).inputs, input_name).new_buffer()

    def create_output_buffer_by_name(self, signature_key: str, output_name: str) -> TensorBuffer:
        return _named(self._by_key(signature_key).outputs, output_name).new_buffer()

    def resize_input_tensor(
        self, input_index: int, dims: Sequence[int], signature_index: int = 0, strict: bool = True
    ) -> None:
        """With `strict`, only the dimensions that the model leaves free may change."""
        entry = self._by_index(signature_index)
        entry.resize(_at(entry.inputs, input_index, "input"), tuple(map(int, dims)), strict)

    def resize_input_tensor_by_name(
        self, signature_key: str, input_name: str, dims: Sequence[int], strict: bool = True
    ) -> None:
        with raised_as(InputError):
            entry = self._by_key(signature_key)
            end = _named(entry.inputs, input_name)
        entry.resize(end, tuple(map(int, dims)), strict)

    def run_by_index(
        self,
        signature_index: int,
        input_buffers: Sequence[TensorBuffer],
        output_buffers: Sequence[TensorBuffer],
    ) -> None:
        self._by_index(signature_index).run(input_buffers, output_buffers)

    def run_by_name(
        self,
        signature_key: str,
        input_map: Mapping[str, TensorBuffer],
        output_map: Mapping[str, TensorBuffer],
    ) -> None:
        entry, buffers = self._by_key(signature_key), []
        for (side, names), given in zip(entry.names().items(), (input_map, output_map)):
            if missing := [name for name in names if name not in given]:
                raise RunError(f"these {side} have no buffer: {missing}")
            buffers.append([given[name] for name in names])
        entry.run(*buffers)

    @property
    def _entries(self) -> Mapping[str, _Entry]:
        if self._open is None:
            raise RunError("this CompiledModel has been closed")
        return self._open

    def _by_index(self, index: int) -> _Entry:
        return _at(list(self._entries.values()), index, "signature")

    def _by_key(self, key: str) -> _Entry:
        if (index := self.get_signature_index(key)) < 0:
            raise RunError(f"there is no signature {key!r}: the model has {list(self._entries)}")
        return self._by_index(index)


def _cpu_options(accelerators: HardwareAccelerator | None, options: Options | None) -> CpuOptions:
    """It reads attributes only, so that LiteRT's own Options and flags serve too."""
    if options is None:
        options = Options() if accelerators is None else Options(accelerators)
    elif accelerators is not None:
        raise InputError("give either `options` or `hardware_accel`")
    if not int(options.hardware_accelerators) & HardwareAccelerator.CPU:
        raise RunError("qrt runs on the CPU only: add HardwareAccelerator.CPU")
    return options.cpu_options


def _entries(source: Source, cpu: CpuOptions, numerics: str | None, jit: bool) -> dict[str, _Entry]:
    threads = max(cpu.num_threads, 0) or None
    if numerics is None:
        is_reference = cpu.kernel_mode in (CpuKernelMode.REFERENCE, CpuKernelMode.BUILTIN)
        numerics = "tflite" if is_reference else "default"
    with raised_as(RunError):
        model = load(source)
        main = Executor(model, threads=threads, numerics=numerics, jit=jit)
        entries = {
            key: _Entry(main.with_signature(key), model.graphs[signature.graph], signature)
            for key, signature in model.signatures.items()
        }
    return entries or {_PLACEHOLDER: _Entry(main, model.graphs[0], model.signature(None))}


def _at(items: Sequence[_Item], index: int, kind: str) -> _Item:
    if not 0 <= index < len(items):
        raise RunError(f"there is no {kind} {index}: there are {len(items)}, from 0")
    return items[index]


def _named(ends: Sequence[_End], name: str) -> _End:
    for end in ends:
        if end.name == name:
            return end
    raise RunError(f"there is no tensor {name!r} among {[end.name for end in ends]}")

"""The settings that LiteRT's CompiledModel takes. Only the CPU's threads and kernel mode matter."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any


class HardwareAccelerator(enum.IntFlag):
    CPU = 1
    GPU = 2
    NPU = 4


class CpuKernelMode(enum.IntEnum):
    """qrt gives the reference kernels' integers under each."""

    DELEGATE = 0
    XNNPACK = 0
    REFERENCE = 1
    BUILTIN = 2


@dataclass
class CpuOptions:
    num_threads: int = 0  # as many as pay off
    kernel_mode: CpuKernelMode | None = None
    enable_ynnpack: bool = False
    xnnpack_flags: int | None = None
    xnnpack_weight_cache_path: str = ""


class Options:
    def __init__(
        self,
        hardware_accelerators: HardwareAccelerator = HardwareAccelerator.CPU,
        cpu_options: CpuOptions | None = None,
        gpu_options: Any = None,
        qualcomm_options: Any = None,
        intel_openvino_options: Any = None,
    ) -> None:
        self.hardware_accelerators = hardware_accelerators
        self.cpu_options = cpu_options or CpuOptions()

    @classmethod
    def create(cls) -> Options:
        return cls()


@dataclass(frozen=True)
class EnvironmentOptions:
    runtime_path: str | None = None
    compiler_plugin_path: str = ""
    dispatch_library_path: str = ""
    compiler_cache_dir: str = ""


@dataclass(frozen=True)
class Environment:
    """In LiteRT it holds the accelerators' libraries. Here it holds nothing."""

    options: EnvironmentOptions

    @classmethod
    def create(cls, options: EnvironmentOptions | str | None = None, **paths: Any) -> Environment:
        if isinstance(options, str):
            options = EnvironmentOptions(options)
        return cls(options or EnvironmentOptions(**paths))

    def close(self) -> None:
        pass

    def __enter__(self) -> Environment:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

"""Answer to the peers' import names."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import sys

from qrt import on_demand

# The releases whose API qrt has. A stand-in for a package that is not installed gives its version.
_VERSIONS = {"tflite_runtime": "2.14.0", "ai_edge_litert": "2.4.1"}

# LiteRT's modules of settings. CompiledModel takes the real ones too, so they are never replaced.
_SETTINGS = ("cpu_kernel_mode", "cpu_options", "environment", "hardware_accelerator", "options")


def install() -> None:
    """Make the peers' `interpreter` modules, and LiteRT's `compiled_model`, be qrt's.

    It holds for this process, and nothing on disk changes. Call it before importing the packages
    that use those names. But for `tensor_buffer`, an installed peer's other modules stay its own.
    """
    for package, version in _VERSIONS.items():
        if package not in sys.modules and importlib.util.find_spec(package) is None:
            spec = importlib.machinery.ModuleSpec(package, None, is_package=True)
            sys.modules[package] = importlib.util.module_from_spec(spec)
            vars(sys.modules[package])["__version__"] = version
            for name in _SETTINGS if package == "ai_edge_litert" else ():
                _alias(package, name, "qrt.interpreter.options")
        _alias(package, "interpreter", "qrt.interpreter")
    for name in ("compiled_model", "tensor_buffer"):
        _alias("ai_edge_litert", name, f"qrt.interpreter.{name}")


def _alias(package: str, name: str, ours: str) -> None:
    module = on_demand.module(ours)
    vars(importlib.import_module(package))[name] = sys.modules[f"{package}.{name}"] = module

"""Answer to the peers' import names."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import sys


def install() -> None:
    """Make `tflite_runtime.interpreter` and `ai_edge_litert.interpreter` be `qrt.interpreter`.

    It holds for this process, and nothing on disk changes. Call it before importing the packages
    that use those names. The other modules of an installed peer stay as they are.
    """
    module = importlib.import_module("qrt.interpreter")
    for name in ("tflite_runtime", "ai_edge_litert"):
        if name not in sys.modules and importlib.util.find_spec(name) is None:
            spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
            sys.modules[name] = importlib.util.module_from_spec(spec)
        vars(importlib.import_module(name))["interpreter"] = module
        sys.modules[f"{name}.interpreter"] = module

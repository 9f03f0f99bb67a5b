"""The Interpreter of tflite-runtime and LiteRT, and LiteRT's CompiledModel, on qrt."""

from typing import TYPE_CHECKING, Any

from qrt import on_demand
from qrt.interpreter.aliases import install
from qrt.interpreter.api import (
    Delegate,
    Interpreter,
    InterpreterWithCustomOps,
    OpResolverType,
    SignatureRunner,
    load_delegate,
)

if TYPE_CHECKING:
    from qrt.interpreter.compiled_model import CompiledModel, TensorBuffer

__all__ = [
    "CompiledModel",
    "Delegate",
    "Interpreter",
    "InterpreterWithCustomOps",
    "OpResolverType",
    "SignatureRunner",
    "TensorBuffer",
    "install",
    "load_delegate",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return on_demand.module("qrt").__version__
    if name not in ("CompiledModel", "TensorBuffer"):
        raise AttributeError(f"module 'qrt.interpreter' has no attribute {name!r}")
    return getattr(on_demand.module("qrt.interpreter.compiled_model"), name)

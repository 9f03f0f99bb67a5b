"""A .tflite runtime in pure Python: the reference kernels' bytes, faster than XNNPACK."""

from typing import TYPE_CHECKING, Any

from qrt import on_demand
from qrt.errors import Error, InputError, LimitError, ModelError, UnsupportedError
from qrt.limits import limits

with on_demand.collector_paused():
    from qrt.runtime.executor import Executor
    from qrt.runtime.values import Outputs

if TYPE_CHECKING:
    from qrt import cker  # noqa: F401
    from qrt.backend_cpu.custom import CustomOperator, register_operator
    from qrt.language.generator import Generator
    from qrt.optimize.quantizing.api import quantize
    from qrt.optimize.training.trainer import Trainer
    from qrt.predict.predictions import Prediction
    from qrt.predict.predictor import Predictor

__version__ = "0.2.0"

__all__ = [
    "CustomOperator",
    "Error",
    "Executor",
    "Generator",
    "InputError",
    "LimitError",
    "ModelError",
    "Outputs",
    "Prediction",
    "Predictor",
    "Trainer",
    "UnsupportedError",
    "limits",
    "quantize",
    "register_operator",
]

# The public names that a plain run does not need, and the module of each.
_ON_DEMAND = {
    "CustomOperator": "qrt.backend_cpu.custom",
    "Generator": "qrt.language.generator",
    "Prediction": "qrt.predict.predictions",
    "Predictor": "qrt.predict.predictor",
    "Trainer": "qrt.optimize.training.trainer",
    "quantize": "qrt.optimize.quantizing.api",
    "register_operator": "qrt.backend_cpu.custom",
}


def __getattr__(name: str) -> Any:
    if name == "cker":
        return on_demand.module("qrt.cker")
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'qrt' has no attribute {name!r}")
    return getattr(on_demand.module(_ON_DEMAND[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_ON_DEMAND})

"""A .tflite runtime in pure Python: the reference kernels' bytes, faster than XNNPACK."""

from qrt.backend_cpu.custom import CustomOperator, register_operator
from qrt.errors import Error, InputError, LimitError, ModelError, UnsupportedError
from qrt.limits import limits
from qrt.runtime.executor import Executor
from qrt.runtime.values import Outputs

__version__ = "0.1.0"

__all__ = [
    "CustomOperator",
    "Error",
    "Executor",
    "InputError",
    "LimitError",
    "ModelError",
    "Outputs",
    "UnsupportedError",
    "limits",
    "register_operator",
]

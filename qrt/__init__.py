"""A .tflite runtime in pure Python: the reference kernels' bytes, faster than XNNPACK."""

from qrt import limits
from qrt.backend_cpu.custom import CustomOperator, register_operator
from qrt.errors import Error, InputError, LimitError, ModelError, UnsupportedError
from qrt.runtime.executor import Executor
from qrt.runtime.values import Outputs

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

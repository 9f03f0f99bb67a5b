"""A .tflite runtime in pure Python: the reference kernels' bytes, faster than XNNPACK."""

from qrt.errors import Error, InputError, LimitError, ModelError, UnsupportedError
from qrt.runtime.executor import Executor

__all__ = ["Error", "Executor", "InputError", "LimitError", "ModelError", "UnsupportedError"]

"""A .tflite runtime in pure Python: the reference kernels' bytes, faster than XNNPACK."""

from qrt.errors import Error, InputError, LimitError, ModelError, UnsupportedError

__all__ = ["Error", "InputError", "LimitError", "ModelError", "UnsupportedError"]

"""Between what users hold and what tensors store."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast, overload

import numpy as np

from qrt import on_demand
from qrt.errors import InputError
from qrt.graph import Quantization, Shape, Tensor, is_quantized

if TYPE_CHECKING:
    from qrt.backend_cpu import scales as tensor_scales
    from qrt.cker.arithmetic import functions, quantize
else:
    tensor_scales = on_demand.Module("qrt.backend_cpu.scales")
    functions = on_demand.Module("qrt.cker.arithmetic.functions")
    quantize = on_demand.Module("qrt.cker.arithmetic.quantize")

CONVERTED_TYPES = ("string", "bfloat16")
"""Even an array of the right dtype needs work: text is checked and encoded, bfloat16 rounded."""


class Outputs(Sequence[np.ndarray]):
    """The results of one run, by position or by name. The caller owns the arrays."""

    __slots__ = ("_arrays", "_tensors")

    def __init__(self, arrays: list[np.ndarray], tensors: Sequence[Tensor]) -> None:
        self._arrays = arrays
        self._tensors = tensors

    @overload
    def __getitem__(self, key: int | str) -> np.ndarray: ...
    @overload
    def __getitem__(self, key: slice) -> list[np.ndarray]: ...
    def __getitem__(self, key: Any) -> Any:
        return self._arrays[self._position(key) if isinstance(key, str) else key]

    def __len__(self) -> int:
        return len(self._arrays)

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self._arrays)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self.keys()

    def __repr__(self) -> str:
        described = (f"{name!r}: {x.dtype}{list(x.shape)}" for name, x in zip(self.keys(), self))
        return f"<Outputs {', '.join(described)}>"

    def keys(self) -> list[str]:
        """The names, in order. So `dict(outputs)` and `**outputs` work."""
        return [tensor.name for tensor in self._tensors]

    def real(self, key: int | str = 0) -> np.ndarray:
        """An output's real values: float32 if it is quantized, else the output itself."""
        position = self._position(key) if isinstance(key, str) else key
        return to_real(self._arrays[position], self._tensors[position])

    def _position(self, name: str) -> int:
        if name not in self:
            raise InputError(f"there is no output {name!r}: the outputs are {self.keys()}")
        return self.keys().index(name)


def to_real(stored: np.ndarray, tensor: Tensor) -> np.ndarray:
    if not is_quantized(tensor):
        return stored
    return np.asarray(quantize.dequantize(_quantize_params(tensor, stored.shape), stored))


def as_input(value: Any, tensor: Tensor) -> np.ndarray:
    """Convert a value to a tensor's type, where that cannot change its meaning."""
    is_array = type(value) is np.ndarray and tensor.type not in CONVERTED_TYPES
    if is_array and value.dtype == tensor.dtype and value.ndim == len(tensor.shape):
        return value
    array = as_array(value, tensor)
    # A file cannot tell a scalar from a tensor of unknown rank.
    if tensor.shape and array.ndim != len(tensor.shape):
        hint = ": add a batch axis with x[None]" if array.shape == tensor.shape[1:] else ""
        raise InputError(
            f"input {tensor.name!r} must have shape "
            f"{list(tensor.shape_signature or tensor.shape)}, not {list(array.shape)}{hint}"
        )
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    converted = _converted(array, tensor, is_python_value=not hasattr(value, "dtype"))
    return functions.round_to_bfloat16(converted) if tensor.type == "bfloat16" else converted


def _converted(array: np.ndarray, tensor: Tensor, *, is_python_value: bool) -> np.ndarray:
    if array.dtype.newbyteorder("=") == tensor.dtype:
        return array.astype(tensor.dtype, copy=False)
    given, needed = array.dtype.kind, tensor.dtype.kind
    if is_quantized(tensor):
        if given == "f":
            return _quantized(array, tensor)
    elif given in "iu" and needed in "iu":
        converted = array.astype(tensor.dtype)
        if (converted == array).all():
            return converted
        raise InputError(f"input {tensor.name!r} has values that do not fit {tensor.type}")
    # Python's integers are numbers. An array of them is more likely a picture yet to be scaled.
    elif needed in "fc" and given in ("f" + needed + ("iu" if is_python_value else "")):
        return array.astype(tensor.dtype)
    real = ", or floats for qrt to quantize" if is_quantized(tensor) else ""
    raise InputError(f"input {tensor.name!r} must be {tensor.type}{real}, not {array.dtype}")


def as_array(value: Any, tensor: Tensor) -> np.ndarray:
    """Text becomes UTF-8 `bytes` objects, and a type that NumPy lacks becomes `tensor.dtype`."""
    try:
        array = np.asarray(value, object if tensor.type == "string" else None)
    except ValueError as error:
        raise InputError(f"the value for {tensor.name!r} is not an array: {error}") from error
    if array.dtype != tensor.dtype and array.dtype.name == tensor.type:  # as in ml_dtypes
        return array.astype(tensor.dtype)
    if tensor.type != "string":
        return array
    if not all(isinstance(item, (str, bytes)) for item in array.flat):
        raise InputError(f"tensor {tensor.name!r} holds strings: give it str or bytes")
    items = [item.encode() if isinstance(item, str) else bytes(item) for item in array.flat]
    return np.array(items, object).reshape(array.shape)


def _quantized(array: np.ndarray, tensor: Tensor) -> np.ndarray:
    if np.isnan(array).any():
        raise InputError(f"input {tensor.name!r} has a NaN, which cannot be quantized")
    with np.errstate(all="ignore"):
        return np.asarray(
            quantize.quantize(_quantize_params(tensor, array.shape), array.astype(np.float32))
        )


def _quantize_params(tensor: Tensor, shape: Shape) -> quantize.QuantizeParams:
    """Scales and zero points that broadcast against an array of this shape."""
    quantization = cast(Quantization, tensor.quantization)
    scales, zero_points = quantization.scales, quantization.zero_points
    if quantization.block_size:
        scales, zero_points = (
            np.repeat(x, quantization.block_size).reshape(shape) for x in (scales, zero_points)
        )
    else:
        trailing = len(tensor.shape) - quantization.axis - 1
        along_axis = () if quantization.per_tensor else (-1, *[1] * trailing)
        if along_axis and shape[-1 - trailing :][:1] != (scales.size,):
            raise InputError(f"{tensor.name!r} has {scales.size} scales, but shape {list(shape)}")
        scales, zero_points = scales.reshape(along_axis), zero_points.reshape(along_axis)
    return quantize.QuantizeParams(
        scales, zero_points, *tensor_scales.integer_limits(tensor), tensor.dtype
    )

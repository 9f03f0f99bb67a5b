"""A custom operator's options, which by convention are a flexbuffer map."""

from __future__ import annotations

from typing import Any


def decode_map(raw: bytes) -> dict[str, Any]:
    """The map in `raw`, with vectors as tuples. Empty if `raw` holds anything else."""
    from flatbuffers import flexbuffers

    # The library's own decoder follows shared offsets without end.
    allowance = 16 * len(raw)

    def spend(amount: int) -> None:
        nonlocal allowance
        allowance -= amount
        if allowance < 0:
            raise ValueError("more values than the bytes can hold")

    def decode(reference: Any) -> Any:
        spend(8 + len(raw) // 4096)
        if reference.IsMap:
            pairs = zip(_items(reference.AsMap.Keys), _items(reference.AsMap.Values))
            return {decode(key): decode(value) for key, value in pairs}
        for kind in ("Vector", "TypedVector", "FixedTypedVector"):
            if getattr(reference, f"Is{kind}"):
                return tuple(map(decode, _items(getattr(reference, f"As{kind}"))))
        try:
            value = reference.Value
        except UnicodeDecodeError:  # compilers keep binary payloads in strings
            value = reference.AsStringBytes
        if isinstance(value, (str, bytes)):
            spend(len(value))
        return value

    try:
        root = flexbuffers.GetRoot(raw)
        return decode(root) if root.IsMap else {}
    except Exception:  # Any bytes are allowed here, and the library has no error of its own.
        return {}


def _items(vector: Any) -> Any:
    return (vector[index] for index in range(len(vector)))

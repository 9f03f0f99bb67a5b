"""WebAssembly's 128-bit vectors."""

from __future__ import annotations

import functools

import numpy as np

from qrt.compiler.ir.values import I16, Value
from qrt.compiler.targets.portable import Dot, Portable, by_register


def _accumulate_pairs(total: Value, x: Value, weights: Value) -> Value:
    return total + total.code.call("llvm.wasm.dot", total, x, weights)


def _narrowed(dtype: np.dtype, x: Value) -> Value:
    """Two registers become one, with saturation."""
    lanes = Simd128.vector_bytes // dtype.itemsize
    like, sign = x.code.constant(0, dtype, lanes), "signed" if dtype.kind == "i" else "unsigned"

    def register(pair: Value) -> Value:
        low, high = pair.split(lanes // 2)
        return x.code.call(f"llvm.wasm.narrow.{sign}.{like.suffix}.{low.suffix}", like, low, high)

    return by_register(register, lanes, x.slice(0, max(x.lanes, lanes))).slice(0, x.lanes)


class Simd128(Portable):
    name = "simd128"

    @functools.cached_property
    def word_dot(self) -> Dot:
        return Dot(2, I16, I16, _accumulate_pairs, temporaries=1)

    def saturate_to_words(self, x: Value) -> Value:
        return _narrowed(I16, x)

    def saturate_to_bytes(self, x: Value, offset: int, dtype: np.dtype) -> Value:
        words = self.saturate_to_words(x)
        return _narrowed(dtype, words.apply("sadd.sat", offset) if offset else words)

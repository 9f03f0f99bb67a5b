"""Counter-based random numbers: Philox 4x32-10 and Threefry 2x32-20 (Salmon et al., 2011)."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from qrt.cker.arithmetic import libm
from qrt.on_demand import dataclass

WORD = 2**32 - 1
BLOCK_WORDS = 4  # that Philox gives for each count
FRACTION_BITS, WIDE_FRACTION_BITS = 23, 52  # that make a uniform float32, and a float64
LEAST_FRACTION = 1e-7  # which keeps the logarithm in a normal draw finite


class Stream(NamedTuple):
    """Three unsigned 64-bit numbers that settle all the values to come."""

    key: int
    position: int  # the counter's low half, which counts blocks
    sequence: int  # its high half, which only Philox has

    def skip(self, blocks: int) -> Stream:
        return self._replace(position=(self.position + blocks) % 2**64)


def _positions(stream: Stream, blocks: int) -> np.ndarray:
    return np.arange(blocks, dtype=np.uint64) + np.uint64(stream.position)


def philox_rounds(key: Any, positions: Any, sequences: Any) -> tuple[Any, Any, Any, Any]:
    """The four words of each block, in uint64. The JIT runs this text on its own vectors."""
    a, b, c, d = positions & WORD, positions >> 32, sequences & WORD, sequences >> 32
    for round_ in range(10):
        low_key = (key + round_ * 0x9E3779B9) & WORD
        high_key = ((key >> 32) + round_ * 0xBB67AE85) & WORD
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, b = (right >> 32) ^ b ^ low_key, right & WORD
        c, d = (left >> 32) ^ d ^ high_key, left & WORD
    return a, b, c, d


def philox(stream: Stream, count: int) -> tuple[np.ndarray, Stream]:
    """The next `count` 32-bit words, and the stream after their last block."""
    blocks = -(-count // BLOCK_WORDS)
    sequences = np.full(blocks, stream.sequence, np.uint64)
    words = philox_rounds(stream.key, _positions(stream, blocks), sequences)
    return np.stack(words, 1).astype(np.uint32).ravel()[:count], stream.skip(blocks)


def threefry(stream: Stream, count: int) -> tuple[np.ndarray, Stream]:
    blocks = -(-count // 2)
    high, low = divmod(stream.key, 2**32)
    keys = np.array([low, high, low ^ high ^ 0x1BD11BDA], np.uint32)
    positions = _positions(stream, blocks)
    a, b = (half.astype(np.uint32) + key for half, key in zip((positions, positions >> 32), keys))
    for group in range(1, 6):
        for bits in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            a += b
            b = ((b << bits) | (b >> (32 - bits))) ^ a
        a += keys[group % 3]
        b += keys[(group + 1) % 3]
        b += group
    return np.stack([a, b], 1).ravel()[:count], stream.skip(blocks)


@dataclass(frozen=True, eq=False)
class SampleParams:
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def count(self) -> int:
        return math.prod(self.shape)


def uniform(params: SampleParams, stream: Stream) -> tuple[np.ndarray, Stream]:
    words, stream = philox(stream, params.count)
    return _fractions(words), stream


def standard_normal(params: SampleParams, stream: Stream) -> tuple[np.ndarray, Stream]:
    """The Box-Muller transform of pairs of uniform values."""
    words, stream = philox(stream, params.count + params.count % 2)
    first, second = _fractions(words).reshape(-1, 2).T
    radius = libm.sqrt(-2 * libm.log(np.maximum(first, np.float32(LEAST_FRACTION))))
    angle = (2 * np.pi * second.astype(np.float64)).astype(np.float32)
    pairs = np.stack([libm.sin(angle) * radius, libm.cos(angle) * radius], 1)
    return pairs.ravel()[: params.count], stream


def multinomial(
    params: SampleParams, stream: Stream, logits: np.ndarray
) -> tuple[np.ndarray, Stream]:
    """Draw classes for each row. A class whose logit is not finite is never drawn."""
    rows, draws = params.shape
    high, low = philox(stream, 2 * params.count)[0].reshape(-1, 2).T
    mantissas = (high & (2 ** (WIDE_FRACTION_BITS - 32) - 1)) * 2.0**32 + low
    fractions = (mantissas / 2.0**WIDE_FRACTION_BITS).reshape(params.shape)
    finite = np.where(np.isfinite(logits), logits, -np.inf).astype(np.float64)
    largest = finite.max(axis=1, keepdims=True, initial=np.finfo(np.float32).min)
    classes = np.empty(params.shape, params.dtype)
    for row, totals in enumerate(np.cumsum(np.exp(finite - largest), axis=1)):
        classes[row] = np.searchsorted(totals, fractions[row] * totals[-1], side="right")
    return classes, stream.skip(multinomial_blocks(rows, draws))


def multinomial_blocks(rows: int, draws: int) -> int:
    """TensorFlow sets aside far more blocks than it uses."""
    return rows * -(-draws // BLOCK_WORDS) * BLOCK_WORDS * 512


def _fractions(words: np.ndarray) -> np.ndarray:
    return (words & (2**FRACTION_BITS - 1)).astype(np.float32) / np.float32(2**FRACTION_BITS)


@dataclass(frozen=True, eq=False)
class BitsParams(SampleParams):
    use_threefry: bool


def random_bits(params: BitsParams, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The next state and the bits. A state of two numbers takes its key for the third."""
    stream = Stream(*np.resize(state, 3).tolist())
    generate = threefry if params.use_threefry else philox
    words, after = generate(stream, params.count * params.dtype.itemsize // 4)
    return np.array(after[: len(state)], np.uint64), words.view(params.dtype)

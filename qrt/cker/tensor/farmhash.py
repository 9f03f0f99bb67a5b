"""FarmHash's Fingerprint64, of many keys of one length at once. All arithmetic wraps."""

from __future__ import annotations

import numpy as np

K0, K1, K2 = map(np.uint64, (0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F))


def fingerprint64(keys: np.ndarray) -> np.ndarray:
    """`keys` is uint8 [key, byte], with at least four bytes in each."""
    length = keys.shape[1]
    if length > 64:
        return _of_blocks(keys)
    factor = np.full(len(keys), K2 + np.uint64(2 * length))
    if length < 8:
        head, tail = (_word(keys, at, 4) for at in (0, -4))
        return _merge(length + (head << 3), tail, factor)
    head, tail = _word(keys, 0), _word(keys, -8)
    if length <= 16:
        head += K2
        return _merge(
            _rotate(tail, 37) * factor + head, (_rotate(head, 25) + tail) * factor, factor
        )
    head *= K1 if length <= 32 else K2
    partial, first = _merge_four(head, _word(keys, 8), tail * factor, _word(keys, -16) * K2, K2)
    first = _merge(partial, first, factor)
    if length <= 32:
        return first
    ends = (partial + _word(keys, -32)) * factor, (first + _word(keys, -24)) * factor
    return _merge(*_merge_four(_word(keys, 16) * factor, _word(keys, 24), *ends, head), factor)


def _of_blocks(keys: np.ndarray) -> np.ndarray:
    """Stir seven words with each 64 bytes. The last block overlaps the one before it."""
    length, seed = keys.shape[1], np.full(len(keys), 81, np.uint64)
    x, y = seed * K2 + _word(keys, 0), seed * K1 + 113
    z = _fold(y * K2 + 113) * K2
    v = w = (np.zeros_like(seed),) * 2
    factor, weight = np.full_like(seed, K1), 1
    for at in (*range(0, length - 64, 64), None):
        if at is None:
            at, factor, weight = length - 64, factor + ((z & 255) << 1), 9
            tail = w[0] + (length - 1) % 64
            v, w = (v[0] + tail, v[1]), (v[0] + 2 * tail, w[1])
        block = [_word(keys, at + 8 * word) for word in range(8)]
        x = (_rotate(x + y + v[0] + block[1], 37) * factor) ^ (w[1] * weight)
        y = _rotate(y + v[1] + block[6], 42) * factor + v[0] * weight + block[5]
        z = _rotate(z + w[0], 33) * factor
        v, w = _stir(block[:4], v[1] * factor, x + w[0]), _stir(block[4:], z + w[1], y + block[2])
        x, z = z, x
    low, high = (_merge(a, b, factor) for a, b in zip(v, w))
    return _merge(low + _fold(y) * K0 + z, high + x, factor)


def _word(keys: np.ndarray, at: int, size: int = 8) -> np.ndarray:
    return keys[:, at:][:, :size].copy().view(f"<u{size}")[:, 0].astype(np.uint64)


def _rotate(x: np.ndarray, bits: int) -> np.ndarray:
    return (x >> bits) | (x << (64 - bits))


def _fold(x: np.ndarray) -> np.ndarray:
    return x ^ (x >> 47)


def _merge(a: np.ndarray, b: np.ndarray, factor: np.ndarray) -> np.ndarray:
    return _fold((b ^ _fold((a ^ b) * factor)) * factor) * factor


def _merge_four(
    a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray, salt: np.ndarray | np.uint64
) -> tuple[np.ndarray, np.ndarray]:
    return _rotate(a + b, 43) + _rotate(c, 30) + d, a + _rotate(b + salt, 18) + c


def _stir(words: list[np.ndarray], a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    start = a + words[0]
    total = start + words[1] + words[2]
    return total + words[3], _rotate(b + start + words[3], 21) + _rotate(total, 44) + start

"""From a real matrix to integers and scales. Arrays are [groups, channels, depth] throughout.

With X the layer's inputs and H = X'X = LL', rounding W to Q costs |(W - Q)L|^2 at the output. L is
lower triangular, so column j of that error depends only on columns j and later of W - Q. Going from
the last column to the first, each is rounded so as to cancel what the later ones left. This is GPTQ
(Frantar et al.) in the form of LDLQ (Chee et al.), which needs no inverse.
"""

from __future__ import annotations

import numpy as np

# int8 weights leave out -128, as the specification asks.
LIMITS = {"int8": (-127, 127), "int4": (-8, 7)}

_CLIPS = {"int8": [1.0], "int4": np.linspace(1, 0.3, 15).tolist()}  # shares of the largest weight
# Cancelling an error pushes other weights outwards, so it likes somewhat wider grids.
_WIDENINGS = {"int8": [1.0], "int4": [0.9, 1.0, 1.1, 1.25]}
_BLOCK = 64  # columns between matrix products


def nearest(weights: np.ndarray, scales: np.ndarray, type: str) -> np.ndarray:
    return np.rint(weights / scales).clip(*LIMITS[type])


def best_scales(weights: np.ndarray, type: str, importance: np.ndarray | float = 1) -> np.ndarray:
    """A scale for each run along the last axis, with the least weighted error at `nearest`."""
    low, high = LIMITS[type]
    whole = np.maximum(weights.max(-1, keepdims=True) / high, weights.min(-1, keepdims=True) / low)
    # Any scale holds zeros exactly. One like the others' keeps the kernel's multiplier in range.
    whole = np.where(whole > 0, whole, whole.max() or np.float32(1))
    if len(_CLIPS[type]) == 1:
        return whole

    def error(scales: np.ndarray) -> np.ndarray:
        return (importance * (weights - nearest(weights, scales, type) * scales) ** 2).sum(-1)

    best = np.argmin([error(whole * clip) for clip in _CLIPS[type]], axis=0)
    return whole * np.array(_CLIPS[type], np.float32)[best][..., None]


def compensated(
    weights: np.ndarray, scales: np.ndarray, lower: np.ndarray, type: str
) -> tuple[np.ndarray, np.ndarray]:
    """The integers, and each channel's error at the output. `lower` is L, for each group."""
    # With columns first, each step reads memory in order.
    columns = np.ascontiguousarray(weights.transpose(0, 2, 1))
    steps = np.broadcast_to(np.ascontiguousarray(scales.transpose(0, 2, 1)), columns.shape)
    diagonal = np.einsum("gjj->gj", lower)
    integers, errors = np.empty_like(columns), np.empty_like(columns)
    loss = np.zeros(weights.shape[:2], np.float32)
    for end in range(columns.shape[1], 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        feedback = (lower[:, start:, start:end] / diagonal[:, None, start:end]).transpose(0, 2, 1)
        wanted = columns[:, start:end] + feedback[..., end - start :] @ errors[:, end:]
        inner = np.ascontiguousarray(feedback[..., : end - start])
        for j in range(end - 1, start - 1, -1):
            n = j - start
            wanted[:, n] += (inner[:, n : n + 1, n + 1 :] @ errors[:, j + 1 : end])[:, 0]
            integers[:, j] = nearest(wanted[:, n], steps[:, j], type)
            errors[:, j] = columns[:, j] - integers[:, j] * steps[:, j]
        left = wanted - integers[:, start:end] * steps[:, start:end]
        loss += np.square(left * diagonal[:, start:end, None]).sum(1)
    return integers.transpose(0, 2, 1), loss


def compensated_with_best_scales(
    weights: np.ndarray, scales: np.ndarray, least: np.ndarray, lower: np.ndarray, type: str
) -> tuple[np.ndarray, np.ndarray]:
    """The integers and scales. Each channel tries several around its own, none below `least`."""
    tried = np.stack([np.maximum(scales * factor, least) for factor in _WIDENINGS[type]], axis=1)
    groups, count, channels, _ = tried.shape
    integers, loss = compensated(
        np.tile(weights, (1, count, 1)), tried.reshape(groups, -1, 1), lower, type
    )
    best = loss.reshape(groups, count, channels).argmin(1)
    chosen = np.arange(groups)[:, None], best, np.arange(channels)
    return integers.reshape(groups, count, channels, -1)[chosen], tried[chosen]


def solve(lower: np.ndarray, right: np.ndarray) -> np.ndarray:
    """x, where LL'x = right. NumPy has no triangular solver, so this substitutes by blocks."""
    x = right.copy()
    blocks = [slice(start, start + _BLOCK) for start in range(0, lower.shape[-1], _BLOCK)]
    inverses = [np.linalg.inv(lower[:, block, block]) for block in blocks]
    for block, inverse in zip(blocks, inverses):
        known = lower[:, block, : block.start] @ x[:, : block.start]
        x[:, block] = inverse @ (x[:, block] - known)
    for block, inverse in zip(blocks[::-1], inverses[::-1]):
        known = lower[:, block.stop :, block].transpose(0, 2, 1) @ x[:, block.stop :]
        x[:, block] = inverse.transpose(0, 2, 1) @ (x[:, block] - known)
    return x

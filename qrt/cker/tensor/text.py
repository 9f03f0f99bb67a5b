"""Kernels that turn text and other items into features."""

from __future__ import annotations

import itertools
import re

import numpy as np

from qrt.cker.tensor.farmhash import fingerprint64
from qrt.limits import limits
from qrt.on_demand import dataclass

GRAM_OVERHEAD = 128  # about the bytes that Python spends on a tuple and a string


@dataclass(frozen=True, eq=False)
class ProjectionParams:
    sparse: bool  # one bucket number for each row of seeds, instead of one bit for each seed


def lsh_projection(
    params: ProjectionParams, seeds: np.ndarray, items: np.ndarray, weights: np.ndarray | None
) -> np.ndarray:
    """A seed's bit is the sign of the weighted sum of its hashes of all the items."""
    data, count = _stored_bytes(items), len(items)
    keys = np.empty((count, 4 + len(data) // count), np.uint8)
    keys[:, 4:] = data[: len(data) // count * count].reshape(count, len(data) // count)
    bits = np.zeros(seeds.shape, np.int64)
    for at, seed in np.ndenumerate(seeds):
        keys[:, :4] = _stored_bytes(np.array(seed))
        hashes = fingerprint64(keys).view(np.int64).astype(np.float64)
        bits[at] = np.cumsum(hashes if weights is None else hashes * weights)[-1] > 0
    if params.sparse:
        rows, width = seeds.shape
        # The reference shifts a 32-bit word, which the processor does modulo 32.
        place_values = 1 << np.arange(width, dtype=np.int64)[::-1]
        bits = bits @ place_values + (np.arange(rows, dtype=np.int64) << width % 32)
    return bits.astype(np.int32)


def _stored_bytes(x: np.ndarray) -> np.ndarray:
    """A tensor as the format keeps it: strings follow their count and their offsets."""
    if x.dtype != object:
        return x.flatten().view(np.uint8)
    offsets = itertools.accumulate(map(len, x.flat), initial=4 * (x.size + 2))
    return np.frombuffer(np.array([x.size, *offsets], "<i4").tobytes() + b"".join(x.flat), np.uint8)


@dataclass(frozen=True, eq=False)
class SkipGramParams:
    size: int
    max_skip: int
    include_shorter: bool


def skip_grams(params: SkipGramParams, text: np.ndarray) -> np.ndarray:
    """Runs of words from the first string, in the order of the text, each after its extensions."""
    # The reference takes a leading space as part of a word, and drops that unless it ends the text.
    words = [word for word in re.findall(rb"\A\s\S+\s|(\A\s\S*\Z|\S+)", text.flat[0]) if word]
    if len(words) < params.size:
        return np.empty(0, object)
    reach, word_bytes = min(params.max_skip + 1, len(words)), 8 + max(map(len, words))
    grams: list[tuple[int, ...]] = [(at,) for at in range(len(words))]
    kept, total = list(grams), 0
    for size in range(2, params.size + 1):
        total += len(grams) * reach * (size * word_bytes + GRAM_OVERHEAD)
        limits.check("tensor_bytes", total, "the list of grams")
        grams = [
            (*gram, at)
            for gram in grams
            for at in range(gram[-1] + 1, min(gram[-1] + 1 + reach, len(words)))
        ]
        kept = kept + grams if params.include_shorter else grams
    kept.sort(key=lambda gram: (*gram, len(words)))
    return np.array([b" ".join(words[at] for at in gram) for gram in kept], object)

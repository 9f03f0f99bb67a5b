"""The Philox stream of a random operator."""

from __future__ import annotations

import numpy as np

from qrt.cker.tensor.random import Stream, philox_rounds
from qrt.compiler.ir import assume
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import U64
from qrt.compiler.memory.views import View
from qrt.graph.extents import capacity

_CYCLES_PER_REGISTER = 60


def advance(blocks: int, k: Kernel, stream: View, _: View, before: View) -> None:
    """Copy the stream, and move it on in place."""
    for _task in k.share(1, cycles=stream.size):
        for at, added in enumerate(Stream(0, blocks, 0)):
            number = k.at(stream, (at,)).load()
            k.at(before, (at,)).store(number)
            k.at(stream, (at,)).store(number + added)


def philox(k: Kernel, stream: View, words: View) -> None:
    """Fill int32 [block, 4], with one block in each 64-bit lane."""
    assume.dense(words)
    blocks, lanes = words.shape[0], max(k.isa.vector_bytes // U64.itemsize, 1)
    interleaved = [at // 2 + at % 2 * lanes for at in range(2 * lanes)]
    for (start,) in k.tiles((blocks,), (lanes,), _CYCLES_PER_REGISTER):
        key, position, sequence = (k.at(stream, (at,)).view(U64).load() for at in range(3))
        positions = k.constant(np.arange(lanes), U64) + (position + k.alike(start)[0].astype(U64))
        a, b, c, d = philox_rounds(key, positions, sequence.splat(lanes))
        pairs = (a | (b << 32)).shuffle(interleaved, c | (d << 32))
        k.at(words, (start,)).view(U64).store(pairs, 2 * min(lanes, capacity(blocks)))

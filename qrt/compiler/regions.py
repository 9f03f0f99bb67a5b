"""Where each buffer of a plan lies: a region of some space, and an offset in it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qrt.bundle.image import BUFFER, LITERALS, Region
from qrt.bundle.spaces import Space, aligned, allocate
from qrt.compiler.memory.arena import Arena
from qrt.compiler.memory.views import Buffer
from qrt.compiler.pool import Pool
from qrt.graph import Model

_POOLED_FROM = 16 << 10  # bytes; smaller constants are the Image's own literals


class Placement:
    """A constant stays in the model's file if it can. Others go to the pool, or are literals."""

    def __init__(
        self, buffers: Sequence[Buffer], arena: Arena, pool: Pool | None, model: Model
    ) -> None:
        self._files = {"": model.content, **model.weights}
        self._literals: dict[bytes, int] = {}
        self._literal_bytes = 0
        places = {
            buffer: self._in_file(buffer) for buffer in buffers if buffer.space is Space.MODEL
        }
        constants = [
            x for x in buffers if x.space in (Space.CONSTANT, Space.MODEL) and not places.get(x)
        ]
        if pool:
            # Folded constants are in the pool already, and have their keys for names.
            pooled = [x for x in constants if x.data is None or x.nbytes >= _POOLED_FROM]
            keys = [x.name if x.data is None else pool.add(x.data) for x in pooled]
            pool.finish()
            for buffer, key in zip(pooled, keys):
                name, offset = pool.locations[key]
                places[buffer] = Region(Space.CONSTANT, name, pool.segments[name].nbytes), offset

        def locate(buffer: Buffer) -> tuple[Region, int]:
            if buffer.space is Space.ARENA:
                return Region(Space.ARENA, "", arena.nbytes), arena.offsets[buffer]
            if buffer.outlasts_the_run:
                return Region(buffer.space, buffer.name, buffer.nbytes), 0
            return places.get(buffer) or (
                Region(Space.CONSTANT, LITERALS, 0),
                self._literal(buffer),
            )

        located = [locate(buffer) for buffer in buffers]
        numbers = {region: n for n, region in enumerate(dict.fromkeys(x for x, _ in located))}
        self.regions = [
            x._replace(nbytes=self._literal_bytes) if x[:2] == (Space.CONSTANT, LITERALS) else x
            for x in numbers
        ]
        entries = [(numbers[x], offset, b.nbytes) for b, (x, offset) in zip(buffers, located)]
        self.buffers = np.array(entries, BUFFER)
        self.literals = allocate(self._literal_bytes)
        for content, offset in self._literals.items():
            self.literals[offset : offset + len(content)] = np.frombuffer(content, np.uint8)

    def _literal(self, buffer: Buffer) -> int:
        assert buffer.data is not None
        content = buffer.data.tobytes()
        if content not in self._literals:
            self._literals[content] = self._literal_bytes
            self._literal_bytes += aligned(len(content))
        return self._literals[content]

    def _in_file(self, buffer: Buffer) -> tuple[Region, int] | None:
        """None if its values were decoded or computed, and so are not the file's own bytes."""
        assert buffer.data is not None
        for name, content in self._files.items():
            offset = buffer.data.ctypes.data - np.frombuffer(content, np.uint8).ctypes.data
            if buffer.data.flags.c_contiguous and 0 <= offset <= len(content) - buffer.nbytes:
                return Region(Space.MODEL, name, len(content)), offset
        return None

"""The two pieces of memory that an object file's code touches: its constants, and an arena."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from qrt.bundle.spaces import Space, aligned
from qrt.compiler.memory.arena import Arena
from qrt.compiler.memory.coalescing import Homes
from qrt.compiler.memory.views import Buffer
from qrt.compiler.pool import Pool
from qrt.compiler.targets import Isa


class Address(NamedTuple):
    is_constant: bool
    offset: int  # in the constants, or else in the arena


class Memory:
    """The arena has a run's tensors, and behind them what outlasts a run."""

    def __init__(
        self, buffers: Iterable[Buffer], tensors: Arena, homes: Homes, pool: Pool, isa: Isa
    ) -> None:
        self._homes, self._pool, self._alignment = homes, pool, isa.alignment
        self._addresses = {x: Address(False, offset) for x, offset in tensors.offsets.items()}
        self._constants = bytearray()
        self._offsets: dict[bytes, int] = {}  # of each constant, so that equal ones stand once
        self._slack = isa.slack_bytes
        self.kept: list[Buffer] = []
        """Those that outlast a run, in the arena's order."""
        self.kept_from = end = tensors.nbytes
        for buffer in dict.fromkeys(homes.get(x, x) for x in buffers):
            if buffer.outlasts_the_run:
                self._addresses[buffer] = Address(False, end)
                self.kept.append(buffer)
                end += aligned(buffer.nbytes, isa.alignment)
            elif buffer.space is not Space.ARENA:
                self._addresses[buffer] = self.add_constant(self._values(buffer))
        self.kept_bytes = end - self.kept_from
        self.arena_bytes = aligned(end + isa.slack_bytes, isa.alignment)

    def address(self, buffer: Buffer) -> Address:
        return self._addresses[self._homes.get(buffer, buffer)]

    def add_constant(self, values: np.ndarray) -> Address:
        content = values.tobytes()
        if content not in self._offsets:
            self._constants += bytes(-len(self._constants) % self._alignment)
            self._offsets[content] = len(self._constants)
            self._constants += content
        return Address(True, self._offsets[content])

    def constants(self) -> bytes:
        return bytes(self._constants) + bytes(self._slack)

    def initial_values(self, state: Mapping[str, np.ndarray]) -> list[tuple[Address, np.ndarray]]:
        """Of the kept buffers that do not start as zeros."""
        values = ((x, state[x.name]) for x in self.kept if x.is_state)
        as_bytes = ((x, np.frombuffer(own.tobytes(), np.uint8)) for x, own in values)
        return [(self.address(x), own) for x, own in as_bytes if own.any()]

    def _values(self, buffer: Buffer) -> np.ndarray:
        if buffer.data is not None:
            return buffer.data
        segment, offset = self._pool.locations[buffer.name]
        return self._pool.segments[segment][offset : offset + buffer.nbytes]

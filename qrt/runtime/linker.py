"""Give an Image its memory. Linking fills one table, with the address of each buffer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import numpy as np

from qrt.bundle import spaces, table
from qrt.bundle.bundle import Bundle
from qrt.bundle.image import LITERALS, Image, Place, Region
from qrt.bundle.spaces import SLACK, Space
from qrt.bundle.table import CONTEXT, MOST_THREADS
from qrt.bundle.target import DEFAULT_MOST_THREADS
from qrt.executable import Executable
from qrt.host import usable_cores
from qrt.runtime.driver import driver
from qrt.runtime.trials import Trials

CYCLES_PER_PART = 2_000
"""Less work than this does not repay handing it to another core."""

CYCLES_PER_CHUNK = 40_000
"""Beside this much work, it costs little to claim it and to call its kernel."""

CYCLES_FOR_THREADS = 500_000
"""Unless threads are asked for, a run shorter than this does not repay waking them."""

Lent = Mapping[tuple[Space, str], np.ndarray]
"""The regions that outlive a plan, by space and name: state, the model's file and segments."""


def most_threads(asked: int | None) -> int:
    return min(asked or DEFAULT_MOST_THREADS, usable_cores(), MOST_THREADS)


class Linked:
    """An Image with an arena of its own, so it serves one run at a time."""

    def __init__(
        self, bundle: Bundle, image: Image, lent: Lent, threads: int | None, *, sparse: bool = False
    ) -> None:
        """`sparse` says that runs use little of their capacities."""
        self._allocate = spaces.reserve if sparse else spaces.allocate
        self.image, manifest = image, image.manifest
        self.bundle = bundle  # A Store keeps it only while somebody holds it.
        self._regions = [self._memory(region, lent) for region in manifest.regions]
        starts = np.array([region.ctypes.data for region in self._regions], np.int64)
        self.addresses = starts[image.buffers["region"]] + image.buffers["offset"]
        self.status = self.bytes_of(manifest.status).view(np.int64)
        self.extents = self.bytes_of(manifest.extents).view(np.int64)
        self.context = np.zeros((), CONTEXT)
        self.walk: Callable[[int], int] | None = None
        """Runs native steps from a given row, and says where it stopped: see `table.FAULTED`."""
        self.start: Callable[[], int] | None = None
        """The same from the first row, with threads only if they make the run quicker."""
        if bundle.target and len(manifest.steps) > len(manifest.numpy_steps):
            self._link_code(threads)

    def bytes_of(self, buffer: int) -> np.ndarray:
        region, offset, nbytes = self.image.buffers[buffer].item()
        return self._regions[region][offset : offset + nbytes]

    def array(self, place: Place) -> np.ndarray:
        """At full capacity."""
        memory, dtype = self.bytes_of(place.buffer), np.dtype(place.dtype)
        return np.ndarray(place.shape, dtype, memory.data, place.offset * dtype.itemsize)

    def _memory(self, region: Region, lent: Lent) -> np.ndarray:
        if region.space in (Space.ARENA, Space.EXTERNAL):
            return self._allocate(region.nbytes)
        if (region.space, region.name) == (Space.CONSTANT, LITERALS):
            return self.image.literals
        memory = lent[region.space, region.name].reshape(-1).view(np.uint8)
        assert memory.nbytes == region.nbytes
        return memory

    def _link_code(self, asked: int | None) -> None:
        image, manifest = self.image, self.image.manifest
        self._executable = Executable(image.code)
        self._rows = rows = image.rows.copy()
        is_short = not manifest.loops and rows["cycles"].sum() < CYCLES_FOR_THREADS
        most = 1 if asked is None and is_short else most_threads(asked)
        tasks, cycles = image.rows["parts"], image.rows["cycles"]
        rows["parts"] = parts = np.minimum(tasks, cycles // CYCLES_PER_PART).clip(1, most)
        chunks = np.minimum(tasks, cycles // CYCLES_PER_CHUNK) // parts
        rows["chunks"] = chunks.clip(1, table.MOST_CHUNKS)
        threads = int(rows["parts"].max())
        pitch = manifest.scratch_bytes and manifest.scratch_bytes + SLACK
        self._scratch = self._allocate(pitch * threads)
        shared = driver(self.bundle.driver)
        for name, value in {
            "rows": rows.ctypes.data,
            "code": self._executable.address,
            "arguments": image.arguments.ctypes.data,
            "addresses": self.addresses.ctypes.data,
            "status": self.status.ctypes.data,
            "scratch": self._scratch.ctypes.data,
            "board": shared.board,
            "scratch_pitch": pitch,
            "last_row": len(rows) - 1,
            "threads": threads,
            "cycles": table.CYCLES_PER_CALL,
        }.items():
            self.context[name] = value
        context = self.context.ctypes.data
        run = functools.partial(shared.run_on_threads, threads) if threads > 1 else shared.run
        self.walk = functools.partial(run, context)
        self.start = functools.partial(self.walk, 0)
        if threads > 1 and not manifest.numpy_steps:  # With those, one call is not the whole run.
            self._context_alone = self.context.copy()
            self._context_alone["threads"] = 1
            alone = functools.partial(shared.run, self._context_alone.ctypes.data, 0)
            self.start = Trials(self.start, alone).run

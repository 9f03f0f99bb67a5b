"""An Image is a compiled plan. It holds no address, so it can be cached, mapped and shared."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

import numpy as np

from qrt.bundle import sections
from qrt.bundle.spaces import Space
from qrt.bundle.table import ROW
from qrt.graph import Shape

BUFFER = np.dtype([("region", np.int64), ("offset", np.int64), ("nbytes", np.int64)])

LITERALS = ""
"""The name of the constant region that an Image holds itself. The others are pool segments."""


class Code(NamedTuple):
    """Machine code with its constants, which runs at any address that starts a page."""

    text: bytes
    symbols: dict[str, int]


class Region(NamedTuple):
    """One piece of memory in a space."""

    space: Space
    name: str
    nbytes: int


class Place(NamedTuple):
    """A row-major tensor within a buffer, as NumPy sees it."""

    buffer: int
    offset: int  # in elements
    dtype: str
    shape: Shape  # with capacities for live extents
    slots: tuple[int | None, ...]  # of each live extent; empty if there is none


class StepRecord(NamedTuple):
    kind: str
    operators: tuple[int, ...]  # of the graph, whose work it does
    row: int  # its first in the table
    reads: tuple[int, ...]  # buffers
    writes: tuple[int, ...]
    half: str | None  # the format of its products' factors, if they have 16 bits


class NumpyRecord(NamedTuple):
    row: int
    call: int  # its number among the configured operators
    operands: list[Place | None]
    results: list[Place | None]


class LoopRecord(NamedTuple):
    subject: str  # how an error names it
    rows: tuple[int, int]  # its first and its last
    counters: int  # the buffer that counts its entries, and the iterations since the last one
    free_iterations: int  # for which it may take any time


class FaultRecord(NamedTuple):
    kind: str  # the name of a qrt error, or one of the two below
    subject: str
    problem: str  # with a {} for each detail


WRONG_GUESS, OVER_CAPACITY = "wrong guess", "over capacity"
"""A guard failed. That is no error: another plan has to run these inputs."""


class Manifest(NamedTuple):
    regions: list[Region]
    inputs: list[Place | None]  # None for strings, and whatever else no buffer can hold
    outputs: list[Place | None]
    shapes: list[Shape | None]  # of the tensors: -1 for a live extent, None without a capacity
    steps: list[StepRecord]
    numpy_steps: list[NumpyRecord]
    loops: list[LoopRecord]
    faults: list[FaultRecord]
    status: int  # buffers
    extents: int
    scratch_bytes: int  # for each thread

    @property
    def arena_bytes(self) -> int:
        """With the inputs, which no other tensor overwrites."""
        return sum(x.nbytes for x in self.regions if x.space in (Space.ARENA, Space.EXTERNAL))

    def may_fail(self, *guards: str) -> bool:
        """Whether it has guards of these kinds."""
        return any(fault.kind in guards for fault in self.faults)


class Image(NamedTuple):
    manifest: Manifest
    code: bytes
    rows: np.ndarray
    arguments: np.ndarray
    buffers: np.ndarray
    literals: np.ndarray

    def pieces(self) -> sections.Pieces:
        arrays = (self.rows, self.arguments, self.buffers, self.literals)
        parts = [json.dumps(self.manifest).encode(), self.code, *(x.tobytes() for x in arrays)]
        return sections.joined([[part] for part in parts])

    @classmethod
    def read(cls, content: np.ndarray) -> Image:
        """From the bytes of `pieces`. Its arrays are views of them."""
        manifest, code, rows, arguments, buffers, literals = sections.split(content)
        return cls(
            _manifest(json.loads(manifest.tobytes())),
            code.tobytes(),
            rows.view(ROW),
            arguments.view(np.int64),
            buffers.view(BUFFER),
            literals,
        )


def _manifest(fields: list[Any]) -> Manifest:
    """JSON has made a list of every tuple."""
    raw: Any = Manifest(*fields)

    def places(listed: list[Any]) -> list[Place | None]:
        return [x and Place(x[0], x[1], x[2], tuple(x[3]), tuple(x[4])) for x in listed]

    return raw._replace(
        regions=[Region(Space(space), name, nbytes) for space, name, nbytes in raw.regions],
        inputs=places(raw.inputs),
        outputs=places(raw.outputs),
        shapes=[None if shape is None else tuple(shape) for shape in raw.shapes],
        steps=[StepRecord(a, tuple(b), c, tuple(d), tuple(e), f) for a, b, c, d, e, f in raw.steps],
        numpy_steps=[NumpyRecord(a, b, places(c), places(d)) for a, b, c, d in raw.numpy_steps],
        loops=[LoopRecord(a, tuple(b), c, d) for a, b, c, d in raw.loops],
        faults=[FaultRecord(*fault) for fault in raw.faults],
    )

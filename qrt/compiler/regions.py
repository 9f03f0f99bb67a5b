"""Where each buffer of a plan lies: a region of some space, and an offset in it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qrt.bundle.image import BUFFER, LITERALS, Region
from qrt.bundle.sections import concatenated, padded
from qrt.bundle.spaces import Space, aligned
from qrt.compiler.memory.arena import Arena
from qrt.compiler.memory.views import Buffer
from qrt.compiler.pool import Pool
from qrt.graph import Model

_POOLED_FROM = 16 << 10  # bytes; smaller constants are the Image's own literals

InRegion = tuple[Region, int]  # with an offset


class Placement(NamedTuple):
    regions: list[Region]
    buffers: np.ndarray  # of BUFFER
    literals: np.ndarray


def place(buffers: Sequence[Buffer], arena: Arena, pool: Pool | None, model: Model) -> Placement:
    """A constant stays in the model's file if it can. Others go to the pool, or are literals."""
    locations: dict[Buffer, InRegion] = {}
    for buffer in buffers:
        if buffer.space is Space.ARENA:
            locations[buffer] = Region(Space.ARENA, "", arena.nbytes), arena.offsets[buffer]
        elif buffer.outlasts_the_run:
            locations[buffer] = Region(buffer.space, buffer.name, buffer.nbytes), 0
        elif buffer.space is Space.MODEL and (in_file := _in_file(buffer, model)):
            locations[buffer] = in_file
    if pool:
        locations |= _in_pool([x for x in buffers if x not in locations], pool)
    literals, in_literals = _as_literals([x for x in buffers if x not in locations])
    locations |= in_literals
    regions = dict.fromkeys(locations[buffer][0] for buffer in buffers)
    numbers = {region: number for number, region in enumerate(regions)}
    entries = [(numbers[locations[x][0]], locations[x][1], x.nbytes) for x in buffers]
    return Placement([*regions], np.array(entries, BUFFER), literals)


def _in_file(buffer: Buffer, model: Model) -> InRegion | None:
    """None if its values were decoded or computed, and so are not the file's own bytes."""
    assert buffer.data is not None
    for name, content in model.contents.items():
        offset = buffer.data.ctypes.data - np.frombuffer(content, np.uint8).ctypes.data
        if buffer.data.flags.c_contiguous and 0 <= offset <= len(content) - buffer.nbytes:
            return Region(Space.MODEL, name, len(content)), offset
    return None


def _in_pool(constants: Sequence[Buffer], pool: Pool) -> dict[Buffer, InRegion]:
    # Folded constants are in the pool already, and have their keys for names.
    keys = {
        x: x.name if x.data is None else pool.add(x.data)
        for x in constants
        if x.data is None or x.nbytes >= _POOLED_FROM
    }
    pool.finish()
    locations = {}
    for buffer, key in keys.items():
        name, offset = pool.locations[key]
        locations[buffer] = Region(Space.CONSTANT, name, pool.segments[name].nbytes), offset
    return locations


def _as_literals(constants: Sequence[Buffer]) -> tuple[np.ndarray, dict[Buffer, InRegion]]:
    """Equal ones stand once."""
    contents = {x: x.data.tobytes() for x in constants if x.data is not None}
    distinct = [*dict.fromkeys(contents.values())]
    offsets = dict(zip(distinct, itertools.accumulate(map(aligned, map(len, distinct)), initial=0)))
    literals = concatenated([piece for content in distinct for piece in padded([content])])
    region = Region(Space.CONSTANT, LITERALS, literals.nbytes)
    return literals, {buffer: (region, offsets[content]) for buffer, content in contents.items()}

"""The shape of a dynamic-range product's tile, from the registers and the instructions' costs."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from qrt.compiler.kernels.hybrid_packing import PanelLayout
from qrt.compiler.memory.views import ceil_div
from qrt.compiler.targets import Isa
from qrt.compiler.targets.portable import Dot

_MOST_STREAMING_ROWS = 4
_MOST_ROWS, _MOST_PANELS = 12, 4  # of a tile
CHAINS = 4  # independent sums, to cover a dot product's latency
_UNPACK_COST = 1.5  # in instructions for each register of weights, where they need any
_LOAD_COST = 0.25  # Loads run beside the arithmetic, but are not free.


class HybridTile(NamedTuple):
    rows: int
    panels: int
    cycles: float  # for each dot product along the depth


@functools.lru_cache(maxsize=256)
def choose_tile(isa: Isa, dot: Dot, layout: PanelLayout, rows: int, spare: int) -> HybridTile:
    """The one that covers the result in the fewest cycles, and leaves `spare` registers free."""
    # One panel is one stream. But Arm's have four channels, too few to repay a load of inputs.
    is_one_panel = rows <= _MOST_STREAMING_ROWS and not dot.by_element
    most_panels = 1 if is_one_panel else min(_MOST_PANELS, layout.panels)
    candidates = []
    for height, panels in itertools.product(
        range(1, min(rows, _MOST_ROWS) + 1), range(1, most_panels + 1)
    ):
        filled = height + -height % dot.pixels
        if _registers(dot, layout, filled, panels) + spare > isa.registers:
            continue
        tile = HybridTile(height, panels, _cycles(isa, dot, layout, filled, panels))
        count = ceil_div(rows, height) * ceil_div(layout.panels, panels)
        candidates.append((count * tile.cycles, tile))
    return min(candidates)[1]


def _registers(dot: Dot, layout: PanelLayout, rows: int, panels: int) -> int:
    """Those that a tile needs."""
    inputs = (rows if dot.by_element else 1) + (dot.pixels > 1)  # Two rows' are zipped into one.
    weights, field_mask = panels * dot.pixels * layout.dots_per_load, layout.has_fields
    return rows * panels + inputs + weights + dot.temporaries + field_mask


def _cycles(isa: Isa, dot: Dot, layout: PanelLayout, rows: int, panels: int) -> float:
    """Of a tile, for each dot product along the depth."""
    costs, needs_unpacking = isa.costs, layout.has_fields or dot.weight_type.itemsize > 1
    if dot.by_element:
        product = costs.dot(dot.weight_type.itemsize)
    else:
        product = (1 + dot.temporaries) * costs.instruction
    per_panel = dot.pixels * (_LOAD_COST + _UNPACK_COST * needs_unpacking)
    shuffles_inputs = dot.halves > 1 or dot.pixels > 1
    per_row = _LOAD_COST + shuffles_inputs / dot.pixels
    others = (panels * per_panel + rows * per_row) * costs.instruction
    return max(rows * panels * product, CHAINS) + others

"""Float attention: two products with a softmax between them, a few rows at a time.

In float32 neither form packs the keys or the values, so a KV cache is read where it lies, in either
layout.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from qrt.cker.arithmetic.half import Half
from qrt.compiler.ir import assume
from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir.expression import Expression
from qrt.compiler.ir.kernel import Kernel, Op
from qrt.compiler.ir.tile import Destination
from qrt.compiler.ir.values import HALF
from qrt.compiler.kernels.attention_rows import SingleRows
from qrt.compiler.kernels.attention_strips import HalfStrips, Strips
from qrt.compiler.kernels.elementwise import Writer
from qrt.compiler.kernels.packing import Pack, WeightLayout
from qrt.compiler.memory.views import Buffer, View, ceil_div
from qrt.compiler.targets import Isa


class Spans(NamedTuple):
    """The first and the last key that each row can see: [*batch, row], in int32."""

    first: View
    last: View


@dataclass(eq=False, kw_only=True)
class Attention(Writer):
    """result[*batch, row, column] = softmax(beta * logits(queries . keys)) . values"""

    queries: View  # [*batch, row, depth]
    query_scale: float
    keys: View  # [*batch, key, depth]
    logits: Expression  # over [*batch, row, key]
    beta: float
    spans: Spans | None
    values: View  # [*batch, column, key]
    value_scale: float
    rows_in_lanes: bool  # which takes at least a register of rows, and float keys and values
    in_bfloat16: bool = False  # which takes rows in lanes, and an even depth
    packed: tuple[View, View] | None = None  # the keys and the values, once that form is tiled

    def accepts(self, place: Destination) -> bool:
        return isinstance(place, View) and super().accepts(place)

    def reads(self) -> list[Buffer]:
        views = (self.queries, *(self.packed or (self.keys, self.values)), *(self.spans or ()))
        return super().reads() + [x.buffer for x in (*views, *expressions.views(self.logits))]

    def tiled(self, isa: Isa) -> list[Op]:
        if not self.in_bfloat16:
            return [self]
        packs = [Pack.of(x, _in_pairs(x, isa.lanes)) for x in (self.keys, self.values)]
        keys, values = (x.target.broadcast_to((*self.shape[:-2], *x.layout.shape)) for x in packs)
        return [*packs, replace(self, packed=(keys, values))]

    def emit(self, k: Kernel) -> None:
        others = expressions.views(self.logits)
        assume.contiguous(self.queries)
        assume.contiguous_either_way(self.keys, self.values)
        assume.contiguous_or_broadcast(*others, axis=-2 if self.rows_in_lanes else -1)
        assume.fit(self.queries, self.keys, self.values, *others, *self.views())
        strips = HalfStrips if self.in_bfloat16 else Strips
        (strips if self.rows_in_lanes else SingleRows)(k, self).emit()


def _in_pairs(matrices: View, lanes: int) -> WeightLayout:
    rows, terms = matrices.shape[-2:]
    return WeightLayout(
        channels=rows,
        lanes=lanes,
        terms=2,
        halves=1,
        runs=1,
        run=terms,
        dots=ceil_div(terms, 2),
        runs_interleave=False,
        dtype=HALF,
        offset=0,
        padding=0,
        half=Half.BFLOAT16,
    )

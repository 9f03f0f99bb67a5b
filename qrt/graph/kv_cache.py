"""What a decoder's graph shows of its KV cache."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qrt.graph import Tensor

# A masked score, as a share of the type's lowest value. It is finite, as LiteRT-LM's is, since
# a graph may multiply its mask.
_MASKED = 0.7


class KeyAxis(NamedTuple):
    """The axis along which attention meets the positions of a cache, which has a slot for each."""

    size: int
    stored_slots: int  # No run uses more.
    updates: tuple[tuple[int, int], ...]  # outputs of a DYNAMIC_UPDATE_SLICE, each with that axis
    masks: tuple[int, ...]  # the inputs whose last axis it is
    positions: int  # the input that has those of the tokens

    @classmethod
    def from_json(cls, fields: list[Any]) -> KeyAxis:
        raw = cls(*fields)
        return raw._replace(updates=tuple((x, y) for x, y in raw.updates), masks=tuple(raw.masks))

    def stored_order(self, output: int, rank: int) -> list[int]:
        """A cache's axes as they lie in memory.

        Exporters lay values out as [depth, slot]. A token would then touch a page for each of
        `depth` rows, which makes a long cache resident far beyond the slots in use.
        """
        order = list(range(rank))
        if (output, rank - 1) in self.updates:
            order[-2:] = reversed(order[-2:])
        return order

    def stored(self, output: int, cache: Tensor) -> Tensor:
        """What memory holds of the state that an output feeds."""
        shape = list(cache.shape)
        if (axis := dict(self.updates).get(output)) is not None:
            shape[axis] = self.stored_slots
        order = self.stored_order(output, len(shape))
        return replace(cache, shape=tuple(shape[at] for at in order), shape_signature=None)


def masked_value(dtype: np.dtype) -> np.generic:
    """What a mask of this type holds for a key that it hides."""
    if dtype.kind == "b":
        return np.False_
    return dtype.type(_MASKED * np.finfo(dtype).min if dtype.kind == "f" else np.iinfo(dtype).min)

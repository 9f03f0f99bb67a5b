"""What is known about the tensors lowered so far, for later rules to build on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from qrt.backend_cpu.layer import Layer
from qrt.compiler.ir.expression import Expression
from qrt.compiler.memory.views import Buffer, View
from qrt.graph import Shape
from qrt.graph.extents import Variable


class Padding(NamedTuple):
    inner: View
    widths: Sequence[tuple[int, int]]
    value: float | np.ndarray


class Definition(NamedTuple):
    """A tensor as an elementwise expression, which may be a plain copy."""

    result: View
    expression: Expression
    operator: int


class Origin(NamedTuple):
    """A tensor as the result of a Layer."""

    result: View
    layer: Layer
    operands: Sequence[View]
    operator: int


@dataclass
class Reusable:
    """What later rules can build on. Entries are only added, so the newest can be taken back."""

    results: dict[object, Any] = field(default_factory=dict)
    """Common subexpressions, by a key that the rule chooses."""
    in_frames: dict[View, View] = field(default_factory=dict)
    """Where a tensor also lies inside a frame. Reading it there spares its other copy."""
    paddings: dict[View, Padding] = field(default_factory=dict)
    """What a padded tensor was made from, so that a frame's border can do the padding."""
    originals: dict[View, View] = field(default_factory=dict)
    """The slice that a tensor is a copy of, so that a concatenation can update in place."""
    tables: dict[View, Any] = field(default_factory=dict)
    """The tensors that are functions of one 8-bit tensor."""
    definitions: dict[Buffer, Definition] = field(default_factory=dict)
    origins: dict[Buffer, Origin] = field(default_factory=dict)
    """How each buffer was made, so that a rule can recognize a pattern that it ends."""
    variables: dict[Variable, None] = field(default_factory=dict)
    """The live extents that have been stored."""

    def unpadded(self, x: View, before: Shape, fill: float) -> tuple[View, Shape]:
        """Images without a PAD of that value, and the border above and to their left with it."""
        padding = self.paddings.get(x)
        if padding and padding.value == fill and padding.widths[0] == padding.widths[3] == (0, 0):
            _, (top, _), (left, _), _ = padding.widths
            return padding.inner, (before[0] + top, before[1] + left)
        return x, before

    def mark(self) -> list[int]:
        return [len(entries) for entries in vars(self).values()]

    def forget_since(self, mark: Sequence[int]) -> None:
        for entries, count in zip(vars(self).values(), mark):
            while len(entries) > count:
                entries.popitem()

"""Which of the file's operators a rewritten graph's operators stand for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qrt.graph import Operator

ORIGIN = "origin"
# Ends the name of a tensor whose channels are scaled, so that its values are not the original's.
EQUALIZED = "/equalized"


def origin(operator: Operator) -> Operator:
    return operator.annotations.get(ORIGIN, operator)


def standing_for(replaced: Operator, operator: Operator, **changes: Any) -> Operator:
    """A copy of `operator`, with `changes`, that does the work of `replaced`."""
    return replace(operator, annotations={ORIGIN: origin(replaced)}, **changes)


def redirected(operator: Operator, replacements: Mapping[int, int]) -> Operator:
    """The operator, reading other tensors in place of some."""
    inputs = tuple(replacements.get(at, at) for at in operator.inputs)
    return (
        operator if inputs == operator.inputs else standing_for(operator, operator, inputs=inputs)
    )

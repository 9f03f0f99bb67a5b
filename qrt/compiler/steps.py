"""The steps of a plan. They form one list, in which control flow is labels and jumps."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from qrt.compiler.memory.views import Buffer, View


@dataclass(eq=False, kw_only=True)
class Step(abc.ABC):
    operators: list[int] = field(default_factory=list)  # of the graph, whose work it does
    uses_extents: bool = False  # so it must stay behind the steps that store and check them

    @abc.abstractmethod
    def reads(self) -> list[Buffer]: ...

    @abc.abstractmethod
    def writes(self) -> list[Buffer]: ...

    @property
    def kind(self) -> str:
        """What a printed plan calls it."""
        return type(self).__name__

    @property
    def is_barrier(self) -> bool:
        """Whether the work of later steps must not be moved ahead of it."""
        return False

    def copied(self) -> tuple[Buffer, Buffer] | None:
        """Its source and its target, if all that it does is to copy one whole buffer."""
        return None


@dataclass(eq=False)
class NumpyStep(Step):
    """An operator that runs its cker kernel.

    Tensors without a View are constants, strings, resources, or have no capacity.
    """

    call: int  # its number among the plan's configured operators
    operands: Sequence[View | None]
    results: Sequence[View | None]

    def reads(self) -> list[Buffer]:
        return [view.buffer for view in self.operands if view]

    def writes(self) -> list[Buffer]:
        return [view.buffer for view in self.results if view]

    @property
    def kind(self) -> str:
        return "NumPy"

    @property
    def is_barrier(self) -> bool:
        """It stores the live extents of its results."""
        return any(view and view.is_live for view in self.results)


@dataclass(eq=False)
class Label(Step):
    def reads(self) -> list[Buffer]:
        return []

    def writes(self) -> list[Buffer]:
        return []

    @property
    def is_barrier(self) -> bool:
        return True


@dataclass(eq=False)
class Jump(Step):
    """Go on at `target`, unless the one bool in `unless` is true."""

    target: Label
    unless: View | None = None

    def reads(self) -> list[Buffer]:
        return [self.unless.buffer] if self.unless else []

    def writes(self) -> list[Buffer]:
        return []

    @property
    def is_barrier(self) -> bool:
        return True


def loops(steps: Sequence[Step]) -> Iterator[tuple[int, int]]:
    """The positions of each loop's label and of its jump back. Inner loops come first."""
    labels: dict[Label, int] = {}
    for at, step in enumerate(steps):
        if isinstance(step, Label):
            labels[step] = at
        elif isinstance(step, Jump) and step.target in labels:
            yield labels[step.target], at

"""How native code stops a run, and the steps that store and check live extents."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from qrt.compiler.ir.kernel import Kernel, Op, Routine
from qrt.compiler.ir.values import I64, Index, Value
from qrt.compiler.memory.views import Buffer, View
from qrt.compiler.targets.portable import with_sign
from qrt.graph.extents import Condition, Size, Variable
from qrt.on_demand import dataclass


@dataclass(frozen=True)
class Fault:
    """Something that a run may find wrong. The driver stops after the step that reports it."""

    number: int  # from 1 up, by which the Image's manifest says what it means
    status: View  # which the reporting step must list among its outputs

    def report(self, k: Kernel, happened: Value, *details: Index) -> None:
        """There is room for two details. The kernel must go on safely all the same."""
        with k.when(happened):
            for at, value in enumerate(k.alike(self.number, *details)):
                k.at(self.status, (at,)).store(value)


@dataclass(eq=False)
class StoreExtents(Op):
    """Set variables, all at once: each to another extent, or to one integer of a tensor."""

    values: Mapping[Variable, View | Size]
    extents: Buffer

    def reads(self) -> list[Buffer]:
        return [value.buffer for value in self.values.values() if isinstance(value, View)]

    def writes(self) -> list[Buffer]:
        return [self.extents]

    @property
    def is_barrier(self) -> bool:
        return True

    def emit(self, k: Kernel) -> None:
        for _ in k.share(1, cycles=len(self.values)):
            for variable, value in self.values.items():
                if isinstance(value, View):
                    number = with_sign(k.at(value).load(), value.dtype).astype(I64)
                    k.slot(variable).store(number.clamp(variable.low, variable.high))
                else:
                    k.slot(variable).store(k.alike(value)[0])


@dataclass(eq=False)
class Counting(Routine):
    """A Routine that stores a live extent of its own outputs."""

    extents: Buffer

    def writes(self) -> list[Buffer]:
        return [*super().writes(), self.extents]

    @property
    def is_barrier(self) -> bool:
        return True


@dataclass(eq=False)
class Guard(Op):
    """Stop the run unless all that the following steps take for granted is so."""

    conditions: Sequence[tuple[Condition, Fault]]

    def reads(self) -> list[Buffer]:
        return []

    def writes(self) -> list[Buffer]:
        return [self.conditions[0][1].status.buffer]

    @property
    def is_barrier(self) -> bool:
        return True

    def emit(self, k: Kernel) -> None:
        for _ in k.share(1, cycles=len(self.conditions)):
            for condition, fault in reversed(self.conditions):  # so that the first one is reported
                value = k.extent(condition.value)
                if condition.relation == ">=":
                    fault.report(k, value < 0, value)
                else:
                    is_zero = value.equals(0)
                    fault.report(k, ~is_zero if condition.relation == "==" else is_zero)


def count(k: Kernel, counter: View) -> None:
    """Add one to an int64."""
    for _ in k.share(1, cycles=1):
        k.at(counter).store(k.at(counter).load() + 1)


def enter_loop(k: Kernel, counters: View, *_: View) -> None:
    """One more entry, and no iterations yet. With these, a run can tell an endless loop."""
    count(k, counters)
    for _task in k.share(1, cycles=1):
        k.at(counters, (1,)).store(0)

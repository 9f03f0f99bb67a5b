"""From steps to the rows of the driver's table, which name buffers by number."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from qrt.bundle import table
from qrt.bundle.image import (
    NumpyRecord,
    Place,
    StepRecord,
)
from qrt.compiler.emit import Emitted
from qrt.compiler.ir.kernel import Op
from qrt.compiler.memory.views import Buffer, View
from qrt.compiler.steps import Jump, Label, NumpyStep, Step
from qrt.graph import extents

_CYCLES_PER_ROW = 20  # of the driver's own work, so that any loop uses up a call's cycles
_MOST_PARTS = table.MOST_THREADS * table.MOST_CHUNKS


class BufferNumbers:
    """Numbers buffers in the order of their first use. Coalesced ones share a number."""

    def __init__(self, homes: Mapping[Buffer, Buffer]) -> None:
        self._homes = homes
        self.numbers: dict[Buffer, int] = {}

    def number(self, buffer: Buffer) -> int:
        return self.numbers.setdefault(self._homes.get(buffer, buffer), len(self.numbers))

    def place(self, view: View | None) -> Place | None:
        if view is None:
            return None
        variables = [extents.as_variable(size) for size in view.shape]
        slots = tuple(x.slot if x else None for x in variables) if any(variables) else ()
        shape = tuple(map(int, extents.capacities(view.shape)))
        return Place(self.number(view.buffer), int(view.offset), view.dtype.str, shape, slots)


class StepTable:
    """The driver's rows, and the manifest's records of the steps."""

    def __init__(
        self, steps: Sequence[Step], kernels: Mapping[Op, Emitted], buffers: BufferNumbers
    ) -> None:
        self._buffers = buffers
        self.rows: list[tuple[int, ...]] = []
        self.arguments: list[int] = []
        self.records: list[StepRecord] = []
        self.numpy_steps: list[NumpyRecord] = []
        counts = [
            _pieces(kernels[x]) if isinstance(x, Op) else int(not isinstance(x, Label))
            for x in steps
        ]
        self.starts = dict(zip(steps, itertools.accumulate(counts, initial=0)))
        for step in steps:
            reads, writes = step.reads(), step.writes()
            if isinstance(step, Op):
                self._add_calls(kernels[step])
                # Constants that were read while emitting are no buffers of the run.
                reads = [buffer for buffer in kernels[step].arguments if buffer not in writes]
            elif isinstance(step, Jump):
                self._add_jump(step)
            elif isinstance(step, NumpyStep):
                operands = [buffers.place(view) for view in step.operands]
                results = [buffers.place(view) for view in step.results]
                self.numpy_steps.append(NumpyRecord(len(self.rows), step.call, operands, results))
                self._add_row(table.LEAVE)
            else:
                continue
            read, written = (tuple(dict.fromkeys(map(buffers.number, x))) for x in (reads, writes))
            half = kernels[step].half if isinstance(step, Op) else None
            record = step.kind, tuple(step.operators), self.starts[step], read, written
            self.records.append(StepRecord(*record, half and half.value))
        self._add_row(table.LEAVE)

    def _add_row(self, action: int, cycles: float = 0, **fields: int) -> None:
        fields |= {"action": action, "cycles": int(cycles) + _CYCLES_PER_ROW}
        self.rows.append(tuple(fields.get(name, 0) for name in table.ROW_FIELDS))

    def _add_arguments(self, buffers: Sequence[Buffer]) -> int:
        self.arguments += map(self._buffers.number, buffers)
        return len(self.arguments) - len(buffers)

    def _add_calls(self, kernel: Emitted) -> None:
        pieces, arguments = _pieces(kernel), self._add_arguments(kernel.arguments)
        edges = [(piece << table.SHARE_BITS) // pieces for piece in range(pieces + 1)]
        for begin, end in itertools.pairwise(edges):
            share = {"begin": begin, "end": end, "parts": min(kernel.tasks // pieces, _MOST_PARTS)}
            self._add_row(
                table.CALL,
                kernel.cycles / pieces,
                kernel=kernel.offset,
                arguments=arguments,
                **share,
            )

    def _add_jump(self, jump: Jump) -> None:
        target = self.starts[jump.target]
        if jump.unless is None:
            self._add_row(table.JUMP, target=target)
        else:
            flag = self._add_arguments([jump.unless.buffer])
            self._add_row(
                table.JUMP_UNLESS, target=target, arguments=flag, begin=jump.unless.offset
            )


def _pieces(kernel: Emitted) -> int:
    """A very long kernel takes several rows, so that the driver can return between them."""
    most = min(kernel.tasks, 1 << table.SHARE_BITS)
    return max(min(math.ceil(kernel.cycles / table.CYCLES_PER_CALL), most), 1)

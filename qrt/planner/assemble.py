"""The stages after configuring, which end in an Image: lower, fuse, pack, place and emit."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from qrt.graph import Model, extents
from qrt.image import table
from qrt.image.image import (
    BUFFER,
    LITERALS,
    Code,
    Image,
    LoopRecord,
    Manifest,
    NumpyRecord,
    Place,
    Region,
    StepRecord,
)
from qrt.image.pool import Pool
from qrt.jit.driver_code import driver_code
from qrt.jit.emit import Emitted, emit
from qrt.jit.ir.kernel import Op
from qrt.jit.passes.banding import band_rows
from qrt.jit.passes.fusion import fuse
from qrt.jit.passes.hoisting import hoist_invariants
from qrt.jit.passes.packing import pack
from qrt.jit.targets import Isa, available
from qrt.plan.arena import Arena
from qrt.plan.coalescing import coalesce
from qrt.plan.memory import Buffer, View
from qrt.plan.spaces import Space, aligned, allocate
from qrt.plan.steps import Jump, Label, NumpyStep, Step
from qrt.planner.configure import Configuration
from qrt.planner.schedule import Schedule

_POOLED_FROM = 16 << 10  # bytes; smaller constants are the Image's own literals
_CYCLES_PER_ROW = 20  # of the driver's own work, so that any loop uses up a call's cycles


def assemble(
    configuration: Configuration,
    outputs: Sequence[int],
    isa: Isa | None,
    threads: int,
    pool: Pool | None,
) -> tuple[Image, dict[str, np.ndarray]]:
    """The Image, and the segments of the pool that it names."""
    if pool:
        pool.begin()
    with np.errstate(all="ignore"):  # Weights may hold anything.
        schedule = Schedule(configuration, outputs, isa)
        lowering, returned = schedule.lowering, [view.buffer for view in schedule.outputs if view]
        steps = fuse(hoist_invariants(schedule.steps), returned)
        if isa and pool:
            steps = hoist_invariants(pack(band_rows(steps, returned, isa), isa, pool))
        steps, homes = coalesce(steps, returned)
        arena = Arena(steps, returned, homes)
        ops = [step for step in steps if isinstance(step, Op)]
        code, kernels = emit(ops, isa, threads, lowering.extents) if isa else (b"", {})
    is_native = any(not isinstance(step, NumpyStep) for step in steps)
    driver = driver_code(available()[0]) if is_native else Code(b"", {})

    buffers = _Buffers(homes)
    rows = _Table(steps, kernels, buffers)
    main = configuration.main
    file_tensors = range(len(configuration.context.model.graphs[main.index].tensors))
    manifest = Manifest(
        regions=[],
        inputs=[*map(buffers.place, schedule.inputs)],
        outputs=[*map(buffers.place, schedule.outputs)],
        shapes=[
            None
            if at in main.dynamic
            else tuple(-1 if extents.is_live([n]) else n for n in main.tensors[at].shape)
            for at in file_tensors
        ],
        steps=rows.records,
        numpy_steps=rows.numpy_steps,
        loops=[
            LoopRecord(
                loop.subject,
                (rows.starts[loop.top], rows.starts[loop.end] - 1),
                buffers.number(loop.counters),
                loop.free_iterations,
            )
            for loop in lowering.loops
            if loop.top in rows.starts
        ],
        faults=list(lowering.faults),
        status=buffers.number(lowering.status.buffer),
        extents=buffers.number(lowering.extents),
        scratch_bytes=max((kernel.scratch_bytes for kernel in kernels.values()), default=0),
        driver=driver.symbols,
    )
    memory = _Memory(list(buffers.numbers), arena, pool, configuration.context.model)
    image = Image(
        manifest._replace(regions=memory.regions),
        code,
        driver.text,
        np.array(rows.rows, table.ROW),
        np.array(rows.arguments, np.int64),
        memory.buffers,
        memory.literals,
    )
    return image, memory.segments


class _Buffers:
    """Numbers them in the order of their first use."""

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


class _Table:
    """The driver's rows, and the manifest's records of the steps."""

    def __init__(
        self, steps: Sequence[Step], kernels: Mapping[Op, Emitted], buffers: _Buffers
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
                operands, results = (
                    [*map(buffers.place, x)] for x in (step.operands, step.results)
                )
                self.numpy_steps.append(NumpyRecord(len(self.rows), step.call, operands, results))
                self._add_row(table.LEAVE)
            else:
                continue
            numbers = (tuple(dict.fromkeys(map(buffers.number, own))) for own in (reads, writes))
            self.records.append(
                StepRecord(step.kind, tuple(step.operators), self.starts[step], *numbers)
            )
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
            share = {"begin": begin, "end": end, "parts": min(kernel.tasks, table.MOST_THREADS)}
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


class _Memory:
    """Where each buffer lies: a region of some space, and an offset in it."""

    def __init__(
        self, buffers: Sequence[Buffer], arena: Arena, pool: Pool | None, model: Model
    ) -> None:
        self._files = {"": model.content, **model.weights}
        self._literals: dict[bytes, int] = {}
        self._literal_bytes = 0
        places = {
            buffer: self._in_file(buffer) for buffer in buffers if buffer.space is Space.MODEL
        }
        constants = [
            x for x in buffers if x.space in (Space.CONSTANT, Space.MODEL) and not places.get(x)
        ]
        self.segments: dict[str, np.ndarray] = {}
        if pool:
            # Folded constants are in the pool already, and have their keys for names.
            pooled = [x for x in constants if x.data is None or x.nbytes >= _POOLED_FROM]
            keys = [x.name if x.data is None else pool.add(x.data) for x in pooled]
            self.segments = pool.finish()
            for buffer, (segment, offset, _) in zip(pooled, map(pool.location, keys)):
                places[buffer] = (
                    Region(Space.CONSTANT, segment, self.segments[segment].nbytes),
                    offset,
                )

        def locate(buffer: Buffer) -> tuple[Region, int]:
            if buffer.space is Space.ARENA:
                return Region(Space.ARENA, "", arena.nbytes), arena.offsets[buffer]
            if buffer.outlasts_the_run:
                return Region(buffer.space, buffer.name, buffer.nbytes), 0
            return places.get(buffer) or (
                Region(Space.CONSTANT, LITERALS, 0),
                self._literal(buffer),
            )

        located = [locate(buffer) for buffer in buffers]
        numbers = {region: n for n, region in enumerate(dict.fromkeys(x for x, _ in located))}
        self.regions = [
            x._replace(nbytes=self._literal_bytes) if x[:2] == (Space.CONSTANT, LITERALS) else x
            for x in numbers
        ]
        entries = [(numbers[x], offset, b.nbytes) for b, (x, offset) in zip(buffers, located)]
        self.buffers = np.array(entries, BUFFER)
        self.literals = allocate(self._literal_bytes)
        for content, offset in self._literals.items():
            self.literals[offset : offset + len(content)] = np.frombuffer(content, np.uint8)

    def _literal(self, buffer: Buffer) -> int:
        assert buffer.data is not None
        content = buffer.data.tobytes()
        if content not in self._literals:
            self._literals[content] = self._literal_bytes
            self._literal_bytes += aligned(len(content))
        return self._literals[content]

    def _in_file(self, buffer: Buffer) -> tuple[Region, int] | None:
        """None if its values were decoded or computed, and so are not the file's own bytes."""
        assert buffer.data is not None
        for name, content in self._files.items():
            offset = buffer.data.ctypes.data - np.frombuffer(content, np.uint8).ctypes.data
            if buffer.data.flags.c_contiguous and 0 <= offset <= len(content) - buffer.nbytes:
                return Region(Space.MODEL, name, len(content)), offset
        return None

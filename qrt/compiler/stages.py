"""The stages from one Configuration to its Image."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np

from qrt.bundle import table
from qrt.bundle.image import Image, LoopRecord, Manifest
from qrt.bundle.store import Store
from qrt.bundle.target import ARCHITECTURES, Target
from qrt.compiler.emit import Emitted, emit
from qrt.compiler.ir.kernel import Op
from qrt.compiler.memory.arena import Arena
from qrt.compiler.memory.coalescing import coalesce
from qrt.compiler.passes.banding import band_rows
from qrt.compiler.passes.chaining import chain_layers
from qrt.compiler.passes.fusion import fuse
from qrt.compiler.passes.hoisting import hoist_invariants
from qrt.compiler.passes.packing import pack
from qrt.compiler.pool import Pool
from qrt.compiler.regions import place
from qrt.compiler.rows import BufferNumbers, StepTable
from qrt.compiler.schedule import Schedule, schedule
from qrt.compiler.steps import Step
from qrt.compiler.targets import INSTRUCTION_SETS, Isa
from qrt.errors import LimitError, UnsupportedError
from qrt.graph import extents
from qrt.planning.configure import Configuration


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):  # Weights may hold anything.
            yield
    except extents.Undecided as error:  # A request without live extents will do.
        raise UnsupportedError("a kernel needs a size that only a run settles") from error


def image(
    configuration: Configuration, target: Target | None, pool: Pool | None, store: Store
) -> Image:
    """Lower, fuse, pack, place and emit."""
    isa = target and INSTRUCTION_SETS[target.isa]
    scheduled = schedule(configuration, isa)
    lowering, returned = scheduled.lowering, scheduled.returned
    steps, homes = coalesce(
        optimize(scheduled, isa, pool, target.threads if target else 1), returned
    )
    arena = Arena(steps, returned, homes)
    ops = [step for step in steps if isinstance(step, Op)]
    code, kernels = emit(ops, target, lowering.extents, store.cache) if target else (b"", {})

    buffers = BufferNumbers(homes)
    rows = StepTable(steps, kernels, buffers)
    manifest = _manifest(configuration, scheduled, rows, buffers, kernels)
    placement = place(list(buffers.numbers), arena, pool, configuration.context.model)
    if target:
        require_addressable(max((x.nbytes for x in placement.regions), default=0), target)
    return Image(
        manifest._replace(regions=placement.regions),
        code,
        np.array(rows.rows, table.ROW),
        np.array(rows.arguments, np.int64),
        placement.buffers,
        placement.literals,
    )


def optimize(
    scheduled: Schedule, isa: Isa | None, pool: Pool | None, threads: int = 1
) -> list[Step]:
    saves_memory = bool(isa and isa.prefers_size)
    # What is hoisted stays live all through its loop.
    hoist = list if saves_memory else hoist_invariants
    steps = fuse(hoist(scheduled.lowering.steps), scheduled.returned, saves_memory=saves_memory)
    if isa and pool:
        steps = chain_layers(steps, scheduled.returned, isa, threads)
        steps = hoist(pack(band_rows(steps, scheduled.returned, isa), isa, pool))
    return steps


def require_addressable(nbytes: int, target: Target) -> None:
    bits = ARCHITECTURES[target.architecture].index_bits
    if nbytes >= 1 << (bits - 1):
        raise LimitError(
            f"the model needs {nbytes:,} bytes in one piece, which {target.name}'s {bits}-bit "
            "addresses cannot reach: give it smaller inputs, or use a 64-bit system"
        )


def _manifest(
    configuration: Configuration,
    scheduled: Schedule,
    rows: StepTable,
    buffers: BufferNumbers,
    kernels: Mapping[Op, Emitted],
) -> Manifest:
    """Without its regions, which can be listed only when every buffer has a number."""
    main, lowering = configuration.main, scheduled.lowering
    file_tensors = range(len(configuration.context.model.graphs[main.index].tensors))
    return Manifest(
        regions=[],
        inputs=[*map(buffers.place, scheduled.inputs)],
        outputs=[*map(buffers.place, scheduled.outputs)],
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
    )

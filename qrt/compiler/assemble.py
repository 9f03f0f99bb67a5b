"""The stages after configuring, which end in an Image: lower, fuse, pack, place and emit."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qrt.bundle import table
from qrt.bundle.cache import cache_of
from qrt.bundle.image import Code, Image, LoopRecord, Manifest
from qrt.compiler.driver_code import driver_code
from qrt.compiler.emit import emit
from qrt.compiler.ir.kernel import Op
from qrt.compiler.memory.arena import Arena
from qrt.compiler.memory.coalescing import coalesce
from qrt.compiler.passes.banding import band_rows
from qrt.compiler.passes.fusion import fuse
from qrt.compiler.passes.hoisting import hoist_invariants
from qrt.compiler.passes.packing import pack
from qrt.compiler.pool import Pool
from qrt.compiler.regions import Layout
from qrt.compiler.rows import BufferNumbers, StepTable
from qrt.compiler.schedule import Schedule
from qrt.compiler.steps import NumpyStep
from qrt.compiler.targets import Isa, available
from qrt.errors import UnsupportedError
from qrt.graph import extents
from qrt.planning.configure import Configuration


def assemble(
    configuration: Configuration,
    outputs: Sequence[int],
    isa: Isa | None,
    threads: int,
    pool: Pool | None,
) -> tuple[Image, dict[str, np.ndarray]]:
    """The Image, and the segments of the pool that it names."""
    cache = cache_of(configuration.context.model)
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
        try:
            code, kernels = emit(ops, isa, threads, lowering.extents, cache) if isa else (b"", {})
        except extents.Undecided as error:  # The runtime then plans without live extents.
            raise UnsupportedError("a kernel needs a size that only a run settles") from error
    is_native = any(not isinstance(step, NumpyStep) for step in steps)
    driver = driver_code(available()[0], cache) if is_native else Code(b"", {})

    buffers = BufferNumbers(homes)
    rows = StepTable(steps, kernels, buffers)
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
    layout = Layout(list(buffers.numbers), arena, pool, configuration.context.model)
    image = Image(
        manifest._replace(regions=layout.regions),
        code,
        driver.text,
        np.array(rows.rows, table.ROW),
        np.array(rows.arguments, np.int64),
        layout.buffers,
        layout.literals,
    )
    return image, layout.segments

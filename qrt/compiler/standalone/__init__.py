"""A plan as one object file, which needs no driver, no linker of qrt's and no Python.

The steps are the JIT's. Here they become direct calls and branches, on one arena.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qrt.bundle.image import FaultRecord
from qrt.bundle.spaces import Space
from qrt.bundle.store import Store
from qrt.bundle.target import Target
from qrt.compiler import stages
from qrt.compiler.ir.kernel import Op
from qrt.compiler.memory.coalescing import coalesce
from qrt.compiler.memory.tight_arena import TightArena
from qrt.compiler.memory.views import Buffer, View
from qrt.compiler.pool import Pool
from qrt.compiler.schedule import Schedule, schedule
from qrt.compiler.standalone.calls import Calls
from qrt.compiler.standalone.interface import Interface
from qrt.compiler.standalone.memory import Memory
from qrt.compiler.standalone.module import Module
from qrt.compiler.steps import Jump, NumpyStep, Step
from qrt.compiler.targets import INSTRUCTION_SETS
from qrt.errors import UnsupportedError
from qrt.planning.configure import Configuration

_MOST_OPERATORS_LISTED = 10


class ObjectFile(NamedTuple):
    content: bytes
    inputs: Sequence[View]
    outputs: Sequence[View]  # at their capacities, where they have live extents
    faults: Sequence[FaultRecord]  # numbered from 1
    code_bytes: int
    constant_bytes: int
    arena_bytes: int
    arena_alignment: int
    stack_bytes: int
    needs_cortex_m_fpu: bool


@dataclass(eq=False)
class _Arrival(Step):
    """Stands for the caller, who has written these before the first step."""

    inputs: Sequence[Buffer]

    def reads(self) -> list[Buffer]:
        return []

    def writes(self) -> list[Buffer]:
        return list(self.inputs)


def compile_object(
    configuration: Configuration, state: Mapping[str, np.ndarray], target: Target, name: str
) -> ObjectFile:
    """`state` has the initial values by name, and `name` starts each global symbol."""
    isa, module, pool = INSTRUCTION_SETS[target.isa], Module(target), Pool(Store())
    with stages.compiling():
        scheduled = schedule(configuration, isa)
        _require_native(configuration, scheduled)
        inputs, outputs = _placed(scheduled.inputs), _placed(scheduled.outputs)
        lowering, returned = scheduled.lowering, scheduled.returned
        steps = _after_arrival(stages.optimize(scheduled, isa, pool), inputs)
        steps, homes = coalesce(steps, returned)
        pool.finish()

        calls = Calls(module, target, lowering.extents)
        for op in (step for step in steps if isinstance(step, Op)):
            calls.add(op)
        arena = TightArena(steps, returned, homes, isa, calls.scratch)
        steps = [*calls.with_detours(steps[1:], arena, homes)]

    buffers = [x for step in steps if isinstance(step, Jump) for x in step.reads()]
    buffers += [x for call in calls.by_step.values() for x in call.arguments] + returned
    buffers += [lowering.extents] + ([lowering.status.buffer] if lowering.faults else [])
    memory = Memory(buffers, arena, homes, pool, isa)

    interface = Interface(module, memory, name)
    interface.add_init(state)
    interface.add_run(steps, calls.by_step, lowering.status)
    interface.add_tensors("input", inputs, lowering.extents)
    interface.add_tensors("output", outputs, lowering.extents)

    constants = memory.constants()
    stages.require_addressable(max(memory.arena_bytes, len(constants)), target)
    content, loaded_bytes, listing = module.generate(constants, isa.alignment)
    return ObjectFile(
        content,
        inputs,
        outputs,
        list(lowering.faults),
        code_bytes=loaded_bytes - len(constants),
        constant_bytes=len(constants),
        arena_bytes=memory.arena_bytes,
        arena_alignment=isa.alignment,
        stack_bytes=listing.stack_bytes,
        needs_cortex_m_fpu=listing.needs_cortex_m_fpu,
    )


def _after_arrival(steps: Sequence[Step], inputs: Sequence[View]) -> list[Step]:
    """The passes took the inputs for the caller's memory. From here on they are the arena's."""
    for view in inputs:
        view.buffer.space = Space.ARENA
    return [_Arrival([view.buffer for view in inputs]), *steps]


def _require_native(configuration: Configuration, scheduled: Schedule) -> None:
    steps = (step for step in scheduled.lowering.steps if isinstance(step, NumpyStep))
    subjects = [*dict.fromkeys(configuration.calls[step.call].subject() for step in steps)]
    if subjects:
        raise no_native_code(subjects)


def no_native_code(operators: Sequence[str]) -> UnsupportedError:
    listed, rest = operators[:_MOST_OPERATORS_LISTED], operators[_MOST_OPERATORS_LISTED:]
    more = f"; and {len(rest)} more" if rest else ""
    return UnsupportedError(
        f"qrt has no native code for {'; '.join(listed)}{more}. "
        "Take that out of the model, or export the part before it with --tensor"
    )


def _placed(views: Sequence[View | None]) -> list[View]:
    if None in views:
        raise UnsupportedError("an input or an output holds strings, or has no bound on its size")
    return [view for view in views if view]

"""A plan as one object file, which needs no driver, no linker of qrt's and no Python.

The steps are the JIT's. Here they become direct calls and branches, on one arena.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qrt.bundle.image import FaultRecord
from qrt.bundle.spaces import Space
from qrt.bundle.store import Store
from qrt.bundle.target import ARCHITECTURES, Target
from qrt.compiler import elf, llvm, pipeline
from qrt.compiler.ir.kernel import Op, Routine
from qrt.compiler.ir.values import U8
from qrt.compiler.kernels.copy import move_up
from qrt.compiler.memory.coalescing import Homes, coalesce
from qrt.compiler.memory.tight_arena import TightArena
from qrt.compiler.memory.views import Buffer, View
from qrt.compiler.pool import Pool
from qrt.compiler.schedule import Schedule, schedule
from qrt.compiler.standalone import interface
from qrt.compiler.standalone.interface import CONSTANTS, Function, KernelCall
from qrt.compiler.standalone.kernel import DirectKernel
from qrt.compiler.standalone.listing import Listing
from qrt.compiler.standalone.memory import Memory
from qrt.compiler.steps import Jump, NumpyStep, Step
from qrt.compiler.targets import INSTRUCTION_SETS
from qrt.errors import UnsupportedError
from qrt.planning.configure import Configuration

_MOST_OPERATORS_LISTED = 10
_ESCAPES = np.array([f"\\{byte:02X}" for byte in range(256)], "S3")  # of a byte in an IR string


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
    with pipeline.compiling():
        return _Compiler(configuration, target).compile(state, name)


class _Compiler:
    def __init__(self, configuration: Configuration, target: Target) -> None:
        self._target, self._isa = target._replace(threads=1), INSTRUCTION_SETS[target.isa]
        self._scheduled = scheduled = schedule(configuration, self._isa)
        _require_native(configuration, scheduled)
        self._inputs, self._outputs = _placed(scheduled.inputs), _placed(scheduled.outputs)
        self._functions: dict[str, str] = {}  # the body for each header
        self._declarations: set[str] = set()
        self._names: dict[tuple[str, str], str] = {}  # so that equal kernels stand once
        self._interface: set[str] = set()  # the global symbols

    def compile(self, state: Mapping[str, np.ndarray], name: str) -> ObjectFile:
        isa, lowering, pool = self._isa, self._scheduled.lowering, Pool(Store())
        steps = pipeline.optimize(self._scheduled, isa, pool)
        pool.finish()
        # Only now, so that the passes took them for the caller's. A run may overwrite them.
        arrival = _Arrival([view.buffer for view in self._inputs])
        for buffer in arrival.inputs:
            buffer.space = Space.ARENA
        returned = self._scheduled.returned
        (_, *steps), homes = coalesce([arrival, *steps], returned)

        calls, scratch = self._emit_kernels(steps)
        arena = TightArena([arrival, *steps], returned, homes, isa, scratch)
        steps = self._with_detours(steps, calls, arena, homes)
        buffers = [x for step in steps if isinstance(step, Jump) for x in step.reads()]
        buffers += [x for call in calls.values() for x in call.arguments] + returned
        buffers += [lowering.extents] + ([lowering.status.buffer] if lowering.faults else [])
        memory = Memory(buffers, arena, homes, pool, isa)
        self._emit_interface(name, memory, steps, calls, state)

        constants = memory.constants()
        pipeline.require_addressable(max(memory.arena_bytes, len(constants)), self._target)
        self._declarations.add(_constants_text(constants, isa.alignment))
        content, listing = self._generate()
        is_wasm = ARCHITECTURES[self._target.architecture].is_wasm  # whose whole file is loaded
        nbytes = len(content) if is_wasm else elf.allocated_bytes(content)
        return ObjectFile(
            content,
            self._inputs,
            self._outputs,
            list(lowering.faults),
            code_bytes=nbytes - len(constants),
            constant_bytes=len(constants),
            arena_bytes=memory.arena_bytes,
            arena_alignment=isa.alignment,
            stack_bytes=listing.stack_bytes,
            needs_cortex_m_fpu=listing.needs_cortex_m_fpu,
        )

    def _generate(self) -> tuple[bytes, Listing]:
        """LLVM gives an object file or its assembly, so it compiles the module twice."""
        architecture, features = self._target.architecture, self._target.features
        attributes = llvm.standalone_attributes(architecture)
        text = llvm.module_text(self._functions, self._declarations, attributes)
        listing = Listing(llvm.assembly(text, architecture, features), ARCHITECTURES[architecture])
        listing.require_freestanding(self._interface)
        return llvm.object_file(text, architecture, features), listing

    def _emit_kernels(
        self, steps: Sequence[Step]
    ) -> tuple[dict[Step, KernelCall], dict[Step, Buffer]]:
        """Each Op's call, and the scratch memory of those that need some."""
        calls, scratch = dict[Step, KernelCall](), dict[Step, Buffer]()
        for op in (step for step in steps if isinstance(step, Op)):
            op.emit(kernel := DirectKernel(self._target, self._scheduled.lowering.extents))
            body = kernel.finish()
            name = self._names.setdefault(
                (kernel.parameters, body), f"{op.kind}.{len(self._names)}"
            )
            self._functions[f"internal void @{name}({kernel.parameters})"] = body
            self._declarations.update(kernel.declarations.values())
            if kernel.scratch_bytes:
                scratch[op] = Buffer(U8, kernel.scratch_bytes)
            calls[op] = KernelCall(name, [*kernel.arguments, *filter(None, [scratch.get(op)])])
        return calls, scratch

    def _with_detours(
        self, steps: Sequence[Step], calls: dict[Step, KernelCall], arena: TightArena, homes: Homes
    ) -> list[Step]:
        """Point calls at where the arena has them write, and add the steps that move that up."""
        extended: list[Step] = []
        for step in steps:
            extended.append(step)
            for buffer, detour in arena.detours.get(step, {}).items():
                arguments = [
                    detour if homes.get(x, x) is buffer else x for x in calls[step].arguments
                ]
                calls[step] = calls[step]._replace(arguments=arguments)
                source, target = (View.whole(x, (x.size,)) for x in (detour, buffer))
                extended.append(move := Routine(move_up, [source], [target]))
                calls |= self._emit_kernels([move])[0]
        return extended

    def _emit_interface(
        self,
        name: str,
        memory: Memory,
        steps: Sequence[Step],
        calls: Mapping[Step, KernelCall],
        state: Mapping[str, np.ndarray],
    ) -> None:
        lowering = self._scheduled.lowering

        def define(header: str, write: functools.partial[str]) -> None:
            function = Function(ARCHITECTURES[self._target.architecture], memory)
            self._functions[header] = write(function)
            self._interface.add(header[header.index("@") + 1 : header.index("(")])
            self._declarations.update(function.declarations.values())

        define(f"void @{name}_init(ptr %arena)", functools.partial(interface.init, state=state))
        run = functools.partial(interface.run, steps=steps, calls=calls, status=lowering.status)
        define(f"i32 @{name}_run(ptr %arena)", run)
        for role, views in ("input", self._inputs), ("output", self._outputs):
            for at, view in enumerate(views):
                prefix = f"@{name}_{role}_{at}"
                define(f"ptr {prefix}(ptr %arena)", functools.partial(interface.tensor, view=view))
                if view.is_live:
                    shape = functools.partial(interface.shape, view=view, slots=lowering.extents)
                    define(f"void {prefix}_shape(ptr %arena, ptr %shape)", shape)


def _require_native(configuration: Configuration, scheduled: Schedule) -> None:
    steps = (step for step in scheduled.lowering.steps if isinstance(step, NumpyStep))
    subjects = [*dict.fromkeys(configuration.calls[step.call].subject() for step in steps)]
    if subjects:
        rest = len(subjects) - _MOST_OPERATORS_LISTED
        listed = subjects[:_MOST_OPERATORS_LISTED] + ([f"and {rest} more"] if rest > 0 else [])
        raise UnsupportedError(
            f"qrt has no native code for {'; '.join(listed)}. "
            "Take that out of the model, or export the part before it with --tensor"
        )


def _placed(views: Sequence[View | None]) -> list[View]:
    if None in views:
        raise UnsupportedError("an input or an output holds strings, or has no bound on its size")
    return [view for view in views if view]


def _constants_text(content: bytes, alignment: int) -> str:
    escaped = _ESCAPES[np.frombuffer(content, np.uint8)].tobytes().decode()
    return f'{CONSTANTS} = internal constant [{len(content)} x i8] c"{escaped}", align {alignment}'

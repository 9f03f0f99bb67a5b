"""What a model was compiled to: its steps, what was fused into each, and their buffers."""

from __future__ import annotations

from dataclasses import dataclass

from qrt.bundle import table
from qrt.graph import Graph
from qrt.runtime.instance import Instance


@dataclass(frozen=True)
class StepInfo:
    kind: str  # an Op, "NumPy" or "Jump"
    layers: tuple[int, ...]  # several, where they were fused
    operators: list[str]  # their names
    reads: tuple[int, ...]  # buffers
    writes: tuple[int, ...]
    target: int | None  # the step that a jump goes to
    half: str | None  # the format of its products' factors, if they have 16 bits


@dataclass(frozen=True)
class BufferInfo:
    space: str
    region: str  # its name, where a space has several
    offset: int
    bytes: int


@dataclass(frozen=True)
class PlanInfo:
    steps: list[StepInfo]
    buffers: list[BufferInfo]
    code_bytes: int


def describe_plan(plan: Instance, graph: Graph) -> PlanInfo:
    image, records = plan.linked.image, plan.manifest.steps
    numbers = {record.row: number for number, record in enumerate(records)}

    def target(row: int) -> int | None:
        is_jump = image.rows[row]["action"] in (table.JUMP, table.JUMP_UNLESS)
        return numbers.get(int(image.rows[row]["target"]), len(records)) if is_jump else None

    steps = [
        StepInfo(
            kind,
            layers,
            [graph.operators[at].name for at in layers if graph.operators],
            reads,
            writes,
            target(row),
            half,
        )
        for kind, layers, row, reads, writes, half in records
    ]
    regions = plan.manifest.regions
    buffers = [
        BufferInfo(regions[region].space.value, regions[region].name, offset, nbytes)
        for region, offset, nbytes in image.buffers.tolist()
    ]
    return PlanInfo(steps, buffers, len(image.code))


def half_format(plan: Instance) -> str | None:
    """What its products' factors are rounded to. None if they all keep float32."""
    return next((step.half for step in plan.manifest.steps if step.half), None)

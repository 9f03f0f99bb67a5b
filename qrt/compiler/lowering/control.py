"""Loops, branches and calls as jumps around their bodies' own steps, and variables as state."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from qrt.backend_cpu.control import flow, resources
from qrt.bundle.spaces import Space
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import BOOL, I32, I64
from qrt.compiler.kernels import checks
from qrt.compiler.kernels.copy import Copy
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.recorder import Loop
from qrt.compiler.lowering.rules import Declined, lowers, require
from qrt.compiler.memory.views import View
from qrt.compiler.steps import Jump, Label
from qrt.errors import ModelError
from qrt.graph import Tensor, extents
from qrt.graph.extents import Condition
from qrt.graph.state import FixedVariable


@lowers(flow.call, live=True)
def _call(lower: Lowering, params: flow.Callees, *operands: View) -> list[View]:
    return _one_of(lower, params, None, operands)


@lowers(flow.branch, live=True)
def _branch(lower: Lowering, params: flow.Callees, selector: View, *operands: View) -> list[View]:
    require(extents.same(selector.size, 1))
    return _one_of(lower, params, selector, operands)


def _one_of(
    lower: Lowering, params: flow.Callees, selector: View | None, operands: Sequence[View]
) -> list[View]:
    """The last body is the one for any other value of the selector."""
    _require_plain_values(params, operands, lower.outputs)
    results, end = [lower.new(x.dtype, x.shape) for x in lower.outputs], Label()
    for number, body in enumerate(params.bodies):
        following = Label()
        with lower.block():
            if selector and number + 1 < len(params.bodies):
                is_chosen = lower.map(
                    lambda k, x, n=number: x.astype(I32).equals(n), BOOL, selector
                )
                lower.add(Jump(following, unless=is_chosen))
            _transfer(lower, lower.add_graph(body, operands), results)
        if number + 1 < len(params.bodies):
            lower.add(Jump(end))
            lower.add(following)
    lower.add(end)
    return results


@lowers(flow.loop, live=True)
def _loop(lower: Lowering, params: flow.Callees, *operands: View) -> list[View]:
    _require_plain_values(params, operands, lower.outputs)
    (condition, body), changing = params.bodies, params.changing
    variables = list(operands)
    for at in changing:
        variables[at] = lower.new(operands[at].dtype, lower.outputs[at].shape)
    carried = [variables[at] for at in changing]
    top, end = Label(), Label()
    counters = View.named(Space.EXTERNAL, f"loop {len(lower.loops)}", I64, (2,))
    free = flow.free_iterations([extents.capacities(x.shape) for x in operands])
    lower.loops.append(Loop(lower.subject, top, end, counters.buffer, free))

    _transfer(lower, [operands[at] for at in changing], carried)
    # No copy writes a variable that starts empty, and its memory must be live from here on.
    empty = [variables[at] for at in changing if not operands[at].capacity]
    lower.routine(checks.enter_loop, [], [counters, *empty])
    lower.add(top)
    with lower.block():
        (flag,) = lower.add_graph(condition, variables)
        assert flag
        lower.add(Jump(end, unless=lower.plain(flag)))
        following = lower.add_graph(body, variables)
        _transfer(lower, [following[at] for at in changing], carried)
        lower.routine(checks.count, [], [counters.narrow(0, 1, 1)])
    lower.add(Jump(top))
    lower.add(end)
    return variables


def _require_plain_values(
    params: flow.Callees, operands: Sequence[View], outputs: Sequence[Tensor]
) -> None:
    """Strings and handles can only pass as constants."""
    require(params.bodies)
    require(all(x.is_constant or not x.dtype.hasobject for x in operands))
    require(all(x.data is not None or not x.dtype.hasobject for x in outputs))
    require(not any(x.buffer.is_state for x in operands))


def _transfer(lower: Lowering, values: Sequence[View | None], targets: Sequence[View]) -> None:
    """Assign all at once, since a value may lie in another's target. Most copies will coalesce."""
    stored = {}
    guards: list[Condition] = []
    for value, target in zip(values, targets):
        if value is None:
            raise Declined
        for size, own in zip(value.shape, target.shape):
            if not extents.same(size, own):
                stored[extents.as_variable(own)] = size
                fits = size <= extents.capacity(own)
                require(fits is not False)
                if isinstance(fits, Condition):
                    guards.append(replace(fits, is_capacity=True))
    lower.guard(guards)
    copies = [lower.like(value, target) for value, target in zip(values, targets) if value]
    lower.store_extents(stored)
    for copy, target in zip(copies, targets):
        if target.capacity:
            lower.add(Copy(copy, target))


@lowers(resources.read_fixed_variable)
def _read(lower: Lowering, variable: FixedVariable) -> View:
    value = lower.state(variable.value)
    if not variable.starts_assigned:
        problem = (
            resources.UNASSIGNED.format(variable.value.name).replace("{", "{{").replace("}", "}}")
        )
        check = functools.partial(_require_assigned, lower.fault(ModelError, problem))
        lower.routine(check, [lower.state(variable.is_assigned)], [lower.status])
    return lower.like(value, value)


def _require_assigned(fault: checks.Fault, k: Kernel, is_assigned: View, status: View) -> None:
    for _ in k.share(1, cycles=1):
        fault.report(k, ~k.at(is_assigned).load())


@lowers(resources.assign_fixed_variable, live=True)
def _assign(lower: Lowering, variable: FixedVariable, x: View) -> list[View]:
    lower.store_state(replace(x, shape=variable.value.shape), lower.state(variable.value))
    if not variable.starts_assigned:
        lower.fill(lower.state(variable.is_assigned), True)
    return []

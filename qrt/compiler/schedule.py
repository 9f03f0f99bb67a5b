"""From configured graphs to one list of steps: native Ops where the JIT has a rule, else NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from qrt.backend_cpu.layer import Layer
from qrt.bundle.spaces import Space
from qrt.compiler.lowering import Lowering, lower_layer
from qrt.compiler.memory.views import Buffer, View
from qrt.compiler.steps import NumpyStep
from qrt.compiler.targets import Isa
from qrt.graph import OMITTED, Tensor, extents
from qrt.graph.extents import Extent, Size, Variable
from qrt.numerics import HALF
from qrt.planning.configure import Call, Configuration, ConfiguredGraph
from qrt.planning.constant_channels import (
    seems_to_have_constant_channels,
    without_constant_channels,
)
from qrt.planning.front_end import past_the_front_end

_BYTES_PER_WORD = 4


class Schedule(NamedTuple):
    inputs: list[View | None]
    outputs: list[View | None]
    lowering: Lowering  # with the steps, and their faults and loops

    @property
    def returned(self) -> list[Buffer]:
        return [view.buffer for view in self.outputs if view]


def schedule(configuration: Configuration, isa: Isa | None) -> Schedule:
    """Without an instruction set nothing is lowered, and every View stays as NumPy reads it."""
    if isa and (pruned := _pruned(configuration, isa)) is not configuration:
        scheduled = _Scheduler(pruned, isa).schedule()
        # A NumPy step runs the Layer that the file has, with all its channels.
        if not any(isinstance(step, NumpyStep) for step in scheduled.lowering.steps):
            return scheduled
    return _Scheduler(configuration, isa).schedule()


def _pruned(configuration: Configuration, isa: Isa) -> Configuration:
    """The search reads every weight, which a first run should wait for only if it pays."""
    multiple = max(isa.lanes, _BYTES_PER_WORD)
    if isa.prefers_size or seems_to_have_constant_channels(configuration, multiple):
        return without_constant_channels(configuration, multiple)
    return configuration


class _Scheduler:
    def __init__(self, configuration: Configuration, isa: Isa | None) -> None:
        self._variables, self._tracer = configuration.context.state.tensors, configuration.tracer
        self._configuration, self._is_native = configuration, isa is not None
        self.lowering = Lowering(isa or Isa(), self._add_graph)
        self._views: dict[Tensor, View | None] = {}

    def schedule(self) -> Schedule:
        main, returned = self._configuration.main, self._configuration.request.outputs
        inputs = [self._input(main.tensors[at], n) for n, at in enumerate(main.graph.inputs)]
        self._add_calls(main)
        outputs = [self._for_numpy(main, at) for at in returned]
        self.lowering.extents.size = self._tracer.slots
        return Schedule(inputs, outputs, self.lowering)

    def _input(self, tensor: Tensor, position: int) -> View | None:
        view = View.named(Space.EXTERNAL, f"input {position}", tensor.dtype, tensor.shape)
        self._views[tensor] = None if tensor.dtype.hasobject else view
        return self._views[tensor]

    def _add_graph(
        self, callee: ConfiguredGraph, operands: Sequence[View | None]
    ) -> list[View | None]:
        """Add the steps of a called graph, and give its outputs."""
        self._views.update(zip((callee.tensors[at] for at in callee.graph.inputs), operands))
        with self.lowering.calling():
            self._add_calls(callee)
        return [self._view(callee, at) for at in callee.graph.outputs]

    def _add_calls(self, configured: ConfiguredGraph) -> None:
        lowering, dot = self.lowering, self.lowering.isa.half_dot
        wants_half = self._configuration.request.precision == HALF
        in_half = past_the_front_end(configured) if dot and wants_half else set()
        for call in configured.calls:
            lowering.begin(call.index, call.subject, is_live=call.is_live)
            lowering.half = dot.half if dot and call.number in in_half else None
            self._read_variables(call.sizes)
            lowering.guard(call.guards)
            if not (self._is_native and call.layer and self._lower(configured, call, call.layer)):
                self._add_numpy_step(configured, call)

    def _read_variables(self, sizes: Sequence[Size]) -> None:
        """Those that come from tensors are stored just before their first use."""
        reads = {}
        for variable in extents.variables(sizes):
            if (
                variable in self._tracer.sources
                and variable not in self.lowering.reusable.variables
            ):
                tensor, index = self._tracer.sources[variable]
                view = self._views[tensor]
                assert view
                reads[variable] = self.lowering.reshape(view, -1).narrow(0, index, 1)
        self.lowering.store_extents(reads)

    def _lower(self, configured: ConfiguredGraph, call: Call, layer: Layer) -> bool:
        if layer.shapes is None or any(call.tensors[at].is_variable for at in call.results):
            return False
        operands = [self._view(configured, at) for at in call.operands]
        given = [None if at == OMITTED else call.tensors[at] for at in call.operands]
        if any(x and x.data is None and view is None for x, view in zip(given, operands)):
            return False
        outputs = [call.tensors[at] for at in call.results]
        results = lower_layer(self.lowering, layer, operands, outputs)
        self._views.update((x, view) for x, view in zip(outputs, results or ()) if x.data is None)
        return results is not None

    def _add_numpy_step(self, configured: ConfiguredGraph, call: Call) -> None:
        operands = [
            None
            if at == OMITTED or _is_constant(call.tensors[at])
            else self._for_numpy(configured, at)
            for at in call.numpy_operands
        ]
        results = [
            view and self._with_slots(view)[0]
            for view in (self._new(configured, at) for at in call.results)
        ]
        step = NumpyStep(call.number, operands, results, operators=[self.lowering.operator])
        self.lowering.steps.append(step)

    def _new(self, configured: ConfiguredGraph, at: int) -> View | None:
        tensor = configured.tensors[at]
        if at in self._variables[configured.index]:
            return self._view(configured, at)
        has_view = at not in configured.dynamic and not tensor.dtype.hasobject
        view = View.new(tensor.dtype, tensor.shape) if has_view and tensor.data is None else None
        if tensor.data is None:
            self._views[tensor] = view
        return view

    def _view(self, configured: ConfiguredGraph, at: int) -> View | None:
        if at == OMITTED or at in configured.dynamic:
            return None
        tensor, variables = configured.tensors[at], self._variables[configured.index]
        if at in variables:
            return self.lowering.state(variables[at])
        if self._views.get(tensor) is None and tensor.data is not None:
            self._views[tensor] = View.of(tensor.data)
        return self._views.get(tensor)

    def _for_numpy(self, configured: ConfiguredGraph, at: int) -> View | None:
        """Row-major, with its own sign, and with each live extent in a slot of its own."""
        view = self._view(configured, at)
        if view is None or view.dtype.hasobject:
            return None
        view, formulas = self._with_slots(self.lowering.plain(view))
        self.lowering.store_extents(formulas)
        return view

    def _with_slots(self, view: View) -> tuple[View, dict[Variable, Size]]:
        """With a new variable for each size that is a formula, since Python reads only slots."""
        shape = list(view.shape)
        formulas: dict[Variable, Size] = {}
        for axis, size in enumerate(shape):
            if isinstance(size, Extent) and extents.as_variable(size) is None:
                shape[axis] = self._tracer.variable(*extents.bounds(size))
                formulas[extents.variables([shape[axis]])[0]] = size
        return replace(view, shape=tuple(shape)), formulas


def _is_constant(tensor: Tensor) -> bool:
    return tensor.data is not None and not tensor.is_variable

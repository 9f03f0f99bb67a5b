"""Configure a graph's operators for given input shapes, and fold what is constant."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qrt import on_demand
from qrt.backend_cpu.layer import (
    NARROW,
    Context,
    Environment,
    Layer,
    NeedsData,
    Node,
    Planning,
    Recipe,
    Role,
)
from qrt.backend_cpu.registry import registration
from qrt.bundle.request import Bucket, Request, Varying
from qrt.errors import Error, InputError, LimitError, ModelError
from qrt.format.tensors import check_size
from qrt.graph import OMITTED, Graph, Model, Operator, Shape, Tensor, extents
from qrt.graph.extents import Condition, Size, Undecided
from qrt.graph.passes.feedback import feed_back
from qrt.graph.passes.inlining import inline_composites
from qrt.graph.passes.origins import origin
from qrt.graph.state import StateArray, state_layout
from qrt.limits import limits, out_of_memory
from qrt.numerics import profile_named
from qrt.planning.budget import Budget, check_result
from qrt.planning.tracing import Tracer

if TYPE_CHECKING:
    from qrt.backend_cpu.nn import narrow
    from qrt.graph.passes import cache_layout, trimming, widening
    from qrt.planning import narrow_weights
else:
    narrow = on_demand.Module("qrt.backend_cpu.nn.narrow")
    cache_layout = on_demand.Module("qrt.graph.passes.cache_layout")
    trimming = on_demand.Module("qrt.graph.passes.trimming")
    widening = on_demand.Module("qrt.graph.passes.widening")
    narrow_weights = on_demand.Module("qrt.planning.narrow_weights")


@dataclass(frozen=True, eq=False)
class Call:
    """An operator that is left to run. It has no Layer if one can only be made during a run."""

    number: int  # among all the Calls of a plan, those of called graphs included
    index: int  # of the file's operator whose work it does
    operator: Operator
    layer: Layer | None
    tensors: Sequence[Tensor]  # of its graph
    guards: Sequence[Condition] = ()  # what its Layer takes for granted
    sizes: Sequence[Size] = ()  # the live extents that it took from its operands' values
    is_live: bool = False  # its Layer holds live extents, so NumPy needs one for each run's shapes

    @property
    def operands(self) -> tuple[int, ...]:
        """The tensors that it reads."""
        inputs = self.operator.inputs
        if self.layer is None:
            return inputs
        return tuple(inputs[at] if at < len(inputs) else OMITTED for at in self.layer.operands)

    @property
    def numpy_operands(self) -> tuple[int, ...]:
        return self.operator.inputs if self.is_live else self.operands

    @property
    def results(self) -> tuple[int, ...]:
        return self.operator.outputs

    def subject(self) -> str:
        """How an error names it."""
        inputs = ", ".join(str(self.tensors[at]) for at in self.operator.inputs if at != OMITTED)
        return f"operator {self.index}, {self.operator.name}({inputs})"


@dataclass(frozen=True, eq=False)
class ConfiguredGraph:
    index: int
    graph: Graph  # after its passes
    tensors: Sequence[Tensor]  # with this plan's shapes, and `data` where they folded
    dynamic: frozenset[int]  # tensors whose shapes only a run settles, and have no capacity
    calls: Sequence[Call]

    @property
    def outputs(self) -> list[Tensor] | None:
        """None unless each has a shape or a capacity."""
        outputs = self.graph.outputs
        return [self.tensors[at] for at in outputs] if self.dynamic.isdisjoint(outputs) else None


class Configuration(NamedTuple):
    """The graph of one plan, with all that it calls. It holds no state, so any run may use it."""

    request: Request
    context: Context
    main: ConfiguredGraph
    calls: Sequence[Call]
    tracer: Tracer


def configure(model: Model, request: Request, prefers_size: bool = False) -> Configuration:
    """With `prefers_size`, as on a microcontroller, even a small model's weights stay narrow."""
    graph, keys, fed_back = model.graphs[request.graph], request.key_axis, []
    for variable, input, output in request.feedback:
        tensor = graph.tensors[input]
        tensor = keys.stored(output, widening.widened(tensor)) if keys else tensor
        fed_back.append(StateArray(variable, tensor.shape, tensor.dtype))
    layout = state_layout(model, request.resized, fed_back)
    context = Context(model, profile_named(request.numerics), layout)
    planner = _Planner(context, request.capacity_scale, prefers_size, widens=keys is not None)
    graph = planner.after_passes(request.graph, request.outputs)
    if keys:
        outputs = (*request.outputs, *(pair.output for pair in request.feedback))
        graph = cache_layout.lay_out_caches(replace(graph, outputs=outputs), keys)
        graph = trimming.trim_attention(graph, keys)
    graph = feed_back(graph, request.feedback) if request.feedback else graph
    main = planner.configure_entry(request.graph, graph, request.shapes)
    return Configuration(request, context, main, planner.calls, planner.tracer)


def configure_graph(
    context: Context, graph: Graph, shapes: Sequence[Shape], index: int = 0
) -> ConfiguredGraph:
    """With no passes and no live extents. It stands in for the model's graph of that index."""
    return _Planner(context, 0).configure_entry(index, graph, tuple(shapes))


def _has_narrow_weights(graph: Graph) -> bool:
    """Whether floats come of constants of 16 bits or fewer, as in no float or integer model."""
    tensors = graph.tensors
    stored = {at for at, x in enumerate(tensors) if x.has_data and x.dtype.itemsize <= 2}
    readers = (op for op in graph.operators if not stored.isdisjoint(op.inputs))
    return any(tensors[at].type == "float32" for op in readers for at in op.outputs)


class _Planner:
    """The `Planning` that the Nodes of one plan see."""

    def __init__(
        self,
        context: Context,
        capacity_scale: int,
        prefers_size: bool = False,
        widens: bool = False,
    ) -> None:
        self.context, self.tracer = context, Tracer(capacity_scale)
        self._prefers_size, self._widens = prefers_size, widens
        self.calls: list[Call] = []
        self._graphs: dict[int, Graph] = {}
        self._operators = 0

    def configure_entry(self, index: int, graph: Graph, shapes: Bucket) -> ConfiguredGraph:
        if len(shapes) != len(graph.inputs):
            raise ModelError(f"graph {index} takes {len(graph.inputs)} inputs, not {len(shapes)}")
        varying = sorted({size for shape in shapes for size in shape if isinstance(size, Varying)})
        live: dict[object, Size] = {
            size: self.tracer.variable(1, size.capacity) for size in varying
        }
        inputs = [
            replace(
                graph.tensors[at], shape=tuple(live.get(size, size) for size in shape), data=None
            )
            for at, shape in zip(graph.inputs, shapes)
        ]
        return self._configure(index, graph, inputs)

    def configure(self, graph: int, operands: Sequence[Tensor]) -> ConfiguredGraph | None:
        callee = self.after_passes(graph)
        inputs = [
            replace(callee.tensors[at], shape=operand.shape, data=operand.data)
            for at, operand in zip(callee.inputs, operands)
        ]
        for operand, own in zip(operands, inputs):
            self.tracer.pass_on(operand, own)
        # A graph that cannot take these operands is only at fault if a run enters it.
        with contextlib.suppress(ModelError, InputError):
            return self._configure(graph, callee, inputs)
        return None

    def values(self, tensor: Tensor) -> Sequence[Size]:
        return self.tracer.use(tensor)

    def last_value(self, tensor: Tensor) -> Size:
        return self.tracer.last_value(tensor)

    def variable(self, low: int, high: int) -> Size:
        return self.tracer.variable(low, high)

    def guess_capacity(self, least: int) -> int:
        return self.tracer.guess_capacity(least)

    def after_passes(self, index: int, returned: Sequence[int] = ()) -> Graph:
        if index not in self._graphs:
            model = self.context.model
            graph = inline_composites(model, model.graphs[index])
            if self._widens:
                graph = widening.widen_float16(graph)
            if _has_narrow_weights(graph):
                graph = narrow_weights.keep_narrow(model, graph, returned, self._prefers_size)
            self._graphs[index] = graph
        return self._graphs[index]

    def _configure(self, number: int, graph: Graph, inputs: Sequence[Tensor]) -> ConfiguredGraph:
        self._operators += len(graph.operators)
        limits.check("operators", self._operators, "the graph, with all that it calls,")
        tensors = list(graph.tensors)
        for at, array in self.context.state.tensors[number].items():
            tensors[at] = replace(tensors[at], shape=array.shape)
        for at, tensor in zip(graph.inputs, inputs):
            check_size(extents.capacities(tensor.shape), tensor.dtype)
            tensors[at] = tensor
        given = [*inputs, *(x for x in graph.tensors if x.has_data or x.is_variable)]
        reads = (op.outputs for op in graph.operators if op.name == "READ_VARIABLE")
        budget = Budget([*given, *(tensors[at] for outputs in reads for at in outputs)])
        indices = {op: at for at, op in enumerate(self.context.model.graphs[number].operators)}
        dynamic: set[int] = set()
        calls = []
        for operator in graph.operators:
            call = Call(-1, indices.get(origin(operator), 0), operator, None, tensors)
            with blaming(call):
                if dynamic.isdisjoint(operator.inputs):
                    call = self._with_layer(call)
                if not self._settle_results(call, tensors, budget):
                    continue
            call = replace(call, number=len(self.calls))
            calls.append(call)
            self.calls.append(call)
            if call.layer is None or call.layer.shapes is None:
                dynamic.update(at for at in call.results if tensors[at].data is None)
        return ConfiguredGraph(number, graph, tensors, frozenset(dynamic), calls)

    def _with_layer(self, call: Call) -> Call:
        """The same Call, if only a run can configure it."""
        inputs = [call.tensors[at] for at in call.operator.inputs if at != OMITTED]
        has_live_input = any(extents.is_live(x.shape) for x in inputs)
        with extents.recording_guards() as guards, self.tracer.recording_uses() as sizes:
            try:
                layer = configure_operator(call.operator, call.tensors, self.context, self)
            except (NeedsData, Undecided):
                return call
            except (Error, TypeError) as error:
                # It may rest on a guess, or the rule may need ints. A run's own shapes will tell.
                if (has_live_input or sizes) and not isinstance(error, LimitError):
                    return call
                raise
        has_live_result = any(map(extents.is_live, layer.shapes or ()))
        is_live = has_live_input or has_live_result or bool(sizes)
        return replace(call, layer=layer, guards=guards, sizes=sizes, is_live=is_live)

    def _settle_results(self, call: Call, tensors: list[Tensor], budget: Budget) -> bool:
        """Give the results their shapes, and any values that are known. False if it folded."""
        if (layer := call.layer) is None:
            return True
        folds = not call.is_live and _has_constant_operands(call, layer)
        budget.spend(layer, [tensors[at] for at in call.results], folds=folds)
        known = dict(layer.known_results)
        if folds:
            operands = [None if at == OMITTED else tensors[at].data for at in call.operands]
            known = dict(enumerate(run_layer(call, layer, operands)))
        for at, shape in zip(call.results, layer.shapes or ()):
            sizes = tuple(size if isinstance(size, extents.Extent) else int(size) for size in shape)
            tensors[at] = replace(tensors[at], shape=sizes, data=None)
        if not folds and layer.shapes:
            read = [tensors[at] for at in call.operands if at != OMITTED]
            traced = self.tracer.trace(layer, read, [tensors[at] for at in call.results])
            if not call.guards:
                known |= traced
                folds = len(traced) == len(call.results)
        for position, value in known.items():
            at = call.results[position]
            tensors[at] = replace(tensors[at], shape=value.shape, data=value)
        return not folds


def configure_operator(
    operator: Operator,
    tensors: Sequence[Tensor] | Mapping[int, Tensor],
    context: Context,
    planning: Planning | None = None,
) -> Layer:
    node = Node(
        operator,
        tuple(None if at == OMITTED else tensors[at] for at in operator.inputs),
        tuple(tensors[at] for at in operator.outputs),
        tuple(tensors[at] for at in operator.intermediates),
        context,
        planning,
    )
    known = registration(operator.name)
    assert known, "unsupported operators are refused on loading"
    with np.errstate(all="ignore"):
        if isinstance(operator.options.get(NARROW), Recipe):
            layer = narrow.narrow_layer(node, known.configure)
        else:
            layer = known.configure(node)
    if layer.shapes is not None and len(layer.shapes) != len(operator.outputs):
        raise ModelError(f"it has {len(operator.outputs)} outputs, not {len(layer.shapes)}")
    return layer


def run_layer(
    call: Call,
    layer: Layer,
    operands: Sequence[np.ndarray | None],
    environment: Environment | None = None,
) -> list[np.ndarray]:
    """Run a Layer, and hold its results to the types that the file promises."""
    results = layer.run(*operands, environment=environment)
    if len(results) != len(call.results):
        raise ModelError(f"it has {len(call.results)} outputs, not {len(results)}")
    for tensor, result in zip((call.tensors[at] for at in call.results), results):
        if result.dtype != tensor.dtype:
            raise ModelError(f"it gives {result.dtype}, but its output is {tensor.type}")
        if layer.shapes is None:
            check_result(result.shape, tensor)
    return results


@contextlib.contextmanager
def blaming(call: Call) -> Iterator[None]:
    """Add the operator and its inputs to the message of any error."""
    try:
        yield
    except (Error, MemoryError) as error:
        raise blamed(error, call) from error


def blamed(error: Error | MemoryError, call: Call) -> Error:
    cause = out_of_memory(error) if isinstance(error, MemoryError) else error
    return type(cause)(f"{call.subject()}: {cause}")


def _has_constant_operands(call: Call, layer: Layer) -> bool:
    operands = (call.tensors[at] for at in call.operands if at != OMITTED)
    if layer.role is Role.STATEFUL or any(call.tensors[at].is_variable for at in call.results):
        return False
    return all(tensor.data is not None and not tensor.is_variable for tensor in operands)

"""Configure a graph's operators for given input shapes, and fold what is constant."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qrt.backend_cpu.layer import Context, Layer, NeedsData, Node, Role
from qrt.backend_cpu.registry import registration
from qrt.errors import Error, ModelError
from qrt.format.tensors import check_size
from qrt.graph import OMITTED, Graph, Operator, Shape, Tensor
from qrt.limits import out_of_memory
from qrt.runtime.budget import Budget, check_result


@dataclass(frozen=True, eq=False)
class Call:
    """An operator that is left to run. It has no Layer if one can only be made during a run."""

    index: int
    operator: Operator
    layer: Layer | None

    @property
    def operands(self) -> tuple[int, ...]:
        """The tensors that it reads."""
        inputs = self.operator.inputs
        if self.layer is None:
            return inputs
        return tuple(inputs[at] if at < len(inputs) else OMITTED for at in self.layer.operands)

    @property
    def results(self) -> tuple[int, ...]:
        return self.operator.outputs


@dataclass(frozen=True, eq=False)
class ConfiguredGraph:
    graph: Graph
    tensors: Sequence[Tensor]  # with this plan's shapes, and `data` where they folded
    dynamic: frozenset[int]  # the tensors whose shapes only a run settles
    calls: Sequence[Call]


def configure_graph(graph: Graph, shapes: Mapping[int, Shape], context: Context) -> ConfiguredGraph:
    """`shapes` has the shape of each input, and of any state that differs from the file's."""
    tensors = list(graph.tensors)
    for index, shape in shapes.items():
        check_size(shape, tensors[index].dtype)
        tensors[index] = replace(tensors[index], shape=tuple(shape), data=None)
    budget = Budget(
        x for at, x in enumerate(tensors) if at in shapes or x.data is not None or x.is_variable
    )
    dynamic: set[int] = set()
    calls = []
    for index, operator in enumerate(graph.operators):
        with blaming(index, operator, tensors):
            layer = None
            if dynamic.isdisjoint(operator.inputs):
                with contextlib.suppress(NeedsData):
                    layer = configure_operator(operator, tensors, context)
            call = Call(index, operator, layer)
            folds = layer is not None and _is_constant(call, layer, tensors)
            if layer:
                budget.spend(layer, [tensors[at] for at in call.results], folds=folds)
            if layer and folds:
                operands = [None if at == OMITTED else tensors[at].data for at in call.operands]
                for at, value in zip(call.results, run_layer(call, layer, operands, tensors)):
                    tensors[at] = replace(tensors[at], shape=value.shape, data=value)
                continue
            calls.append(call)
            if layer is None or layer.shapes is None:
                dynamic.update(call.results)
            else:
                for at, shape in zip(call.results, layer.shapes):
                    tensors[at] = replace(tensors[at], shape=tuple(map(int, shape)), data=None)
    return ConfiguredGraph(graph, tensors, frozenset(dynamic), calls)


def configure_operator(
    operator: Operator, tensors: Sequence[Tensor] | Mapping[int, Tensor], context: Context
) -> Layer:
    node = Node(
        operator,
        tuple(None if at == OMITTED else tensors[at] for at in operator.inputs),
        tuple(tensors[at] for at in operator.outputs),
        tuple(tensors[at] for at in operator.intermediates),
        context,
    )
    known = registration(operator.name)
    assert known, "unsupported operators are refused on loading"
    with np.errstate(all="ignore"):
        layer = known.configure(node)
    if layer.shapes is not None and len(layer.shapes) != len(operator.outputs):
        raise ModelError(f"it has {len(operator.outputs)} outputs, not {len(layer.shapes)}")
    return layer


def run_layer(
    call: Call, layer: Layer, operands: Sequence[np.ndarray | None], tensors: Sequence[Tensor]
) -> list[np.ndarray]:
    """Run a Layer, and hold its results to the types that the file promises."""
    results = layer.run(*operands)
    if len(results) != len(call.results):
        raise ModelError(f"it has {len(call.results)} outputs, not {len(results)}")
    for at, result in zip(call.results, results):
        if result.dtype != tensors[at].dtype:
            raise ModelError(f"it gives {result.dtype}, but its output is {tensors[at].type}")
        if layer.shapes is None:
            check_result(result.shape, tensors[at])
    return results


@contextlib.contextmanager
def blaming(index: int, operator: Operator, tensors: Sequence[Tensor]) -> Iterator[None]:
    """Add the operator and its inputs to the message of any error."""
    try:
        yield
    except (Error, MemoryError) as error:
        raise blamed(error, index, operator, tensors) from error


def blamed(
    error: Error | MemoryError, index: int, operator: Operator, tensors: Sequence[Tensor]
) -> Error:
    cause = out_of_memory(error) if isinstance(error, MemoryError) else error
    inputs = ", ".join(str(tensors[at]) for at in operator.inputs if at != OMITTED)
    return type(cause)(f"operator {index}, {operator.name}({inputs}): {cause}")


def _is_constant(call: Call, layer: Layer, tensors: Sequence[Tensor]) -> bool:
    operands = (tensors[at] for at in call.operands if at != OMITTED)
    if layer.role is Role.STATEFUL or any(tensors[at].is_variable for at in call.results):
        return False
    return all(tensor.data is not None and not tensor.is_variable for tensor in operands)

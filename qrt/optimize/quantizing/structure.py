"""What a float graph's shape tells: its front end, its head, and whether it is a transformer.

A layer here is an operator with weights. Operators go by their indices.
"""

from __future__ import annotations

from collections.abc import Iterable, Set
from typing import NamedTuple

from qrt.backend_cpu.registry import MULTIPLYING, Trait, data_input, has_trait
from qrt.graph import Graph, Operator
from qrt.graph.builder import needed_operators
from qrt.graph.calls import called_graphs
from qrt.optimize.quantizing.kernels import computed_inputs, readers_of, real_inputs


class Section(NamedTuple):
    """One end of a network."""

    operators: set[int]  # between the layers and the model's inputs or outputs
    neighbours: set[int]  # the others that read from these, or that write for them
    border: set[int]  # the real tensors that pass between the two


def front_end(graph: Graph) -> Section:
    """What prepares the inputs for the first layers, such as a spectrogram or a normalization."""
    layers = layers_of(graph) - filter_banks(graph, Trait.COMPRESSES | Trait.NORMALIZES)
    if not layers:
        return Section(set(), set(), set())
    operators = _after(graph, graph.inputs) - layers - _after(graph, _outputs(graph, layers))
    tensors = {*graph.inputs, *_outputs(graph, operators)}
    neighbours, border = set(), set()
    for index, operator in enumerate(graph.operators):
        if index not in operators and (read := tensors & set(real_inputs(graph, operator))):
            neighbours.add(index)
            border |= read
    return Section(operators, neighbours, border)


def head(graph: Graph) -> Section:
    """What turns the last layers' results into the outputs, such as a detector's boxes."""
    layers = layers_of(graph)
    if not layers:
        return Section(set(), set(), set())
    earlier = _before(graph, (at for index in layers for at in graph.operators[index].inputs))
    last = _before(graph, graph.outputs) - earlier
    return Section(last - layers, last & layers, _outputs(graph, last & layers))


def filter_banks(graph: Graph, compressors: Trait, among: Set[int] | None = None) -> set[int]:
    """The products, such as a DFT or a mel matrix, that feed a compressor before any activation.

    A ReLU before a LOG is no activation: it keeps the energies from being negative. `among` has the
    operators whose weights look like banks. Without it, a layer must follow the compressor.
    """
    layers, kinds = layers_of(graph), Trait.CONVOLUTION | Trait.MATMUL
    candidates = layers if among is None else among
    products = {n for n in candidates if has_trait(graph.operators[n], kinds)}
    computing = products | _after(graph, _outputs(graph, products))
    activations = {n: _activation(graph.operators[n]) for n in computing}
    activating = {n for n, name in activations.items() if name}
    network = _after(graph, _outputs(graph, activating))
    past_curves = _after(
        graph, _outputs(graph, (n for n in activating if activations[n] != "RELU"))
    )
    compressed = [
        at
        for index, operator in enumerate(graph.operators)
        if has_trait(operator, compressors)
        if index not in (past_curves if operator.name == "LOG" else network)
        if among or not layers.isdisjoint(_after(graph, operator.outputs))
        for at in operator.inputs
    ]
    return products & _before(graph, compressed)


def is_transformer(graph: Graph) -> bool:
    """It has attention, and most of its weights are not those of convolutions."""
    convolutional = others = 0
    for operator in (graph.operators[index] for index in layers_of(graph)):
        size = sum(graph.tensors[at].size for at in _constants(graph, operator))
        if has_trait(operator, Trait.CONVOLUTION):
            convolutional += size
        else:
            others += size
    return others > convolutional and _has_attention(graph)


def selected_tensors(graph: Graph) -> set[int]:
    """Those that depend on picking the best few of many, as non-maximum suppression does."""
    picked = [at for op in graph.operators if has_trait(op, Trait.SELECTS) for at in op.outputs]
    return {*picked, *_outputs(graph, _after(graph, picked))}


def has_weights(graph: Graph, operator: Operator) -> bool:
    constants = _constants(graph, operator)
    if has_trait(operator, Trait.LOOKUP):
        return operator.inputs[data_input(operator)] in constants
    return has_trait(operator, MULTIPLYING) and bool(constants)


def passes_values_on(operator: Operator) -> bool:
    """Moved, added or scaled, but through no curve."""
    return has_trait(operator, Trait.SAME_SCALE | Trait.LINEAR)


def _has_attention(graph: Graph) -> bool:
    """A softmax's result multiplies a matrix that is computed too."""
    readers = readers_of(graph)
    weights = [op.outputs[0] for op in graph.operators if op.name == "SOFTMAX"]
    for at in weights:  # which grows meanwhile
        for reader in (graph.operators[index] for index in readers[at]):
            if has_trait(reader, Trait.MATMUL) and len(computed_inputs(graph, reader)) > 1:
                return True
            if passes_values_on(reader):
                weights += [output for output in reader.outputs if output not in weights]
    return False


def layers_of(graph: Graph) -> set[int]:
    """A loop or a branch counts as one."""
    return {
        index
        for index, operator in enumerate(graph.operators)
        if has_weights(graph, operator) or (operator.outputs and [*called_graphs(operator)])
    }


def _constants(graph: Graph, operator: Operator) -> list[int]:
    return [at for at in real_inputs(graph, operator) if graph.tensors[at].data is not None]


def _activation(operator: Operator) -> str | None:
    """The one that it is, or that is fused into it."""
    fused: str = operator.options.get("fused_activation_function", "NONE")
    if fused != "NONE":
        return fused
    return operator.name if has_trait(operator, Trait.ACTIVATION) else None


def _outputs(graph: Graph, operators: Iterable[int]) -> set[int]:
    return {at for index in operators for at in graph.operators[index].outputs}


def _after(graph: Graph, tensors: Iterable[int]) -> set[int]:
    """The operators that depend on any of the tensors."""
    reached, operators = set(tensors), set()
    for index, operator in enumerate(graph.operators):
        if not reached.isdisjoint(operator.inputs):
            operators.add(index)
            reached.update(operator.outputs)
    return operators


def _before(graph: Graph, tensors: Iterable[int]) -> set[int]:
    """The operators on which any of the tensors depends."""
    needed = set(needed_operators(graph.operators, tensors, effects=False))
    return {index for index, operator in enumerate(graph.operators) if operator in needed}

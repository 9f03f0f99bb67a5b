"""How a kernel that takes its state and gives the next one becomes a Layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qrt.backend_cpu.layer import Environment, Layer, Node, Role
from qrt.graph import Shape
from qrt.graph.passes.origins import origin
from qrt.graph.state import StateArray


@dataclass(frozen=True, eq=False)
class StepParams:
    pure: Layer  # (*state, x) -> (*results, *state)
    state: Sequence[StateArray]


def step(params: StepParams, x: np.ndarray, environment: Environment) -> list[np.ndarray]:
    state = [environment.arrays[array.name] for array in params.state]
    results = params.pure.run(*state, x)
    for array, value in zip(state, results[-len(state) :]):
        array[...] = value
    return results[: -len(state)]


def state_of(node: Node) -> Sequence[StateArray]:
    return node.context.state.signals[origin(node.operator)]


def require_channels(node: Node, outer: Shape) -> None:
    """Each place along the leading axes is a signal with a past of its own."""
    held = state_of(node)[0].shape[:-1]
    node.require(outer == held, f"it has state for {list(held)} signals, not {list(outer)}")


def with_state(node: Node, layer: Layer) -> Layer:
    """`layer` has the shapes of the operator's outputs, without those of the state."""
    state = state_of(node)
    pure = Layer(layer.kernel, [*(layer.shapes or ()), *(x.shape for x in state)], layer.params)
    return Layer(
        step, layer.shapes, StepParams(pure, state), role=Role.STATEFUL, takes_environment=True
    )

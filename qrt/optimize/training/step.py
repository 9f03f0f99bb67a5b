"""The graphs of a training step. They are the signatures of one model, and share its variables.

A batch goes through in micro-batches, whose gradients add up. Activations then stay in cache,
memory does not grow with the batch, and a batch of another size needs no new plan.

| Signature | Takes | Gives |
| --- | --- | --- |
| `backward` | features, targets, shares, is_first | loss, output; adds to `gradient` |
| `forward` | features, targets, shares | loss, output, the head's features |
| `update` | learning rate, the optimizer's corrections | the sum of the new weights' magnitudes |
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from qrt.graph import Graph, Model, Signature
from qrt.optimize.training.gradients import gradients
from qrt.optimize.training.losses import LOSSES, Loss
from qrt.optimize.training.network import Forward, Network, TrainablePart
from qrt.optimize.training.settings import Settings
from qrt.optimize.training.trace import BOOL, F32, Symbol, Trace, concatenate
from qrt.runtime.executor import Executor

_LARGEST_MICRO_BATCH = 32
_ACTIVATIONS_PER_WEIGHT = 4  # Each micro-batch packs the weights and adds up their gradients.
# Smaller ones count as zero. Weight decay leaves dead channels with weights near 1e-35, and a
# sample that is classified surely has such gradients.
_LEAST_WEIGHT = _LEAST_GRADIENT = 1e-15
_NEW_HEAD_SPEED = 10  # how much faster a new head learns than layers that were trained before
_PREFIX = "variable/"


@dataclass(frozen=True, eq=False)
class Result:
    """Of a batch."""

    loss: float
    outputs: np.ndarray  # [sample, position, class]
    head_features: np.ndarray | None = None


def _initial_variables(network: Network, settings: Settings) -> dict[str, np.ndarray]:
    weights = network.initial_weights()
    weights[np.abs(weights) < _LEAST_WEIGHT] = 0
    variables = {"weights": weights, "previous_weights": weights}
    variables |= dict.fromkeys(settings.update_rule.moments, np.zeros_like(weights))
    if settings.has_new_head:
        variables |= {"head_mean": np.zeros(network.head_depth, F32), "head_scale": np.ones(1, F32)}
    return variables


def _micro_batch(network: Network, part: TrainablePart, batch: int) -> int:
    """The fewest samples, up to a whole batch, that repay the work on the weights."""
    results = (part.tensors[at] for operator, _ in part.layers for at in operator.outputs)
    enough = _ACTIVATIONS_PER_WEIGHT * network.size / sum(tensor.size for tensor in results)
    most = min(2 ** max(math.ceil(math.log2(enough)), 0), _LARGEST_MICRO_BATCH)
    return math.ceil(batch / math.ceil(batch / most))


class TrainingStep:
    def __init__(
        self, network: Network, part: TrainablePart, settings: Settings, size: int
    ) -> None:
        """`size` is that of a micro-batch."""
        self._network, self._part, self._settings, self._samples = network, part, settings, size
        graphs = self._backward_graph(), self._forward_graph(), self._update_graph()
        signatures = {graph.name: Signature(at, {}, {}) for at, graph in enumerate(graphs)}
        model = Model(graphs, signatures, is_on_disk=network.model.is_on_disk)
        self._backward = Executor(model, threads=network.threads)
        self._forward = self._backward.with_signature("forward")
        self._update = self._backward.with_signature("update")

    def load(self, variables: Mapping[str, np.ndarray]) -> None:
        variables = {**variables, "gradient": np.zeros(self._network.size, F32)}
        self._backward.load_state({_PREFIX + name: value for name, value in variables.items()})

    def variables(self) -> dict[str, np.ndarray]:
        state = self._backward.save_state()
        del state[_PREFIX + "gradient"]
        return {name.removeprefix(_PREFIX): value for name, value in state.items()}

    def forward(
        self, features: Sequence[np.ndarray], targets: np.ndarray, sample_weights: ArrayLike = 1
    ) -> Result:
        batches = self._micro_batches(features, targets, sample_weights)
        return _joined([self._forward.run(*inputs) for inputs in batches], len(targets))

    def backward(
        self, features: Sequence[np.ndarray], targets: np.ndarray, sample_weights: ArrayLike
    ) -> Result:
        """Leaves the gradient of the mean loss for `update`."""
        runs = [
            self._backward.run(*inputs, np.array([at == 0]))
            for at, inputs in enumerate(self._micro_batches(features, targets, sample_weights))
        ]
        return _joined(runs, len(targets))

    def update(self, learning_rate: float, step: int) -> float:
        numbers = [learning_rate, *self._settings.update_rule.corrections(step)]
        return self._update.run(*np.array(numbers, F32)[:, None])[0].item()

    def _micro_batches(
        self, features: Sequence[np.ndarray], targets: np.ndarray, sample_weights: ArrayLike
    ) -> Iterator[list[np.ndarray]]:
        """The last is filled up with copies of a sample, whose share of the loss is zero."""
        count, positions, _ = targets.shape
        every_share = np.append(np.broadcast_to(sample_weights, count), 0) / (count * positions)
        for start in range(0, count, self._samples):
            wanted = np.arange(start, start + self._samples)
            shares = every_share.take(wanted, mode="clip").astype(F32)
            yield [*(array.take(wanted, 0, mode="clip") for array in (*features, targets)), shares]

    def _traced_loss(self, name: str) -> tuple[Forward, Loss, Symbol]:
        """The last is the micro-batch's part of the batch's mean loss."""
        network, part, trace = self._network, self._part, Trace(name, self._network.context)
        standardization = None
        if self._settings.has_new_head:
            mean = trace.read("head_mean", (network.head_depth,))
            standardization = mean, trace.read("head_scale", (1,))
        weights = trace.read("weights", (network.size,))
        forward = network.forward(part, self._samples, weights, standardization)
        rows = forward.output.reshape(-1, *(part.output.shape[-1:] or (1,)))
        shape = (self._samples, rows.shape[0] // self._samples, rows.shape[1])
        loss = LOSSES[self._settings.loss](rows, trace.input("targets", shape).reshape(*rows.shape))
        shares = trace.input("shares", shape[:1]).reshape(-1, 1)
        total = (loss.values.reshape(*shape[:2]) * shares).sum(0, 1)
        return forward._replace(output=rows.reshape(*shape)), loss, total

    def _forward_graph(self) -> Graph:
        forward, _, total = self._traced_loss("forward")
        rows = forward.head_features
        head_features = [rows.reshape(self._samples, -1)] if rows else []
        return total.trace.build(total, forward.output, *head_features)

    def _backward_graph(self) -> Graph:
        forward, loss, total = self._traced_loss("backward")
        trace = total.trace
        (diff,) = gradients(total, trace.constant(np.ones(total.shape, F32)), [loss.scores])
        diff = diff.flushed(_LEAST_GRADIENT)
        gradient = concatenate(gradients(loss.scores, diff, forward.parameters))
        is_first = trace.input("is_first", (1,), BOOL)
        so_far = is_first.select(0, trace.read("gradient", gradient.shape))
        trace.assign("gradient", so_far + gradient)
        return trace.build(total, forward.output)

    def _update_graph(self) -> Graph:
        network, optimizer = self._network, self._settings.update_rule
        trace, shape = Trace("update", network.context), (network.size,)
        rate = trace.input("learning_rate", (1,))
        corrections = [
            trace.input(f"correction{at}", (1,)) for at in range(len(optimizer.corrections(1)))
        ]
        weights, gradient = trace.read("weights", shape), trace.read("gradient", shape)
        change = optimizer.direction(weights, gradient, *corrections) * rate
        if self._settings.has_new_head and not network.trains_the_head_only:
            first = network.size - self._part.output.shape[-1] * (network.head_depth + 1)
            change = concatenate([change[:first], change[first:] * _NEW_HEAD_SPEED])
        updated = (weights - change).flushed(_LEAST_WEIGHT)
        trace.assign("previous_weights", weights)
        trace.assign("weights", updated)
        return trace.build(updated.apply("ABS").sum(0))


class TrainingSteps:
    """One for each trainable part and micro-batch. The variables move to the one that is used."""

    def __init__(self, network: Network, settings: Settings) -> None:
        self._network, self._settings = network, settings
        self._steps: dict[tuple[TrainablePart, int], TrainingStep] = {}
        self._current: TrainingStep | None = None
        self._initial = _initial_variables(network, settings)

    def select(self, part: TrainablePart, batch: int) -> TrainingStep:
        key = part, _micro_batch(self._network, part, batch)
        if key not in self._steps:
            self._steps[key] = TrainingStep(self._network, part, self._settings, key[1])
        step = self._steps[key]
        if step is not self._current:
            step.load(self.variables())
            self._current = step
        return step

    def variables(self) -> dict[str, np.ndarray]:
        return self._current.variables() if self._current else self._initial

    def assign(self, changed: Mapping[str, np.ndarray]) -> None:
        if self._current:
            self._current.load({**self._current.variables(), **changed})
        else:
            self._initial = {**self._initial, **changed}


def _joined(runs: Sequence[Sequence[np.ndarray]], count: int) -> Result:
    losses, *arrays = zip(*runs)
    loss = sum(loss.item() for loss in losses)
    return Result(loss, *(np.concatenate(parts)[:count] for parts in arrays))

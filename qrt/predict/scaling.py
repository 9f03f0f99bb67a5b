"""Choosing among the pixel scales that a model leaves open, by labelled data or by its twin.

`LoadedModel.ports` holds what the model itself tells, and `run.require_one_answer` stops where the
scales that are still left disagree.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from qrt.errors import Error
from qrt.io.datasets import Example, Label
from qrt.io.images import Layout, Normalization
from qrt.io.inputs import read_steps, rescaled
from qrt.io.pixel_scales import usual_scales
from qrt.io.samples import Sample
from qrt.predict.decoders.classes import class_outputs
from qrt.predict.first_layer import WEIGHTED, first_filters
from qrt.predict.job import Input
from qrt.predict.loaded import LoadedModel
from qrt.predict.run import ReportOptions, require_one_answer
from qrt.runtime.executor import Executor
from qrt.runtime.values import to_real

T = TypeVar("T")
AnyInput = TypeVar("AnyInput", bound=Input)
Reader = Callable[[Sequence[np.ndarray]], np.ndarray]  # from a run's inputs to one vector

_MOST_LABELLED, _MOST_UNLABELLED = 200, 16
_SIGNIFICANT = 2  # standard errors
_RIDGE = 0.1  # of the features' mean square


def require_agreement(
    model: LoadedModel, inputs: Sequence[Input], options: ReportOptions | None = None
) -> None:
    """Raises UnknownScale if the scales that are left give different answers for some inputs."""
    if any(port.rivals for port in model.ports):
        for one, sample in _pictures(model, _spread(inputs, _MOST_UNLABELLED)):
            require_one_answer(model, sample, options or ReportOptions(), one.name)


def with_twin(model: LoadedModel, twin: LoadedModel, order: Sequence[int]) -> LoadedModel:
    """Takes the scales of another form of the model, whose inputs are at `order` among its own."""
    scales = {
        at: tuple(x for x in port.scales if x in model.ports[at].scales) or port.scales
        for at, port in zip(order, twin.ports)
        if Layout.of(port.tensor) and not model.ports[at].scale.is_stated
    }
    return model.with_scales(scales)


def scaled_alike(models: Sequence[LoadedModel]) -> list[LoadedModel]:
    """Each whose scale is open takes that of a twin among the others, if it has one that knows."""
    knowing = [model for model in models if not any(port.rivals for port in model.ports)]
    scaled = []
    for model in models:
        twin = next((x for x in knowing if model not in knowing and _are_twins(model, x)), None)
        scaled.append(with_twin(model, twin, [0]) if twin else model)
    return scaled


def _are_twins(a: LoadedModel, b: LoadedModel) -> bool:
    """Whether two models of one input are forms of one network, by their first layers."""
    if [x.shape for x in a.inputs] != [x.shape for x in b.inputs] or len(a.inputs) != 1:
        return False
    first, second = (first_filters(x.graph, x.input_indices[0]) for x in (a, b))
    return first is not None and second is not None and first.is_like(second)


def narrowed_by_labels(
    model: LoadedModel, examples: Sequence[Example], classes: Mapping[Label, int] | None
) -> LoadedModel:
    """Without the scales that are clearly worse on labelled pictures, and with the best first.

    `classes` gives each label's number among the model's classes. It is None for new classes, and
    then a scale is as good as a linear head on the features that it gives.
    """
    port = model.ports[0]
    layout = Layout.of(port.tensor)
    if layout is None or port.scale.is_stated:
        return model
    # Labels can overrule the weights, but for that they must be the model's own.
    may_overrule = classes is not None and port.tensor.dtype.kind == "f"
    outsiders = [x for x in usual_scales(layout.channels) if may_overrule and x not in port.scales]
    scales = [*port.scales, *outsiders]
    if len(scales) == 1:
        return model
    read = _features(model) if classes is None else _probabilities(model)
    if read is None:
        return model
    labels, vectors = [], []
    for example, sample in _pictures(model, _spread(examples, _MOST_LABELLED)):
        labels.append(example.label)
        vectors.append([read(rescaled(sample, model.ports, {0: x})) for x in scales])
    if not labels or len({x.shape for row in vectors for x in row}) > 1:
        return model
    by_scale = np.nan_to_num(np.array(vectors, float)).swapaxes(0, 1)
    if classes is None:
        numbers = np.unique(list(map(str, labels)), return_inverse=True)[1]
        errors = [_held_out_errors(x, np.eye(numbers.max() + 1)[numbers]) for x in by_scale]
    else:
        numbers = np.array([classes[label] for label in labels])
        errors = [_brier_scores(x, numbers) for x in by_scale]
    chosen = _best(dict(zip(scales, errors)), port.scales, keep_order=classes is None)
    if chosen == [port.scale] and not port.rivals:
        return model
    origin = f"{len(labels)} labelled picture{'s' * (len(labels) > 1)}"
    is_proven = len(chosen) == 1
    named = tuple(replace(x, origin=origin, is_stated=is_proven) for x in chosen)
    return model.with_scales({0: named})


def _best(
    errors: Mapping[Normalization, np.ndarray], open_: Sequence[Normalization], *, keep_order: bool
) -> list[Normalization]:
    """Those that none clearly beats. A scale that is not open must clearly beat all that are."""
    ranked = sorted(errors, key=lambda scale: errors[scale].sum())
    left = [x for x in (errors if keep_order else ranked) if x in open_]
    if all(_clearly_beats(errors[ranked[0]], errors[x]) for x in left):
        return ranked[:1]
    best = next(errors[x] for x in ranked if x in open_)
    return [x for x in left if not _clearly_beats(best, errors[x])]


def _clearly_beats(errors: np.ndarray, others: np.ndarray) -> bool:
    """A paired test, which takes more than four samples to pass."""
    leads = others - errors
    return bool(leads.sum() > _SIGNIFICANT * np.linalg.norm(leads))


def _brier_scores(probabilities: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    right = probabilities[np.arange(len(numbers)), numbers]
    return np.square(probabilities).sum(axis=1) - 2 * right + 1


def _held_out_errors(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """1 for each sample that a ridge regression on all the others puts in a wrong class."""
    centred = features - features.mean(axis=0)
    gram = centred @ centred.T
    gram = gram / (gram.diagonal().mean() or 1) + 1  # the 1 stands for a bias
    inverse = np.linalg.inv(gram + _RIDGE * np.eye(len(gram)))
    predicted = targets - inverse @ targets / inverse.diagonal()[:, None]
    return (predicted.argmax(axis=1) != targets.argmax(axis=1)).astype(float)


def _probabilities(model: LoadedModel) -> Reader:
    shapes = [tensor.shape for tensor in model.outputs]
    at = next(iter(class_outputs(model.heads, shapes, any_vector=True)), 0)
    head = model.heads[at]

    def read(arrays: Sequence[np.ndarray]) -> np.ndarray:
        model.executor.reset_state()
        scores = model.executor.run(*arrays).real(at).astype(float).ravel()
        are_probabilities = head.operator in ("SOFTMAX", "LOGISTIC")
        if len(scores) == 1:
            scores = np.array([1 - scores[0] if are_probabilities else 0, scores[0]])
        if are_probabilities:
            return scores
        odds = np.exp(scores - scores.max())
        return odds / odds.sum()

    return read


def _features(model: LoadedModel) -> Reader | None:
    """What the last layer with weights is given, as a mean over any places in the picture."""
    graph = model.graph
    last = next((op for op in reversed(graph.operators) if op.name in WEIGHTED), None)
    if last is None or model.graph_index:
        return None
    cut = replace(graph, inputs=tuple(model.input_indices), outputs=last.inputs[:1])
    graphs = tuple(cut if x is graph else x for x in model.model.graphs)
    executor = Executor(replace(model.model, graphs=graphs, signatures={}), jit=model.options.jit)

    def read(arrays: Sequence[np.ndarray]) -> np.ndarray:
        executor.reset_state()
        real = to_real(executor.run(*arrays)[0], executor.outputs[0])
        return real.mean(axis=(0, 1, 2)) if real.ndim == 4 else real.ravel()

    return read


def _spread(items: Sequence[T], count: int) -> Sequence[T]:
    """From all parts of the data, which is often sorted by class."""
    return items if len(items) <= count else [items[n * len(items) // count] for n in range(count)]


def _pictures(model: LoadedModel, inputs: Sequence[AnyInput]) -> Iterator[tuple[AnyInput, Sample]]:
    """Those that are pictures and can be read. The command reports the others in their turn."""
    for one in inputs:
        try:
            sample = next(read_steps(model.ports, one.read(), lambda: model.has_state))
        except (Error, OSError):
            continue
        if sample.pixels:
            yield one, sample

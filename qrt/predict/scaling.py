"""Choosing among the pixel scales that a model leaves open, by labelled data or by its twin.

`LoadedModel.ports` holds what the model itself tells, and `run.require_one_answer` stops where the
scales that are still left disagree.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TypeVar

import numpy as np

from qrt.errors import Error
from qrt.io import picture_files, video
from qrt.io.examples import Example
from qrt.io.files import Row
from qrt.io.inputs import AnyFile, read_steps, rescaled
from qrt.io.picture_layout import Normalization, PictureLayout
from qrt.io.pixel_scales import names_of, usual_scales
from qrt.io.samples import Sample
from qrt.io.targets import Label
from qrt.predict.decoders.classes import class_outputs, class_scores
from qrt.predict.first_layer import WEIGHTED, first_filters
from qrt.predict.job import AnyInput, Input
from qrt.predict.loaded import LoadedModel
from qrt.predict.run import ReportOptions, require_one_answer
from qrt.runtime.executor import Executor

T = TypeVar("T")
Reader = Callable[[Sequence[np.ndarray]], np.ndarray]  # from a run's inputs to one vector

_LABELLED_ROUNDS = 25, 200  # pictures: a few rule out most scales
_MOST_UNLABELLED = 16
_MOST_FEATURES = 2048
_SIGNIFICANT = 2  # standard errors
_RIDGE = 0.1  # of the features' mean square


def require_agreement(
    model: LoadedModel, inputs: Sequence[Input], options: ReportOptions | None = None
) -> None:
    """Raises UnknownScale if the scales that are left give different answers for some inputs."""
    if any(port.rivals for port in model.ports):
        for one, sample in _pictures(model, spread(inputs, _MOST_UNLABELLED)):
            require_one_answer(model, sample, options or ReportOptions(), one.name)


def with_twin(model: LoadedModel, twin: LoadedModel, order: Sequence[int]) -> LoadedModel:
    """Takes the scales of another form of the model, whose inputs are at `order` among its own."""
    scales = {
        at: tuple(x for x in port.scales if x in model.ports[at].scales) or port.scales
        for at, port in zip(order, twin.ports)
        if PictureLayout.of(port.tensor) and not model.ports[at].scale.is_stated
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
    """Without the scales that are clearly worse on labelled pictures.

    `classes` gives each label's number among the model's classes. It is None for new classes, and
    then a scale is as good as a linear head on the features that it gives.
    """
    port = model.ports[0]
    layout = PictureLayout.of(port.tensor)
    if layout is None or port.scale.is_stated:
        return model
    # Labels can overrule the weights, but for that they must be the model's own.
    may_overrule = classes is not None and port.tensor.dtype.kind == "f"
    outsiders = [x for x in usual_scales(layout.channels) if may_overrule and x not in port.scales]
    if not port.rivals and not outsiders:
        return model
    read = head_features(model) if classes is None else _probabilities(model)
    left, count = list(port.scales), 0
    for most in _LABELLED_ROUNDS:
        if read is None or len(left + outsiders) == 1 or count == len(examples):
            break
        tried = left + outsiders
        read_well, vectors = _readings(model, spread(examples, most), tried, read)
        if not read_well:
            break
        if classes is None:
            trials = [_new_head(x, read_well) for x in vectors]
        else:
            trials = [_own_head(x, [classes[one.label] for one in read_well]) for x in vectors]
        if not any(trial.beats_guessing for trial in trials):
            break  # wrong labels would favour the scale that gives the flattest scores
        left, outsiders, count = _survivors(dict(zip(tried, trials)), left), [], len(read_well)
    if not count or (left == [port.scale] and not port.rivals):
        return model
    return _with_scales_left(model, left, count)


def narrowed_by_errors(
    model: LoadedModel, errors_of: Callable[[LoadedModel], np.ndarray]
) -> LoadedModel:
    """Likewise, by any measure that gives an error for each labelled picture."""
    port = model.ports[0]
    if not port.rivals:
        return model
    trials = {x: Trial(errors_of(model.with_scales({0: (x,)}))) for x in port.scales}
    count = len(trials[port.scale].errors)
    if not count or any(len(trial.errors) != count for trial in trials.values()):
        return model
    left = sorted(_survivors(trials, port.scales), key=lambda scale: trials[scale].errors.sum())
    return _with_scales_left(model, left, count)


def _with_scales_left(model: LoadedModel, left: Sequence[Normalization], count: int) -> LoadedModel:
    origin = f"{count} labelled picture{'s' * (count > 1)}"
    if len(left) > 1:
        origin += f", which leave {names_of(left[1:])} open"
    named = tuple(replace(x, origin=origin, is_stated=len(left) == 1) for x in left)
    return model.with_scales({0: named})


@dataclass(frozen=True, eq=False)
class Trial:
    """How one scale does on the labelled samples."""

    errors: np.ndarray  # for each picture
    right: int = 0  # how many get their own class, if the model has it
    beats_guessing: bool = True

    def clearly_beats(self, other: Trial) -> bool:
        """A paired test, which takes more than four pictures to pass."""
        leads = other.errors - self.errors
        is_significant = leads.sum() > _SIGNIFICANT * np.linalg.norm(leads)
        return bool(is_significant and self.right >= other.right)


def _survivors(
    trials: Mapping[Normalization, Trial], left: Sequence[Normalization]
) -> list[Normalization]:
    """Of those left, all that none clearly beats. An outsider must clearly beat them all."""
    ranked = sorted(trials, key=lambda scale: trials[scale].errors.sum())
    if all(trials[ranked[0]].clearly_beats(trials[scale]) for scale in left):
        return ranked[:1]
    best = next(trials[scale] for scale in ranked if scale in left)
    survivors = [scale for scale in left if not best.clearly_beats(trials[scale])]
    return sorted(survivors, key=lambda scale: -trials[scale].right)


def _own_head(probabilities: np.ndarray, numbers: Sequence[int]) -> Trial:
    """By Brier's score, which tells scales apart on fewer pictures than accuracy does."""
    truths = np.arange(probabilities.shape[1]) == np.array(numbers)[:, None]
    errors = np.square(probabilities - truths).sum(axis=1)
    right = int(np.sum(probabilities.argmax(axis=1) == numbers))
    return Trial(errors, right, right > 0 and errors.mean() < 1 - 1 / probabilities.shape[1])


def _new_head(features: np.ndarray, examples: Sequence[Example]) -> Trial:
    """For each picture, the error of a ridge regression on all the others: 1 for a wrong class."""
    if examples[0].values:
        values = np.array([example.values for example in examples])
        targets = (values - values.mean(0)) / np.where(values.std(0), values.std(0), 1)
        return Trial(np.square(left_out_predictions(features, targets) - targets).mean(1))
    numbers = np.unique([str(example.label) for example in examples], return_inverse=True)[1]
    predicted = left_out_predictions(features, np.eye(numbers.max() + 1)[numbers])
    return Trial((predicted.argmax(axis=1) != numbers).astype(float))


def left_out_predictions(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """For each row, that of a ridge regression on all the other rows."""
    centred = features - features.mean(axis=0)
    gram = centred @ centred.T
    gram = gram / (gram.diagonal().mean() or 1) + 1  # the 1 stands for a bias
    inverse = np.linalg.inv(gram + _RIDGE * np.eye(len(gram)))
    return targets - inverse @ targets / inverse.diagonal()[:, None]


def _readings(
    model: LoadedModel, examples: Sequence[Example], scales: Sequence[Normalization], read: Reader
) -> tuple[list[Example], Iterable[np.ndarray]]:
    """The examples whose pictures run, and for each scale in turn [pictures, values]."""
    read_well, rows = [], []
    for example, sample in _pictures(model, examples):
        with contextlib.suppress(Error):  # which the command reports in its turn
            rows.append([read(rescaled(sample, model.ports, {0: scale})) for scale in scales])
            read_well.append(example)
    if len({vector.shape for row in rows for vector in row}) != 1:
        return [], []
    return read_well, (
        np.nan_to_num(np.array(x, float), copy=False, posinf=0, neginf=0) for x in zip(*rows)
    )


def _probabilities(model: LoadedModel) -> Reader:
    shapes = [tensor.shape for tensor in model.outputs]
    at = next(iter(class_outputs(model.heads, shapes, any_vector=True)), 0)
    head = model.heads[at]

    def read(arrays: Sequence[np.ndarray]) -> np.ndarray:
        model.executor.reset_state()
        scores = model.executor.run(*arrays).real(at).astype(float).ravel()
        if len(scores) == 1 or head.operator in ("SOFTMAX", "LOGISTIC"):
            return class_scores(head, scores)
        odds = np.exp(scores - scores.max())
        return odds / odds.sum()

    return read


def head_features(model: LoadedModel) -> Reader | None:
    """What the last layer with weights is given, as a mean over any places in the picture."""
    last = next((op for op in reversed(model.graph.operators) if op.name in WEIGHTED), None)
    if last is None:
        return None
    executor = Executor(model.model, outputs=last.inputs[:1], **asdict(model.options))

    def read(arrays: Sequence[np.ndarray]) -> np.ndarray:
        executor.reset_state()
        real = executor.run(*arrays).real()
        vector = real.mean(axis=(0, 1, 2)) if real.ndim == 4 else real.ravel()
        return vector[:: math.ceil(len(vector) / _MOST_FEATURES) or 1].copy()

    return read


def spread(items: Sequence[T], count: int) -> Sequence[T]:
    """From all parts of the data, which is often sorted by class."""
    return items if len(items) <= count else [items[n * len(items) // count] for n in range(count)]


def _pictures(model: LoadedModel, inputs: Sequence[AnyInput]) -> Iterator[tuple[AnyInput, Sample]]:
    """Those that are pictures and can be read. The command reports the others in their turn."""
    for one in inputs:
        try:
            files = one.read()
            if not any(_may_be_picture(file) for _, file in files):
                continue  # an array may be too large to read whole
            sample = next(read_steps(model.ports, files))
        except (Error, OSError):
            continue
        if sample.pixels:
            yield one, sample


def _may_be_picture(file: AnyFile) -> bool:
    is_picture = file.path.suffix.lower() in picture_files.FORMATS
    return isinstance(file, Row) or is_picture or video.is_video(file.path)

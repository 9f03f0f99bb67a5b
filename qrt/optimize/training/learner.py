"""The state of a training run, which `qrt.Trainer` and `qrt train` both drive."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qrt.errors import Error, InputError, UnsupportedError
from qrt.format.metadata import LearningTask, Preprocessing
from qrt.format.writer.destination import Destination
from qrt.format.writer.metadata import MetadataEditor
from qrt.graph import Model
from qrt.optimize.training.anatomy import Anatomy
from qrt.optimize.training.checkpoint import Checkpoint
from qrt.optimize.training.head import find_attachment, with_new_head
from qrt.optimize.training.inputs import Inputs, as_samples, as_targets
from qrt.optimize.training.losses import CROSSENTROPY, SQUARED_ERROR
from qrt.optimize.training.network import Network, TrainablePart
from qrt.optimize.training.parameters import find_parameters
from qrt.optimize.training.probe import probe, with_probed_shapes
from qrt.optimize.training.settings import Settings, number
from qrt.optimize.training.signatures import with_first_output, without_outdated_signatures
from qrt.optimize.training.step import Result, TrainingStep, TrainingSteps
from qrt.predict.heads import Head, producer
from qrt.tokenizing.files import TokenizerFile

_LARGEST = 1e30  # Sums saturate at the largest float32, so anything beyond this counts as infinite.
# Adam moves each weight by about the learning rate, and a logit by up to that times the sum of the
# features' magnitudes. A new head's features are scaled to this sum, unless they are very few.
_FEATURE_SUM, _LARGEST_SPREAD = 128, 2
_CALIBRATION_ROWS = 512  # the latest features, which set the range of a quantized head's logits

WEIGHT_ARRAYS = ("weights", "head_mean", "head_scale", "calibration")
"""Those of a snapshot's arrays that `save` reads, where it has them."""


class Diverged(Error, FloatingPointError):
    """The loss or the weights are no longer finite."""


class BadSample(InputError):
    """The model cannot run on it."""


@dataclass(frozen=True)
class Metrics:
    """Means over the samples. The accuracy is how often output and target name the same class."""

    loss: float
    accuracy: float


@dataclass(frozen=True, eq=False)
class Features:
    """A batch as the frozen layers leave it."""

    part: TrainablePart  # that takes them
    arrays: Sequence[np.ndarray]

    def __len__(self) -> int:
        return len(self.arrays[0])


class Learner:
    def __init__(
        self,
        model: Model,
        settings: Settings,
        learning_rate: float | None,
        threads: int | None,
        output: int = 0,
        anatomy: Anatomy | None = None,
        trains_scaling: bool = True,
    ) -> None:
        """The loss is taken from the `output` at that position, unless an `anatomy` is given."""
        rate = settings.default_learning_rate if learning_rate is None else learning_rate
        self.learning_rate = number("learning_rate", rate)
        self._source, self._settings, labels = model, settings, settings.labels
        model = with_first_output(model, anatomy.output if anatomy else output)
        probed = probe(model)
        if anatomy is None:
            new_head = find_attachment(probed) if labels else None
            anatomy = Anatomy(output, new_head, trains_scaling=trains_scaling)
        self._anatomy = anatomy
        model = with_probed_shapes(model, probed)
        if anatomy.new_head:
            model = with_new_head(model, probed, anatomy.new_head, len(labels), settings.task)
        layers = settings.trainable
        if not anatomy.trains_scaling:  # Counted layers start at the first one's weights.
            count = len(find_parameters(model.graphs[0], None, anatomy.trains_front_end).layers)
            layers = min(layers or count, count)
        network = Network(model, layers, threads, anatomy.trains_front_end)
        self.network, self._steps = network, TrainingSteps(network, settings)
        self._updates = self._largest_batch = 0
        self._calibration = np.zeros((0, network.head_depth if network.head else 0), np.float32)

    def features(self, x: Inputs) -> Features:
        return self._features(as_samples(x, self.network.inputs, self.network.signatures))

    def checked_features(self, runs: Iterable[list[np.ndarray]]) -> Iterator[Features]:
        """Of each of an example's runs. With state they are a stream, whose last run counts."""
        for at, arrays in enumerate(runs):
            if self.network.has_state and at > 0 and not self.network.trains_the_head_only:
                raise UnsupportedError(
                    "a model that keeps state from one frame to the next trains only its head on "
                    "samples of several frames: leave out --trainable"
                )
            features = self._checked_features(arrays, keep_state=at > 0)
            if not self.network.has_state:
                yield features
        if self.network.has_state:
            yield features

    def forward(
        self,
        features: Features,
        targets: ArrayLike,
        sample_weights: ArrayLike = 1,
        *,
        strict: bool = False,
    ) -> Result:
        """If `strict`, a loss that is not finite has the consequences that it has in `learn`."""
        wanted = self._targets(features, targets)
        step = self._steps.select(features.part, self._largest_batch or len(features))
        result = step.forward(features.arrays, wanted, sample_weights)
        if strict:
            self._require_finite(result, step, features, wanted)
        return result

    def evaluate(self, features: Features, targets: ArrayLike) -> Metrics:
        return self._metrics(self.forward(features, targets), self._targets(features, targets))

    @property
    def task(self) -> LearningTask:
        return self._settings.task

    def answers(self, outputs: np.ndarray) -> np.ndarray:
        """For each row of the output's values: its class, its labels, or its quantities."""
        return _answers(self.task, outputs, self._threshold)

    def set_bias(self, bias: np.ndarray) -> None:
        """Of a new head, before it learns."""
        weights = self._steps.variables()["weights"].copy()
        weights[-len(bias) :] = bias
        self._steps.assign({"weights": weights, "previous_weights": weights})

    def learn(
        self, features: Features, targets: ArrayLike, sample_weights: ArrayLike = 1
    ) -> Metrics:
        """One update. The metrics are from before it."""
        wanted, is_first = self._targets(features, targets), not self._largest_batch
        step = self._steps.select(features.part, max(self._largest_batch, len(features)))
        if is_first and self._settings.has_new_head:
            self._standardize(step.forward(features.arrays, wanted))
        result = step.backward(features.arrays, wanted, sample_weights)
        self._require_finite(result, step, features, wanted)
        self._updates += 1
        self._largest_batch = max(self._largest_batch, len(features))
        if not _is_finite(step.update(self.learning_rate, self._updates)):
            self._undo_update()
            raise self._diverged("the weights are not finite after an update, so it is undone")
        if self.network.is_quantized:
            rows = features.arrays[0].reshape(-1, self.network.head_depth)
            self._calibration = np.concatenate([self._calibration, rows])[-_CALIBRATION_ROWS:]
        return self._metrics(result, wanted)

    def snapshot(self) -> Checkpoint:
        progress = {"updates": self._updates, "largest_batch": self._largest_batch}
        header = {"trainer": self._identity, "learning_rate": self.learning_rate, **progress}
        header["anatomy"] = asdict(self._anatomy)
        return Checkpoint(header, self._steps.variables() | {"calibration": self._calibration})

    def matching(self, checkpoint: Checkpoint) -> Learner:
        """The one that can `restore` it: this, or a new one that trains what the checkpoint did."""
        checkpoint.require("trainer", self._identity)
        anatomy, threads = Anatomy.recorded(checkpoint, self._source), self.network.threads
        if anatomy == self._anatomy:
            return self
        return Learner(self._source, self._settings, self.learning_rate, threads, anatomy=anatomy)

    def restore(self, checkpoint: Checkpoint) -> None:
        """All of it is checked before any of it is used."""
        header, arrays = checkpoint.header, checkpoint.arrays
        variables = self._steps.variables()
        for name, own in (variables | {"calibration": self._calibration}).items():
            array = arrays.get(name)
            if array is None or (array.dtype, array.shape[-1:]) != (own.dtype, own.shape[-1:]):
                raise InputError(f"it is damaged: its {name!r} does not fit the model")
        names = ("learning_rate", "updates", "largest_batch")
        self.learning_rate, *counts = (number(name, header.get(name)) for name in names)
        self._updates, self._largest_batch = map(int, counts)
        self._calibration = arrays["calibration"]
        self._steps.assign({name: arrays[name] for name in variables})

    def save(
        self,
        destination: Destination,
        arrays: Mapping[str, np.ndarray],
        preprocessing: Mapping[int, Preprocessing],
        class_names: Sequence[str] = (),
        tokenizer: TokenizerFile | None = None,
        target_scale: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> list[str]:
        """The model with a snapshot's weights. Returns the keys of the signatures that it lost.

        `class_names` are for a head that was kept, and has none. `target_scale` has the means and
        the deviations of the quantities that a new head learned in standard form.
        """
        weights, labels = arrays["weights"].copy(), self._settings.labels
        if labels:  # The standardization of the features goes into the head.
            classes, depth = len(labels), self.network.head_depth
            matrix = weights[-classes * (depth + 1) : -classes].reshape(classes, depth)
            matrix *= arrays["head_scale"]
            weights[-classes:] -= matrix.astype(np.float64) @ arrays["head_mean"]
            if target_scale:
                means, deviations = target_scale
                matrix *= deviations[:, None]
                weights[-classes:] = weights[-classes:] * deviations + means
        trained = self.network.with_weights(weights, arrays["calibration"])
        trained = without_outdated_signatures(trained, self._source)
        description = MetadataEditor(with_first_output(trained, self._anatomy.output))
        description.set_preprocessing(preprocessing)
        if tokenizer:
            description.set_tokenizer(*tokenizer.as_hub_file())
        description.drop_score_tuning()
        if labels:
            description.replace_outputs()
        if self.task != "classification":
            description.set_task(self.task, self._anatomy.output)
        if labels or class_names:
            description.set_labels(labels or class_names, self._anatomy.output)
        model, files = description.finished()
        destination.save(destination.content(destination.model_bytes(model, files)))
        return [key for key in self._source.signatures if key not in model.signatures]

    @functools.cached_property
    def _threshold(self) -> float:
        """Of a score that stands alone. Only cross-entropy trains one as a logit."""
        graph = self.network.model.graphs[0]
        output = Head(graph.tensors[graph.outputs[0]], *producer(graph, graph.outputs[0]))
        return 0 if output.gives_logits and self._settings.loss != SQUARED_ERROR else 0.5

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        return {"model": hashlib.sha256(self._source.content).hexdigest(), **vars(self._settings)}

    def _features(self, inputs: Sequence[np.ndarray], *, keep_state: bool = False) -> Features:
        part = self.network.part(tuple(array.shape[1:] for array in inputs))
        return Features(part, self.network.features(part, inputs, keep_state=keep_state))

    def _checked_features(self, arrays: list[np.ndarray], *, keep_state: bool) -> Features:
        """Finds beforehand what would otherwise stop a step, where no file is to blame any more."""
        network = self.network
        try:
            x = arrays[0] if len(arrays) == 1 else arrays
            inputs = as_samples(x, network.inputs, network.signatures)
            if len(inputs[0]) > 1:
                raise InputError(f"it holds {len(inputs[0])} samples: give each a file of its own")
            features = self._features(inputs, keep_state=keep_state)
            if any(array.dtype.kind in "iu" for array in features.arrays):  # such as tokens
                network.run_untrained(inputs)
        except UnsupportedError:
            raise
        except Error as error:
            raise BadSample(str(error)) from error
        reals = (array for array in features.arrays if array.dtype.kind == "f")
        if not all(_is_finite(np.abs(array).max(initial=0)) for array in reals):
            raise BadSample("its values overflow in the model: check their scale")
        return features

    def _targets(self, features: Features, targets: ArrayLike) -> np.ndarray:
        wanted = as_targets(targets, len(features), features.part.output.shape)
        is_binary = wanted.shape[-1] == 1 and self._settings.loss == CROSSENTROPY
        wrong = wanted[(wanted < 0) | (wanted > 1)]
        if self.task == "multilabel" and wrong.size:
            raise InputError(f"the target of each label is from 0 to 1, but one is {wrong[0]:g}")
        if is_binary and wrong.size:
            raise InputError(
                f"the model's one score tells class 1 from class 0, but a target is {wrong[0]:g}: "
                "use mean_squared_error for a quantity, or a new head for more classes"
            )
        return wanted

    def _metrics(self, result: Result, targets: np.ndarray) -> Metrics:
        is_right = self.answers(result.outputs) == _answers(self.task, targets, threshold=0.5)
        return Metrics(result.loss, float(is_right.mean()))

    def _standardize(self, first_batch: Result) -> None:
        """Centre and scale a new head's features, so that one learning rate suits all models."""
        rows = np.asarray(first_batch.head_features, np.float64)
        rows = rows.reshape(-1, self.network.head_depth)
        mean = rows.mean(0)
        # Samples that are all alike, or just one, say nothing about the spread.
        spread = float(np.std(rows - mean) or np.abs(rows).mean() or 1)
        if _is_finite(spread):
            scale = np.array([min(_FEATURE_SUM / len(mean), _LARGEST_SPREAD) / spread], np.float32)
            self._steps.assign({"head_mean": mean.astype(np.float32), "head_scale": scale})

    def _require_finite(
        self, result: Result, step: TrainingStep, features: Features, targets: np.ndarray
    ) -> None:
        """The weights from before the last update tell whether it or the batch is at fault."""
        if _is_finite(result.loss):
            return
        latest = self._undo_update()
        if _is_finite(step.forward(features.arrays, targets).loss):
            raise self._diverged("the loss is not finite, so the last update is undone")
        self._steps.assign(latest)
        raise Diverged("the loss is not finite on this batch: check the scale of its values")

    def _undo_update(self) -> dict[str, np.ndarray]:
        """Returns the variables as they were."""
        variables = self._steps.variables()
        self._steps.assign({"weights": variables["previous_weights"]})
        return variables

    def _diverged(self, what: str) -> Diverged:
        """The optimizer starts afresh, since its moments led there."""
        zeros = np.zeros(self.network.size, np.float32)
        self._steps.assign(dict.fromkeys(self._settings.update_rule.moments, zeros))
        self._updates = 0
        return Diverged(f"{what}: lower the learning rate from {self.learning_rate:g}")


def _is_finite(value: float) -> bool:
    return abs(value) < _LARGEST


def _answers(task: LearningTask, scores: np.ndarray, threshold: float) -> np.ndarray:
    """A label's score, or a single one for class 1, counts if it is above the threshold."""
    if task != "classification":
        return scores > threshold if task == "multilabel" else scores
    return scores.argmax(-1) if scores.shape[-1] > 1 else (scores[..., 0] > threshold).astype(int)

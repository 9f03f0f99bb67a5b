"""Run a model beside the float one, and compare each output as what it holds."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import zip_longest

import numpy as np

from qrt.errors import InputError
from qrt.io.samples import Sample
from qrt.optimize.quantizing.answers import Findings, tally_classes
from qrt.optimize.quantizing.deviation import FEW_CHANNELS
from qrt.optimize.quantizing.quality import CLASS_SCORES, SOFTMAXES, Kind, OutputQuality, Quality
from qrt.optimize.quantizing.samples import Arrays, Samples
from qrt.optimize.quantizing.structure import selected_tensors
from qrt.predict import decoders
from qrt.predict.decoders.base import Run
from qrt.predict.loaded import LoadedModel
from qrt.predict.predictions import Prediction
from qrt.predict.run import ReportOptions, box_threshold, picture_size
from qrt.runtime.executor import Executor

_PARTNER_THRESHOLD = 0.5  # as a share of the score from which a box counts
# In logarithms of probabilities. Classes that are closer may share one step of an int8 softmax.
_LEAST_SOFTMAX_LEAD = 0.2
_LEAST_PROBABILITY = 1e-9
_WINNER = 1.25  # a top logit stands out this many times as far as the largest of as many noises


class Judge:
    def __init__(
        self, model: LoadedModel, samples: Samples, executor: Executor | None = None
    ) -> None:
        """`executor` has the float model, if that is compiled already."""
        self._model, self.samples = model, samples
        self.executor = executor or samples.executor(model.model)
        self._threshold = box_threshold(model, ReportOptions())
        start = len(samples.spool)
        samples.spool.extend(map(list, samples.run(self.executor, "running the float model")))
        self._places = range(start, len(samples.spool))  # of those outputs
        first = self._decoded(next(iter(samples)), next(self._expected()))
        self._kinds = list(self._output_kinds(first[0] if first else Prediction()))

    @property
    def predicts_quantities(self) -> bool:
        return any(head.task == "regression" for head in self._model.heads)

    def on(self, samples: Samples) -> Judge:
        return Judge(self._model, samples, self.executor)

    def __call__(self, executor: Executor, *extra: np.ndarray) -> Quality:
        """`extra` are further inputs, the same for every sample."""
        outputs = [OutputQuality(x.name, kind) for x, kind in zip(self._model.outputs, self._kinds)]
        findings = Findings(self._threshold)
        runs = self.samples.run(executor, "checking", extra)
        for results, inputs, expected in zip(runs, self.samples, self._expected()):
            found = [results.real(position) for position in range(len(outputs))]
            for position, output in enumerate(outputs):
                self._compare(position, output, expected[position], found[position])
            if Kind.OBJECTS in self._kinds or Kind.MASK in self._kinds:
                decoded = self._decoded(inputs, expected), self._decoded(inputs, found)
                for pair in zip_longest(*decoded, fillvalue=Prediction()):
                    findings.add(*pair)
        return Quality(outputs, findings)

    def top_classes(self) -> set[int] | None:
        """Those that the float model gave, if its first output is one vector of class scores."""
        if self._kinds[0] not in CLASS_SCORES:
            return None
        classes = set()
        for scores, *_ in self._expected():
            if scores.size < 2 or scores.size != scores.shape[-1]:
                return None
            classes.add(int(scores.argmax()))
        return classes

    def _expected(self) -> Iterator[Arrays]:
        return (self.samples.spool[place] for place in self._places)

    def _decoded(self, inputs: Arrays, outputs: Arrays) -> list[Prediction]:
        model = self._model
        run = Run(
            model.heads,
            outputs,
            size=picture_size(model, Sample(inputs)),
            export=model.export,
            decoder=model.input_options.decoder,
            threshold=_PARTNER_THRESHOLD * self._threshold,
        )
        try:
            return decoders.decode(run)
        except InputError:  # Outputs that no decoder is sure of are judged as plain values.
            return []

    def _compare(
        self, position: int, output: OutputQuality, expected: np.ndarray, found: np.ndarray
    ) -> None:
        if expected.dtype.kind in "biu" and output.kind != Kind.SELECTION:
            is_alike = found.shape == expected.shape
            output.classes.add(np.full(expected.shape, is_alike and found == expected))
        if expected.dtype.kind != "f":
            return
        if self._is_selected[position]:
            # Whole numbers are classes or counts, whose size means nothing.
            if output.kind != Kind.OBJECTS and (expected != np.rint(expected)).any():
                output.deviation.add(*_in_order(expected, found))
            return
        output.deviation.add(expected, found)
        if expected.shape[-1:] > (1,) and output.kind != Kind.OBJECTS:
            least_lead = _LEAST_SOFTMAX_LEAD if output.kind in SOFTMAXES else 0
            if self._model.heads[position].operator == "SOFTMAX":
                expected = np.log(np.maximum(expected, _LEAST_PROBABILITY))
            tally_classes(output.classes, expected, found, least_lead)

    @cached_property
    def _is_selected(self) -> list[bool]:
        selected = selected_tensors(self._model.graph)
        return [at in selected for at in self._model.output_indices]

    def _output_kinds(self, prediction: Prediction) -> Iterator[Kind]:
        """A decoder does not say which outputs it read, so their shapes have to."""
        has_objects = prediction.boxes is not None or prediction.poses is not None
        outputs = next(self._expected())
        for position, (head, values) in enumerate(zip(self._model.heads, outputs)):
            is_selected = self._is_selected[position]
            if has_objects and (is_selected or values.ndim == 3 or len(outputs) == 1):
                yield Kind.OBJECTS
            elif prediction.mask is not None and set(prediction.mask.shape) <= set(values.shape):
                yield Kind.MASK
            elif is_selected:
                yield Kind.SELECTION
            elif values.dtype.kind != "f":
                yield Kind.INTEGERS
            elif head.operator == "SOFTMAX" and values.shape[-1:] <= (FEW_CHANNELS,):
                yield Kind.FEW_PROBABILITIES
            elif head.operator in ("SOFTMAX", "LOG_SOFTMAX"):
                yield Kind.SOFTMAX
            elif head.operator == "LOGISTIC":
                yield Kind.SIGMOID
            elif prediction.classes and self._are_logits(position):
                yield Kind.LOGITS
            elif prediction.classes and len(outputs) == 1 and values.size <= FEW_CHANNELS:
                yield Kind.FEW_LOGITS
            else:
                yield Kind.VALUES

    def _are_logits(self, position: int) -> bool:
        """The decoder ranks any vector from a picture, though it may be an embedding."""
        head = self._model.heads[position]
        size = next(self._expected())[position].size
        if size == head.label_count or size <= FEW_CHANNELS:
            return size == head.label_count
        vectors = (outputs[position] for outputs in self._expected())
        return head.gives_logits and _has_winners(vectors)


def _has_winners(vectors: Iterable[np.ndarray]) -> bool:
    """The largest of n normal values is about sqrt(2 ln n) deviations above their mean."""
    wins = [
        x.max() - x.mean() > _WINNER * math.sqrt(2 * math.log(x.size)) * x.std() for x in vectors
    ]
    return 2 * sum(wins) > len(wins)


def _in_order(expected: np.ndarray, found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values of both from the largest down, as far as both go."""
    count = min(expected.size, found.size) or expected.size
    first, second = (np.sort(values, axis=None)[::-1][:count] for values in (expected, found))
    return first, second

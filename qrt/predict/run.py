"""Runs of a model, from files to what they were found to be."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from qrt.errors import InputError
from qrt.graph import Tensor
from qrt.io.inputs import Files, read_steps, rescaled
from qrt.io.pixel_scales import flags_of, names_of
from qrt.io.samples import Sample, TextStep
from qrt.predict import decoders
from qrt.predict.agreement import Answer
from qrt.predict.decoders import fomo
from qrt.predict.decoders.base import DEFAULT_THRESHOLD, Run
from qrt.predict.heads import Head
from qrt.predict.loaded import LoadedModel
from qrt.predict.predictions import Labels, Prediction, Summary, summarize
from qrt.runtime.values import Outputs, to_real


class UnknownScale(InputError):
    """The pixel scales that a model leaves open give different answers."""


@dataclass(frozen=True)
class ReportOptions:
    labels: Labels | None = None  # in place of the model's own
    top: int | None = None  # given, it also says that the model is a classifier
    threshold: float | None = None
    all_values: bool = False
    saves_values: bool = False  # so that they are the answer too, beside what they are decoded to


@dataclass(frozen=True, eq=False)
class Result:
    sample: Sample
    outputs: list[np.ndarray]  # as the model stores them
    tensors: Sequence[Tensor]  # of the outputs
    predictions: list[Prediction]  # one for each sample of the batch, or none
    warnings: list[str]
    threshold: float
    all_values: bool

    @cached_property
    def summaries(self) -> list[Summary]:
        pairs = zip(self.tensors, self.outputs)
        return [summarize(tensor, array, all_values=self.all_values) for tensor, array in pairs]

    def answers(self, worded: Callable[[str], str] = str) -> list[Prediction]:
        """The predictions, with what is known of their run. There is always one."""
        sample = self.sample
        about: dict[str, Any] = {
            "outputs": Outputs(self.outputs, self.tensors),
            "notes": tuple(map(worded, sample.notes)),
            "warnings": tuple(map(worded, self.warnings)),
            "picture": sample.picture,
            "threshold": self.threshold,
        }
        if step := sample.step or sample.only_step:
            about |= {"step": step.step, "start": step.start, "end": step.end}
        return [replace(found, **about) for found in self.predictions or [Prediction()]]

    def record(self) -> dict[str, Any]:
        """What is worth keeping as JSON."""
        step = vars(self.sample.step) if self.sample.step else {}
        return {
            **{key: value for key, value in step.items() if value is not None},
            "predictions": list(map(_record_of, self.predictions)),
            "outputs": self.summaries,
            "notes": self.sample.notes,
            "warnings": self.warnings,
        }


def _record_of(prediction: Prediction) -> dict[str, Any]:
    lists = {kind: found for kind, found in vars(prediction).items() if isinstance(found, list)}
    if prediction.masks:
        lists["masks"] = [mask.record() for mask in prediction.masks]
    return lists


def run_steps(model: LoadedModel, files: Files) -> Iterator[tuple[Sample, list[np.ndarray]]]:
    """Each run's inputs and outputs. State starts afresh, and is kept from one step to the next."""
    for sample in _from_fresh_state(model, read_steps(model.ports, files)):
        yield sample, list(model.executor.run(*sample.arrays))


def _from_fresh_state(model: LoadedModel, samples: Iterable[Sample]) -> Iterator[Sample]:
    model.executor.reset_state()
    for sample in samples:
        if isinstance(sample.step, TextStep):
            model.executor.reset_state()
        yield sample


def run_files(model: LoadedModel, files: Files, options: ReportOptions) -> Iterator[Result]:
    """One result, or one for each window of a sound or frame of a sequence."""
    return run_samples(model, read_steps(model.ports, files), options)


def run_samples(
    model: LoadedModel, samples: Iterable[Sample], options: ReportOptions
) -> Iterator[Result]:
    """A result for each, as it is computed."""
    for number, sample in enumerate(_from_fresh_state(model, samples)):
        if number == 0 or not model.has_state:
            require_one_answer(model, sample, options)
        outputs = list(model.executor.run(*sample.arrays))
        answer = _answer(model, sample, outputs, options)
        warnings = [*model.warnings, *sample.warnings, *answer.run.warnings]
        found, threshold = list(answer.predictions), answer.run.threshold
        yield Result(sample, outputs, model.outputs, found, warnings, threshold, options.all_values)


def require_one_answer(
    model: LoadedModel, sample: Sample, options: ReportOptions, name: str = "this picture"
) -> None:
    """Runs a sample's pictures at each scale that is left, and leaves the model's state fresh."""
    open_ = {at: model.ports[at].scales for at in sample.pixels if model.ports[at].rivals}
    if not open_:
        return
    answers = {}
    for scale in next(iter(open_.values())):
        # One option sets the scale of all of a model's pictures.
        chosen = {at: scale for at, scales in open_.items() if scale in scales}
        arrays = rescaled(sample, model.ports, chosen)
        answers[scale] = _answer(model, sample, list(model.executor.run(*arrays)), options)
        model.executor.reset_state()
    first, *others = answers.values()
    needs_values = options.saves_values or options.all_values
    if not all(map(first.has_values_of if needs_values else first.agrees_with, others)):
        lines = (f"\n  {flags_of(scale)}\n      {answer}" for scale, answer in answers.items())
        raise UnknownScale(
            "the model does not say how its pixels are scaled, and that changes its "
            f"{'values' if needs_values else 'answer'} for {name}. "
            f"Add the option for the scale that it was trained with:{''.join(lines)}"
        )
    rivals = names_of(list(answers)[1:])
    sample.assume(f"the answer, though not its scores, is the same with {rivals}")


def _answer(
    model: LoadedModel, sample: Sample, outputs: Sequence[np.ndarray], options: ReportOptions
) -> Answer:
    run = Run(
        labelled(model.heads, options.labels),
        list(map(to_real, outputs, model.outputs)),
        size=picture_size(model, sample),
        channels_first=model.takes_channels_first,
        placement=sample.placement,
        export=model.export,
        is_fomo=model.is_fomo,
        decoder=model.input_options.decoder,
        top=options.top,
        threshold=box_threshold(model, options),
    )
    return Answer(run, decoders.decode(run))


def record_files(model: LoadedModel, files: Files, options: ReportOptions) -> dict[str, Any]:
    """The task of a job: the "lines" of one input, and what a Monitor tells of it."""
    from qrt.io.spool import Spool

    lines = Spool[dict[str, Any]]()
    for result in run_files(model, files, options):
        lines.append(result.record())
    return {"lines": lines, "assumptions": result.sample.assumptions, "warnings": result.warnings}


def labelled(heads: Sequence[Head], labels: Labels | None) -> Sequence[Head]:
    """With the user's labels, if there are any, in place of the model's."""
    return (
        heads if labels is None else [replace(x, labels=labels, owns_labels=False) for x in heads]
    )


def box_threshold(model: LoadedModel, options: ReportOptions) -> float:
    usual = fomo.THRESHOLD if model.is_fomo else DEFAULT_THRESHOLD
    choices = options.threshold, *(head.threshold for head in model.heads), usual
    return next(choice for choice in choices if choice is not None)


def picture_size(model: LoadedModel, sample: Sample) -> tuple[int, int] | None:
    """The height and width at which the model saw a picture, if it takes one."""
    for port, array in zip(model.ports, sample.arrays):
        layout = port.layout
        if layout and (sample.picture or array.ndim == 4):
            if layout.height and layout.width:
                return layout.height, layout.width
            height, width = array.shape[-2:] if layout.channels_first else array.shape[-3:-1]
            return height, width
    return None

"""How a data set's pictures and sounds are read for training, which the saved model then states."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import replace

from qrt.errors import InputError
from qrt.format.metadata import Preprocessing
from qrt.io.examples import Dataset, Example
from qrt.io.picture_layout import Normalization
from qrt.optimize.training.checkpoint import Checkpoint
from qrt.optimize.training.classes import Classes
from qrt.optimize.training.examples import read_example
from qrt.predict.job import Job, run_job
from qrt.predict.loaded import LoadedModel
from qrt.predict.scaling import narrowed_by_labels

_LONGEST_WINDOW = 4  # in median lengths, so that one long recording does not pad all the others


def with_pixel_scale(
    model: LoadedModel, dataset: Dataset, classes: Classes, earlier: Checkpoint | None
) -> LoadedModel:
    """With one scale. Whichever the data favours is the trained model's from then on."""
    recorded = earlier.header.get("pixel_scale") if earlier else None
    if recorded and not (model.input_options.mean or model.input_options.std):
        try:
            mean, std = (tuple(map(float, values)) for values in recorded)
        except (TypeError, ValueError) as error:
            raise InputError("the checkpoint is damaged: its pixel scale cannot be read") from error
        return model.with_scales({0: (Normalization(mean, std, "the checkpoint"),)})
    own_classes = None if classes.new_names or dataset.targets else classes.numbers
    return narrowed_by_labels(model, dataset.examples, own_classes).with_likeliest_scales()


def with_common_window(model: LoadedModel, examples: Sequence[Example]) -> LoadedModel:
    """For sounds of unequal lengths: most fit in one window, and the longest take several."""
    seconds = []
    for _, record in run_job(Job(model, read_example), examples):
        if "error" not in record and (used := record["preprocessing"].get(0)) and used.sample_rate:
            seconds += [max(run[0].shape) / used.sample_rate for run in record["runs"]]
    window = min(max(seconds), _LONGEST_WINDOW * statistics.median(seconds))
    return LoadedModel(model.model, model.options, replace(model.input_options, window=window))


def with_common_length(model: LoadedModel, examples: Sequence[Example]) -> LoadedModel:
    """For texts of unequal lengths: all are padded to the longest."""
    records = (record for _, record in run_job(Job(model, read_example), examples))
    length = max(x.size for record in records for run in record.get("runs", ()) for x in run)
    options = replace(model.input_options, tokenizer=model.tokenizer, padded_length=length)
    return LoadedModel(model.model, model.options, options)


def known_preprocessing(model: LoadedModel) -> dict[int, Preprocessing]:
    """What the options or the model's family say, which holds where the samples are arrays too.

    A new head takes away the signs of a family.
    """
    known = {}
    for at, port in enumerate(model.ports):
        if port.scales and (port.scale.is_stated or port.scale == model.convention(port.tensor)[0]):
            known[at] = Preprocessing(port.scale.mean, port.scale.std, port.fit)
        elif port.scales and (model.input_options.fit or port.fit != "stretch"):
            known[at] = Preprocessing(fit=port.fit)
    # A model that states a rate takes a waveform.
    if (rate := model.input_options.sample_rate) and not model.input_options.front_end:
        known[0] = Preprocessing(sample_rate=rate, window=model.input_options.window)
    return known

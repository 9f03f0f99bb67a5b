"""From the files or arrays that a user gives to `Samples`, one sample at a time."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from qrt.diagnose.samples import starts_with_a_length
from qrt.errors import Error, InputError, naming
from qrt.format.metadata import Preprocessing
from qrt.graph import Tensor
from qrt.graph.batches import is_for_one_sample, split
from qrt.io import text_tables
from qrt.io.arrays import fit_shape, fit_type
from qrt.io.batches import samples_in
from qrt.io.classes import class_numbers
from qrt.io.datasets import feature_rows, is_labelled, read_dataset
from qrt.io.detection import is_detection_data, read_detection_data
from qrt.io.examples import Dataset, IsText
from qrt.io.files import describe
from qrt.io.inputs import Files, read_steps
from qrt.io.picture_layout import Normalization
from qrt.io.samples import Port, TextStep
from qrt.io.sources import Source, find_sources, listed
from qrt.io.splits import training_folders
from qrt.io.spool import Spool
from qrt.io.targets import ANY_LABELS
from qrt.io.text_files import may_be_text
from qrt.optimize.quantizing.samples import Arrays, Progress, Samples
from qrt.predict.decoders.classes import class_count, class_outputs
from qrt.predict.detector_scoring import narrowed_by_objects
from qrt.predict.job import Input
from qrt.predict.loaded import LoadedModel
from qrt.predict.scaling import narrowed_by_labels, require_agreement, spread
from qrt.runtime.values import as_array

_MOST_COMPILED_SHAPES = 2  # compiling does not pay where the shapes keep changing
_MOST_ANNOTATED = 500  # pictures: a detector's data may have 100,000, and each is kept decoded


@dataclass
class Reading:
    """What reading the inputs found."""

    files: list[Path] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # why each could not be read
    notes: dict[str, None] = field(default_factory=dict)  # each once, in order
    warnings: dict[str, None] = field(default_factory=dict)
    pictured: dict[int, Normalization] = field(default_factory=dict)  # by an input's position
    learnt: dict[int, Preprocessing] = field(default_factory=dict)  # what the model did not say


def gather(model: LoadedModel, inputs: Any, reading: Reading, progress: Progress) -> Samples:
    """`inputs` is a list of paths, or the arrays of one batch, or an iterable of batches."""
    is_sequence = starts_with_a_length(model.model, model.graph_index)
    if _is_paths(inputs):
        batches = _from_files(model, inputs, reading, progress, is_sequence)
    else:
        batches = _from_arrays(model.inputs, inputs)
    spool, shapes = Spool[Arrays](), set()
    for batch in batches:
        for arrays in [batch] if is_sequence else split(batch, model.inputs):
            spool.append(arrays)
            shapes.add(tuple(array.shape for array in arrays))
    options = model.options
    if len(shapes) > _MOST_COMPILED_SHAPES:
        options = replace(options, jit=False)
    ranges = {at: scale.ends for at, scale in reading.pictured.items()}
    return Samples(spool, range(len(spool)), options, _is_stream(model), ranges, progress)


def text_paths(model: LoadedModel, inputs: Any, reading: Reading) -> list[Path]:
    """The files of `inputs` if all may be text, and otherwise none."""
    if not _is_paths(inputs) or any("=" in str(x) and not os.path.exists(x) for x in inputs):
        return []
    left_out: list[str] = []
    sources = find_sources(inputs, model.inputs[:1], left_out)
    paths = [path for source in sources for _, path in source.files]
    if not all(map(may_be_text, paths)):
        return []
    reading.files += paths
    reading.warnings |= dict.fromkeys(left_out)
    return paths


def _is_paths(inputs: Any) -> bool:
    is_list = isinstance(inputs, (list, tuple)) and len(inputs) > 0
    return is_list and all(isinstance(item, (str, os.PathLike)) for item in inputs)


def _from_files(
    model: LoadedModel,
    names: Sequence[str | Path],
    reading: Reading,
    progress: Progress,
    is_sequence: bool,
) -> Iterator[Arrays]:
    def apart(given: Input) -> Sequence[Input]:
        if is_sequence or not isinstance(given, Source):
            return [given]
        return samples_in(given, model.inputs)

    ports, inputs = _inputs(model, names, reading)
    if len(inputs) == 1:  # The bar counts files, or the samples of a lone one.
        inputs = apart(inputs[0])
    has_any, failure = False, None
    with progress(inputs, len(inputs), "reading") as tracked:
        # A file is opened when its turn comes, since there may be more than can be open at once.
        for one in (one for given in tracked for one in apart(given)):
            try:
                for batch in _batches(model, ports, one.read(), reading):
                    with naming(one.name):
                        yield _checked(batch, model.inputs)
                has_any = True
            except (Error, OSError) as error:
                reading.skipped.append(describe(error))
                failure = failure or error
    if failure and not has_any:
        raise failure


def _inputs(
    model: LoadedModel, names: Sequence[str | Path], reading: Reading
) -> tuple[Sequence[Port], Sequence[Input]]:
    """Labelled data is read as `qrt train` reads it, and anything else as `qrt run` does."""
    path = Path(names[0])
    if len(names) == 1 and model.ports[0].scales and is_detection_data(path):
        return _annotated_pictures(model, path, reading)
    with naming(path):
        is_dataset = len(names) == 1 and path.is_file() and is_labelled(path, len(model.inputs))
    is_text = model.text.takes if model.text else None
    if is_dataset or (len(names) == 1 and is_text and _is_table_with_splits(path, is_text)):
        dataset = read_dataset(path, "train", is_text, ANY_LABELS)
        reading.files += dataset.files
        reading.notes |= dict.fromkeys(dataset.notes)
        reading.warnings |= dict.fromkeys(dataset.warnings)
        model = _scaled_by_labels(model, dataset)
        require_agreement(model, dataset.examples)
        return model.ports, dataset.examples
    if len(names) == 1 and (rows := feature_rows(path, model.ports)):
        reading.files += rows.files
        reading.notes |= dict.fromkeys(rows.notes)
        return model.ports, rows.examples
    left_out: list[str] = []
    notes: list[str] = []
    names = [one for name in names for one in _for_training(name, notes)]
    reading.notes |= dict.fromkeys(notes)
    sources = model.find_sources(names, left_out)
    reading.warnings |= dict.fromkeys(left_out)
    reading.files += [path for source in sources for _, path in source.files]
    if len(names) == 1 and os.path.isdir(names[0]) and model.ports[0].rivals:
        with suppress(InputError):  # It need not have a folder for each class.
            model = _scaled_by_labels(model, read_dataset(Path(names[0]), split="train"))
    require_agreement(model, sources)
    # Only in labelled data is a row of uint8 a picture.
    return [replace(port, stored=True) for port in model.ports], sources


def _annotated_pictures(
    model: LoadedModel, path: Path, reading: Reading
) -> tuple[Sequence[Port], Sequence[Input]]:
    data = read_detection_data(path, "train")
    reading.files += [*data.files, *(picture.path for picture in data.pictures)]
    pictures = spread(data.pictures, _MOST_ANNOTATED)
    reading.notes |= dict.fromkeys(data.notes)
    if len(pictures) < len(data.pictures):
        reading.notes[f"{len(pictures)} of its {len(data.pictures)} pictures are used"] = None
    if model.is_detector and any(picture.objects for picture in pictures):
        model = narrowed_by_objects(model, pictures)
    require_agreement(model, pictures)
    return model.ports, pictures


def _is_table_with_splits(path: Path, is_text: IsText) -> bool:
    """Of texts. Any other table of them needs no labels, and serves whole."""
    with suppress(InputError):
        if text_tables.is_table(path) and is_text(path):
            dataset = read_dataset(path, "train", is_text, ANY_LABELS)
            return bool(dataset.validation or dataset.unused)
    return False


def _scaled_by_labels(model: LoadedModel, dataset: Dataset) -> LoadedModel:
    """Labels tell the pixel scale, if they are the model's own classes."""
    shapes = [tensor.shape for tensor in model.outputs]
    if dataset.targets:
        return model
    try:
        (at,) = class_outputs(model.heads, shapes, any_vector=True)
        numbers = class_numbers(dataset, model.labels, class_count(shapes[at]) or 0, [])
    except ValueError:  # There is no one output of scores, or the labels are other classes.
        return model
    return narrowed_by_labels(model, dataset.examples, numbers)


def _for_training(name: str | Path, notes: list[str]) -> Sequence[str | Path]:
    return training_folders(Path(name), notes) if os.path.isdir(name) else [name]


def _batches(
    model: LoadedModel, ports: Sequence[Port], files: Files, reading: Reading
) -> Iterator[Arrays]:
    for sample in read_steps(ports, files):
        reading.notes |= dict.fromkeys(sample.assumptions)
        reading.warnings |= dict.fromkeys(sample.warnings)
        reading.pictured |= {at: ports[at].scale for at in sample.pixels}
        preprocessing = sample.preprocessing.items()
        reading.learnt |= {at: x for at, x in preprocessing if _is_learnt(model, ports, at, x)}
        if not isinstance(sample.step, TextStep) or sample.step.text:
            yield sample.arrays


def _is_learnt(model: LoadedModel, ports: Sequence[Port], at: int, used: Preprocessing) -> bool:
    """Whether the user stated it or labels proved it. What was only inferred is no fact to save."""
    options = model.input_options
    if used.sample_rate:
        return bool(options.sample_rate)
    is_proven = ports[at].scale.is_stated and not model.ports[at].scale.is_stated
    return is_proven or bool(options.mean or options.std)


def _from_arrays(tensors: Sequence[Tensor], inputs: Any) -> Iterator[Arrays]:
    if isinstance(inputs, Mapping):
        inputs = [inputs]
    elif not isinstance(inputs, Iterable):
        raise InputError(f"the inputs must be paths or arrays, not {type(inputs).__name__}")
    for number, item in enumerate(inputs):
        with naming(f"sample {number}"):
            if isinstance(item, Mapping) and set(item) == {tensor.name for tensor in tensors}:
                values = [item[tensor.name] for tensor in tensors]
            else:
                is_list = isinstance(item, (list, tuple))
                is_one_for_each = is_list and (len(tensors) > 1 or len(item) == 1)
                values = item if is_one_for_each else [item]
            if len(values) != len(tensors) or any(isinstance(x, Mapping) for x in values):
                raise InputError(f"it needs an array for each input: {listed(tensors)}")
            batch = [fit_type(fit_shape(as_array(x, t), t), t) for x, t in zip(values, tensors)]
            yield _checked(batch, tensors)


def _checked(batch: Arrays, tensors: Sequence[Tensor]) -> Arrays:
    for array, tensor in zip(batch, tensors):
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise InputError(
                f"input {tensor.name!r} has a NaN or an infinity, which no scale holds"
            )
        if is_for_one_sample(tensor) and array.shape[:1] == (0,):
            raise InputError(f"input {tensor.name!r} has no samples")
    return batch


def _is_stream(model: LoadedModel) -> bool:
    """An operator that takes a whole sequence at once starts each from a fresh state."""
    graph = model.graph
    takes_sequences = any(
        graph.tensors[op.inputs[0]].shape[0 if op.options.get("time_major") else 1] > 1
        for op in graph.operators
        if "_SEQUENCE_" in op.name and len(graph.tensors[op.inputs[0]].shape) == 3
    )
    return model.has_state and not takes_sequences and not model.text

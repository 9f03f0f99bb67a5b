"""The Predictor: from pictures, videos, sounds and arrays to what a model finds in them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from qrt.errors import InputError
from qrt.format import file_of
from qrt.io.labels import LabelFile, read_labels
from qrt.io.samples import Port, Sample
from qrt.io.values import read_run, read_stream
from qrt.predict.decoders import DECODERS
from qrt.predict.keywords import check_choice, check_number, read_input_options
from qrt.predict.loaded import LoadedModel, ModelOptions
from qrt.predict.predictions import Labels, Prediction
from qrt.predict.run import ReportOptions, run_samples
from qrt.predict.wording import naming_keywords, with_keywords
from qrt.runtime.precompiled import Paths, paths_of

PathLike = str | os.PathLike[str]
_Reader = Callable[[Sequence[Port]], Iterator[Sample]]


class Predictor:
    """`qrt run` as a library: it prepares the inputs, runs the model and decodes its outputs.

    Threads may share it, and it can be pickled. A model with state starts afresh in each call.

    Args:
        labels: a file of them, a list, or a dict by class number. By default, the model's own.
        top: how many classes to give, by default 5. It also says that the model is a classifier.
        threshold: the least score of a box or a keypoint. By default the model's own, or 0.3.
        decoder: how to read the outputs. By default, as they fit.
        resize: "stretch", "crop" or "letterbox". By default, as the model expects.
        pixels, mean, std: a usual scale by its name, or (pixel - mean) / std.
        fps: the most frames to take from each second of a video.
        sample_rate: the one that the model takes. Sounds are resampled to it.
        window, hop: seconds of sound in a run, and from one run's start to the next.
        front_end: a model that turns sound into the features that this one takes.
        frame_hop: seconds from one of its frames to the next, if the shapes do not tell.
        stored: arrays and numbers are a quantized input's stored integers.
        zeros: the inputs that are zeros, by name or position.
        tokenizer: for text. By default, the model's own.
        threads, numerics, precision, jit, signature, compiled: as for the Executor.
    """

    def __init__(
        self,
        model: PathLike | bytes,
        *,
        labels: PathLike | Sequence[str] | Mapping[int, str] | None = None,
        top: int | None = None,
        threshold: float | None = None,
        decoder: str | None = None,
        resize: str | None = None,
        pixels: str | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        fps: float | None = None,
        sample_rate: int | None = None,
        window: float | None = None,
        hop: float | None = None,
        front_end: PathLike | bytes | None = None,
        frame_hop: float | None = None,
        stored: bool = False,
        zeros: Sequence[str | int] = (),
        tokenizer: PathLike | None = None,
        threads: int | None = None,
        numerics: str = "default",
        precision: str = "float32",
        jit: bool = True,
        signature: str | None = None,
        compiled: Paths | None = None,
    ) -> None:
        check_choice("decoder", decoder, DECODERS)
        check_number("top", top, is_whole=True)
        check_number("threshold", threshold, is_positive=False)
        check_number("fps", fps)
        check_number("window", window)
        check_number("hop", hop)
        reading = read_input_options(
            resize=resize,
            pixels=pixels,
            mean=mean,
            std=std,
            sample_rate=sample_rate,
            front_end=front_end,
            frame_hop=frame_hop,
            stored=stored,
            zeros=zeros,
            tokenizer=tokenizer,
        )
        running = ModelOptions(
            threads=threads,
            numerics=numerics,
            precision=precision,
            jit=jit,
            signature=signature,
            compiled=paths_of(compiled),
        )
        reading = replace(reading, fps=fps, window=window, hop=hop, decoder=decoder)
        self._model = LoadedModel(model, running, reading)
        _ = self._model.ports  # so that a service learns of a wrong front end as it starts
        self._report = ReportOptions(_labels(labels), top, threshold)
        self._idle = [self._model]

    def predict(self, source: Any, *others: Any, rate: float | None = None) -> Prediction:
        """The answer for a path, a Pillow image or an array, or for a text if the model takes one.

        For several inputs, give one for each in order, or a dict by name. `rate` is that of an
        array of sound, if it is not the model's.
        """
        check_number("rate", rate)
        read = partial(read_run, values=[source, *others], rate=rate)
        with contextlib.closing(self._predictions(read)) as predictions:
            first = next(predictions)
            if next(predictions, None):
                raise InputError("it has several frames, windows or samples: use stream()")
        return first

    def stream(self, source: Any, *others: Any, rate: float | None = None) -> Iterator[Prediction]:
        """An answer for each frame or window, as it is computed.

        `source` is a video, a long sound, or an iterable of frames or of blocks of sound, which may
        be endless. `rate` is an iterable's or an array's frames or samples a second.
        """
        check_number("rate", rate)
        predictions = self._predictions(partial(read_stream, values=[source, *others], rate=rate))
        return (_with_start(found, at, rate or 1) for at, found in enumerate(predictions))

    def __getstate__(self) -> tuple[Any, ...]:
        model = self._model
        reading = replace(model.input_options, tokenizer=model.tokenizer)
        return file_of(model.model), model.options, reading, self._report

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *arguments, self._report = state
        self._model = LoadedModel(*arguments)
        self._idle = [self._model]

    def _predictions(self, read: _Reader) -> Generator[Prediction, None, None]:
        with naming_keywords(), self._borrowed() as model:
            for result in run_samples(model, read(model.ports), self._report):
                yield from result.answers(with_keywords)

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[LoadedModel]:
        """Calls take turns in one Executor, unless each needs a state of its own."""
        if not self._model.has_state:
            yield self._model
            return
        try:
            model = self._idle.pop()
        except IndexError:
            model = self._model.with_own_state()
        try:
            yield model
        finally:
            self._idle.append(model)


def settings_of(predictor: Predictor) -> tuple[LoadedModel, ReportOptions]:
    """For `qrt run`, which also saves the results of `run_samples`, or has a job compute them."""
    return predictor._model, predictor._report


def _with_start(found: Prediction, number: int, rate: float) -> Prediction:
    """Frames and samples that have no times of their own are counted."""
    if found.start is not None:
        return found
    return replace(found, step=number, start=number / rate, end=(number + 1) / rate)


def _labels(labels: PathLike | Sequence[str] | Mapping[int, str] | None) -> Labels | None:
    if isinstance(labels, (str, os.PathLike)):
        return read_labels(Path(labels))
    if labels is None:
        return None
    pairs = labels.items() if isinstance(labels, Mapping) else enumerate(labels)
    try:
        return LabelFile("the list of labels", [{int(index): str(name) for index, name in pairs}])
    except ValueError as error:
        raise InputError("a dict of labels has the classes' numbers as its keys") from error

"""Files of any kind to the exact arrays that a model takes."""

from __future__ import annotations

import itertools
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from qrt.errors import InputError, OptionError, naming
from qrt.graph import Tensor, is_quantized
from qrt.io import (
    arrays,
    audio,
    front_end,
    numbers,
    picture_files,
    sample_tables,
    sources,
    text_files,
    video,
)
from qrt.io.clipping import check_clipping
from qrt.io.files import File, Frame, Held, Line, Row
from qrt.io.picture_layout import Normalization
from qrt.io.pixel_table import PixelTable
from qrt.io.pixels import from_picture
from qrt.io.samples import Port, Sample, TextStep, TimeStep
from qrt.io.sound_files import Sound, open_sound
from qrt.limits import limits
from qrt.runtime.values import as_input

if TYPE_CHECKING:
    from PIL.Image import Image

    from qrt.io.text import TextInputs

T = TypeVar("T")
AnyFile = File | Row | Line | Held
Files = Sequence[tuple[int, AnyFile]]  # each with the position of the input that it feeds
Stream = Iterator[tuple[np.ndarray, TimeStep]]

_LARGEST_FLAT_PICTURE = 96 * 96


def read_sample(ports: Sequence[Port], files: Files) -> Sample:
    """The first run of the files, for work that any one run serves."""
    return next(read_steps(ports, files))


def read_steps(ports: Sequence[Port], files: Files) -> Iterator[Sample]:
    """One run, or one for each window of a sound, frame of an animation, line of a text, or frame
    of an array if the model has state. The other inputs are the same in every run.
    """
    common = Sample()
    tensors = [port.tensor for port in ports]
    fixed: dict[int, np.ndarray] = {}
    streams: dict[int, Stream] = {}
    for position, file in files:
        with naming(file.path):
            for at, content in _open(file, position, ports, common):
                if at in fixed or at in streams:
                    raise InputError(f"input {tensors[at].name!r} is given twice")
                if isinstance(content, np.ndarray):
                    fixed[at] = content
                else:
                    streams[at] = _named(content, file)
    unfed = [at for at in range(len(tensors)) if at not in fixed and at not in streams]
    if missing := [tensors[at] for at in unfed if tensors[at].size and not ports[at].is_zeros]:
        zeros = " ".join(f"--zeros {shlex.quote(tensor.name)}" for tensor in missing)
        raise InputError(
            f"no file was given for input {sources.listed(missing)}: "
            f"add {missing[0].name}=FILE, or {zeros} if zeros are what it takes"
        )
    fixed |= {at: _zeros(tensors[at]) for at in unfed}
    if not streams:
        yield replace(common, arrays=[fixed[at] for at in range(len(tensors))])
    for parts in itertools.zip_longest(*streams.values()):
        if not all(parts) or {step.last for _, step in parts} >= {True, False}:
            names = " and ".join(repr(tensors[at].name) for at in streams)
            raise InputError(f"the files for {names} differ in length")
        found, step = fixed | {at: x for at, (x, _) in zip(streams, parts)}, parts[0][1]
        sample = replace(common, arrays=[found[at] for at in range(len(tensors))])
        is_alone = step.last and step.step == 0 and not isinstance(step, TextStep)
        yield replace(sample, only_step=step) if is_alone else replace(sample, step=step)


def rescaled(
    sample: Sample, ports: Sequence[Port], scales: Mapping[int, Normalization]
) -> list[np.ndarray]:
    """The sample's arrays, had the pictures at these positions been read with these scales."""
    changed = list(sample.arrays)
    for at, scale in scales.items():
        tensor = ports[at].tensor
        changed[at] = as_input(PixelTable(scale, tensor)(sample.pixels[at]), tensor)
    return changed


def _open(
    file: AnyFile, position: int, ports: Sequence[Port], sample: Sample
) -> Iterator[tuple[int, np.ndarray | Stream]]:
    """What the file gives to each input that it feeds."""
    port = ports[position]
    text = port.text
    if isinstance(file, Line):
        if text is None:
            raise OptionError("the model has no tokenizer for this text: add --tokenizer")
        yield from text.read_line(file, sample).items()
        return
    if isinstance(file, File) and text and text.takes(file) and position == text.position:
        yield from _text_streams(file, text, sample)
        return
    if isinstance(file, File) and audio.is_sound(file.path):
        yield position, _sound(open_sound(file), port, position, sample)
        return
    if isinstance(file, File) and video.needs_pyav(file.path):
        yield position, _recording(file, port, position, sample)
        return
    if isinstance(file, Held) and isinstance(file.value, Sound):
        yield position, _sound(nullcontext(file.value), port, position, sample)
        return
    if pictures := _pictures_in(file, port):
        yield position, _picture_values(*pictures, port, position, sample)
        return
    content = _arrays_in(file, port, sample)
    from_text = file.path.suffix.lower() in (*sources.TABLE_SUFFIXES, ".json")
    tensors = [port.tensor for port in ports]
    given = assign(content, position, tensors) if isinstance(content, dict) else {position: content}
    for at, array in given.items():
        port = ports[at]
        frames = arrays.as_frames(array, port.tensor) if port.has_state else None
        if frames is None:
            yield at, _fit(arrays.fit_shape(array, port.tensor), port, sample, from_text)
            continue
        sample.assume("the model has state, so the frames run in order")
        if spare := array.size - frames.size:
            raise InputError(
                f"its last {spare} values make no whole frame of {port.tensor}: "
                f"cut it to {frames.size} values, or pad it to {frames.size + port.tensor.size}"
            )
        stored = _fit(frames.reshape(-1, *port.tensor.shape[1:]), port, sample, from_text)
        yield at, zip(stored.reshape(frames.shape), _steps(len(frames)))


def _text_streams(file: File, text: TextInputs, sample: Sample) -> Iterator[tuple[int, Stream]]:
    def stream(steps: Iterator[tuple[dict[int, np.ndarray], TextStep]], at: int) -> Stream:
        return ((arrays[at], step) for arrays, step in steps)

    copies = itertools.tee(text.read_file(file, sample), len(text.positions))
    return ((at, stream(steps, at)) for at, steps in zip(text.positions, copies))


def _named(stream: Stream, file: AnyFile) -> Stream:
    with naming(file.path):
        yield from stream


def _pictures_in(file: File | Row | Held, port: Port) -> tuple[int, Iterator[Image | Frame]] | None:
    """Their number, and each one. A dataset's uint8 array counts as the same picture in a file."""
    if isinstance(file, File):
        is_picture = file.path.suffix.lower() in picture_files.FORMATS
        return picture_files.open_frames(file.data) if is_picture else None
    if isinstance(file, Held):
        if isinstance(file.value, Frame) or picture_files.is_picture(file.value):
            return 1, iter([file.value])
        return None
    array, *others = file.arrays.values()
    is_picture = array.dtype == np.uint8 and array.ndim > 1 and array.shape[2:] in ((), (1,), (3,))
    if others or not is_picture or port.stored or not port.layout:
        return None
    return 1, iter([picture_files.from_array(array)])


def _picture_values(
    count: int, frames: Iterator[Image | Frame], port: Port, position: int, sample: Sample
) -> np.ndarray | Stream:
    values = (_picture(frame, port, position, sample) for frame in frames)
    return next(values) if count == 1 else zip(values, _steps(count))


def _picture(picture: Image | Frame, port: Port, position: int, sample: Sample) -> np.ndarray:
    return _fit(from_picture(picture, port, position, sample), port, sample)


def _recording(file: File, port: Port, position: int, sample: Sample) -> Stream:
    """A video's frames for a model of pictures, and its sound for any other."""
    if not (video.is_video(file.path) and _takes_frames(port)):
        return _sound(video.open_sound_track(file), port, position, sample)
    frames = video.frames(file, port.fps, sample)
    return ((_picture(frame, port, position, sample), step) for frame, step in frames)


def _takes_frames(port: Port) -> bool:
    """A flat input of a square size holds a picture, unless it is as long as a waveform."""
    is_waveform = len(port.tensor.shape) == 2 and port.tensor.size > _LARGEST_FLAT_PICTURE
    return bool(port.layout) and not (port.sample_rate or is_waveform)


def _steps(count: int) -> Iterator[TimeStep]:
    return (TimeStep(n, n == count - 1) for n in range(count))


def _sound(
    opening: AbstractContextManager[Sound], port: Port, position: int, sample: Sample
) -> Stream:
    with opening as sound:
        if port.front_end:
            windows = front_end.windows(sound, port, sample)
        else:
            windows = audio.windows(sound, port, position, sample)
        port = replace(port, stored=False)  # A window's floats are always real values.
        for window, step in windows:
            fitted = arrays.fit_shape(window, port.tensor)
            # A waveform's scale is not in doubt, so a loud one clips just as it would on a device.
            yield _fit(fitted, port, sample, may_clip=not port.front_end), step


def _arrays_in(
    file: File | Row | Held, port: Port, sample: Sample
) -> np.ndarray | dict[str, np.ndarray]:
    if isinstance(file, Held):
        return np.asarray(file.value)
    return dict(file.arrays) if isinstance(file, Row) else _parse(file, port, sample)


def _parse(file: File, port: Port, sample: Sample) -> np.ndarray | dict[str, np.ndarray]:
    suffix, data = file.path.suffix.lower(), file.data
    if not data:
        raise InputError("the file is empty")
    if suffix in sources.NUMPY_SUFFIXES:
        return arrays.parse_numpy(data)
    if suffix in sources.TABLE_SUFFIXES:
        return _parse_table(file, port, sample)
    if suffix == ".json":
        return numbers.parse_json(data)
    if suffix in arrays.RAW_SUFFIXES:
        return arrays.parse_raw(data, port.tensor)
    raise InputError(f"its name must end in one of {' '.join(sources.SUFFIXES)}")


def _parse_table(file: File, port: Port, sample: Sample) -> np.ndarray:
    """Plain numbers, or a sample in each row beside its label or its id."""
    if any(port.columns) and (rows := sample_tables.features(file.data, port, sample)) is not None:
        return rows
    try:
        matrix = _parse_numbers(file, port.tensor)
        if not (port.has_state and arrays.as_frames(matrix, port.tensor) is not None):
            arrays.fit_shape(matrix, port.tensor)
    except InputError:
        if (rows := sample_tables.features(file.data, port, sample)) is None:
            raise
        return rows
    return matrix


def _parse_numbers(file: File, tensor: Tensor) -> np.ndarray:
    try:
        return numbers.parse_table(file.data, lambda x: arrays.fits(x, tensor))
    except InputError as error:
        if tensor.type not in ("int32", "int64") or text_files.holds_numbers(file):
            raise
        raise InputError(
            f"{error}. For text, add --tokenizer with the model's tokenizer"
        ) from error


def assign(content: dict[str, T], position: int, tensors: Sequence[Tensor]) -> dict[int, T]:
    """An archive's arrays go to inputs by name. `arr_0` is what numpy.savez calls the first."""
    if not content:
        raise InputError("there are no arrays in it")
    if len(content) == 1 and not content.keys() & {tensor.name for tensor in tensors}:
        return {position: next(iter(content.values()))}
    return {
        sources.position_of(re.sub(r"^arr_(?=\d+$)", "", name), tensors): array
        for name, array in content.items()
    }


def _fit(
    array: np.ndarray, port: Port, sample: Sample, from_text: bool = False, may_clip: bool = False
) -> np.ndarray:
    """To the type that the input stores."""
    tensor = port.tensor
    if not is_quantized(tensor) or port.stored or array.dtype.kind not in "fiu":
        return arrays.fit_type(array, tensor)
    if from_text:  # which cannot tell 1 from 1.0
        sample.assume(f"numbers for {tensor.name!r} are read as real values (see --stored)")
    elif array.dtype.kind != "f":
        if array.dtype.newbyteorder("=") != tensor.dtype:
            raise InputError(
                f"it holds {array.dtype}, but input {tensor.name!r} takes {tensor.type}: "
                f"give it {tensor.type}, or real values as floats"
            )
        return arrays.fit_type(array, tensor)
    real = array if array.dtype.kind == "f" else array.astype(float)
    stored = as_input(real, tensor)
    check_clipping(real, stored, tensor, sample, may_clip)
    return stored


def _zeros(tensor: Tensor) -> np.ndarray:
    limits.check("tensor_bytes", tensor.nbytes, f"input {tensor.name!r}")
    if is_quantized(tensor):
        return as_input(np.zeros(tensor.shape, np.float32), tensor)
    return np.full(tensor.shape, b"" if tensor.dtype == object else 0, tensor.dtype)

"""What a program holds, to the inputs of runs: paths, pictures, arrays, and iterables of them."""

from __future__ import annotations

import io
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qrt.errors import InputError, naming
from qrt.io import picture_files, sources
from qrt.io.arrays import as_frames, fit_shape
from qrt.io.audio import SPEECH_RATES
from qrt.io.files import File, Frame, Held, Line
from qrt.io.inputs import Files, read_steps
from qrt.io.samples import Port, Sample, TextStep, TimeStep
from qrt.io.sound_files import BLOCK_FRAMES, Sound

_LOWEST_RATE = 4000  # of sound. A lower one is that of a sensor's rows.
_ENCODED = bytes, bytearray, io.IOBase  # which may be a file's content, or bare samples
_MOST_CHANNELS = 8  # of sound. An array with more columns has its samples along the other axis.


def read_run(ports: Sequence[Port], values: Sequence[Any], rate: float | None) -> Iterator[Sample]:
    """Each value is for the input at its place, or is a dict of values by the inputs' names."""
    return read_steps(ports, _files(ports, values, rate))


def read_stream(
    ports: Sequence[Port], values: Sequence[Any], rate: float | None
) -> Iterator[Sample]:
    """As `read_run`, but the first value may be an iterable of frames or of blocks of sound.

    No item is taken before a run needs it, so a camera's frame never waits for the next.
    """
    source, *others = values
    if not _is_series(source, ports[0]):
        yield from read_run(ports, values, rate)
        return
    items = iter(source)
    for first in items:  # which tells what they all are
        items = itertools.chain([first], items)
        is_array = hasattr(first, "__array__") or isinstance(first, list)
        if is_array and (sound := _sound(_array(first), ports[0], rate, items)):
            yield from read_run(ports, [sound, *others], None)
        else:
            yield from _frames(ports, items, others, rate or 1)
        return


def _frames(
    ports: Sequence[Port], items: Iterable[Any], others: Sequence[Any], rate: float
) -> Iterator[Sample]:
    for number, item in enumerate(items):
        values = [*item, *others] if isinstance(item, tuple) else [item, *others]
        step = TimeStep(number, None, number / rate, (number + 1) / rate)
        if isinstance(item, str) and ports[0].text:
            step = TextStep(**vars(step), line=number + 1, text=item, truncated=False)
        with naming(f"item {number}"):
            for sample in read_run(ports, values, None):
                if sample.step:
                    raise InputError("it takes several runs: give it to a stream of its own")
                yield replace(sample, step=step)


def _is_series(value: Any, port: Port) -> bool:
    if hasattr(value, "__array__"):
        array = _array(value)
        return array.ndim == 4 and len(array) > 0 and _is_picture(array[0], port)
    return isinstance(value, Iterable) and not isinstance(value, (str, Mapping, *_ENCODED))


def _files(ports: Sequence[Port], values: Sequence[Any], rate: float | None) -> Files:
    tensors = [port.tensor for port in ports]
    placed: list[tuple[int, Any]] = []
    for position, value in enumerate(values):
        if isinstance(value, Mapping):
            placed += [(sources.position_of(str(name), tensors), x) for name, x in value.items()]
        elif position < len(ports):
            placed.append((position, value))
        else:
            raise InputError(f"{len(values)} inputs were given for {sources.listed(tensors)}")
    return [_file(value, at, ports[at], rate) for at, value in placed]


def _file(
    value: Any, position: int, port: Port, rate: float | None
) -> tuple[int, File | Line | Held]:
    """With the position of the input that it feeds."""
    # Never a file's name as well: what a service's users type must not open its files.
    if isinstance(value, str) and port.text:
        return port.text.position, Line(Path("the text"), 1, value)
    if isinstance(value, (str, os.PathLike)):
        file = File(Path(value))
        if file.path.is_dir():
            raise InputError(f"{value} is a folder: give its files one at a time")
        return port.text.position if port.text and port.text.takes(file) else position, file
    if isinstance(value, Sound):
        return position, Held(Path("the sound"), value)
    if picture_files.is_picture(value):
        with naming("the picture"):
            return position, Held(Path("the picture"), picture_files.shown(value))
    array = _array(value)
    if array.shape[:1] == (1,) and array.ndim == 4 and _is_picture(array[0], port):
        array = array[0]
    if _is_picture(array, port):
        return position, Held(Path("the picture"), Frame(array))
    if sound := _sound(array, port, rate):
        return position, Held(Path("the sound"), sound)
    _require_fit(array, port)
    return position, Held(Path("the array"), array)


def _array(value: Any) -> np.ndarray:
    if not (hasattr(value, "__array__") or isinstance(value, (list, tuple, int, float))):
        problem = f"an input is a path, a Pillow image or an array, not {type(value).__name__}"
        if isinstance(value, _ENCODED):
            raise InputError(
                f"{problem}: open a picture with PIL.Image.open(io.BytesIO(data)), "
                "or read bare samples with numpy.frombuffer(data, 'int16')"
            )
        raise InputError(problem + ": give it to stream()" * isinstance(value, Iterator))
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"the input is not an array: {error}") from error


def _is_picture(array: np.ndarray, port: Port) -> bool:
    """uint8[height, width], with or without an axis of grey, RGB or RGBA."""
    if array.dtype != np.uint8 or port.stored or not port.layout:
        return False
    if array.ndim == 2:  # unless each row is a whole input
        return array.size > 0 and array.shape[1] != port.tensor.size
    return array.size > 0 and array.shape[2:] in ((1,), (3,), (4,))


def _require_fit(array: np.ndarray, port: Port) -> None:
    """Says how to give what looks like a picture or a sound, if it is no tensor either."""
    if port.has_state and as_frames(array, port.tensor) is not None:
        return
    try:
        fit_shape(array, port.tensor)
    except InputError as error:
        hint = ""
        if port.layout and array.ndim in (3, 4):
            hint = (
                ". Only a uint8[height, width, 3] picture is resized and scaled, "
                "and several go to stream()"
            )
        elif (port.front_end or port.sample_rate) and array.ndim == 2:
            hint = ". A sound is [samples] or [samples, channels]"
        raise InputError(f"the array: {error}{hint}") from None


def _sound(
    first: np.ndarray, port: Port, rate: float | None, blocks: Iterator[Any] | None = None
) -> Sound | None:
    """None if `first` is no sound. It is the whole sound, or the first of `blocks`.

    An array with no known rate may as well be a row of features, and so is a tensor.
    """
    shape = [size for size in port.tensor.shape_signature or port.tensor.shape if size != 1]
    channels = first.shape[1] if first.ndim == 2 else 1
    is_stored = port.stored and not port.front_end
    if first.ndim not in (1, 2) or is_stored or channels > _MOST_CHANNELS:
        return None
    if first.dtype == port.tensor.dtype and first.dtype.kind != "f" and first.dtype != np.int16:
        return None  # stored values, or tokens
    is_one_second = len(shape) == 1 and shape[0] in SPEECH_RATES
    said = port.sample_rate or (shape[0] if is_one_second else None)
    is_waveform = len(shape) == 1 or (len(shape) == 2 and shape[1] == channels > 1)
    counts_rows = rate is not None and rate < _LOWEST_RATE
    if not said and (counts_rows or not (is_waveform or port.front_end)):
        return None
    if rate := rate or said:
        if rate != int(rate):
            raise InputError(f"a sound's rate is a whole number of samples a second, not {rate}")
        parts = (part for x in blocks or [first] for part in _waveform(_array(x), channels))
        return Sound(int(rate), channels, None if blocks else len(first), parts)
    is_pcm = first.dtype == np.int16 and port.tensor.dtype.kind == "f"
    is_other_length = first.ndim == 1 and shape[0] > 0 and first.size % shape[0] != 0
    if is_waveform and (port.window or port.hop or is_pcm or is_other_length):
        raise InputError(
            f"the model takes {port.tensor}, and was given {first.dtype}{list(first.shape)}. "
            "If that is sound, add its samples a second as rate="
        )
    return None


def _waveform(block: np.ndarray, channels: int) -> Iterator[np.ndarray]:
    """In pieces of float32[frames, channels]. They are copies, as recorders reuse their buffers."""
    if block.shape[1:] != (channels,) and (block.ndim, channels) != (1, 1):
        raise InputError(f"a block has the shape {list(block.shape)}, not [samples, {channels}]")
    if block.dtype.kind != "f" and block.dtype.name not in ("int16", "int32"):
        raise InputError(f"it holds {block.dtype}: give floats from -1 to 1, or int16 or int32 PCM")
    full_scale = 1 if block.dtype.kind == "f" else -np.iinfo(block.dtype).min
    for start in range(0, len(block), BLOCK_FRAMES):
        part = block[start : start + BLOCK_FRAMES].astype(np.float32) / np.float32(full_scale)
        yield part.reshape(-1, channels)

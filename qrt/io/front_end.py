"""A model that turns sound into features, and how its frames become another model's windows."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qrt.errors import InputError, OptionError, naming
from qrt.format import file_of, load
from qrt.format.metadata import read_metadata
from qrt.graph import Model, Tensor, is_quantized
from qrt.graph.batches import without_batch_axis
from qrt.io import audio
from qrt.io.samples import Port, Sample, TimeStep
from qrt.io.sound_files import Sound
from qrt.limits import limits
from qrt.runtime.executor import Executor
from qrt.runtime.values import to_real

# Files state neither a rate nor a hop, so these conventions of keyword spotters decide.
_USUAL_RATE = 16000
_USUAL_LENGTHS = (*range(400, 641), _USUAL_RATE)  # at that rate: 25 to 40 ms, or a second
_USUAL_HOPS = (0.01, 0.02)
_USUAL_WINDOWS = (1, 1.5, 2)
_KEYWORD_SECONDS = (0.5, 2)  # Windows of such a length overlap, so that one holds each word whole.
_HOPS_PER_WINDOW = 5
_BYTES_RANGE = 26  # TFLite Micro's features, from 0 up, which its front end spreads over a byte
_RANGE_TOLERANCE = 0.03  # for a range that was calibrated on such features
_FREE = -1
_MOST_RUNS_PER_FRAME = 1000  # while a framer or a stacker fills up


@dataclass(frozen=True)
class FrontEndFile:
    path: Path | None  # None if it was given as bytes
    model: Model

    @classmethod
    def read(cls, source: str | os.PathLike[str] | bytes) -> FrontEndFile:
        return cls(Path(source) if isinstance(source, str | os.PathLike) else None, load(source))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrontEndFile.read, (file_of(self.model),)


class FrontEnd:
    """Threads may share it: each sound gets an Executor, and so a state, of its own."""

    def __init__(self, file: FrontEndFile, **executor_options: Any) -> None:
        self._model, self._options = file.model, executor_options
        with naming("the front end"):
            executor = Executor(self._model, **executor_options)
            self.input, declared = _ends(executor)
            # A run checks the operators' options, and gives a shape that the file may have stale.
            outputs = executor.run(np.zeros(self.input.shape, self.input.dtype))
            self.output = replace(declared, shape=outputs[executor.outputs.index(declared)].shape)
            stated = read_metadata(self._model).inputs[0].sample_rate
        self._idle = [executor]
        options = {op.name: op.options for op in self._model.graphs[0].operators}
        self.cuts_its_frames = "SignalFramer" in options
        self.length = int(options.get("SignalFramer", {}).get("frame_size", self.input.size))
        """The samples that a frame is made from."""
        self.runs_per_frame = int(options.get("SignalStacker", {}).get("stacker_step", 1))
        self.sample_rate = stated or (_USUAL_RATE if self.length in _USUAL_LENGTHS else None)

    def feeds(self, tensor: Tensor) -> bool:
        return _layout(self.output, tensor) is not None

    @contextlib.contextmanager
    def started(self) -> Iterator[Executor]:
        try:
            executor = self._idle.pop()
            executor.reset_state()
        except IndexError:
            executor = Executor(self._model, **self._options)
        try:
            yield executor
        finally:
            self._idle.append(executor)


def _ends(executor: Executor) -> tuple[Tensor, Tensor]:
    """Any further outputs are flags, which say whether a run gave a frame."""
    inputs, outputs = executor.inputs, executor.outputs
    values = [x for x in outputs if x.type != "bool"]
    if len(inputs) == len(values) == 1 and values[0].dtype.kind in "fiu":
        sizes = _sizes(inputs[0])
        if len(sizes) == 1 and sizes[0] > 0 and inputs[0].type in ("float32", "int16"):
            return inputs[0], values[0]
    raise InputError(
        "it must take a fixed number of float32 or int16 samples, and give one tensor of features, "
        f"but it takes {', '.join(map(str, inputs))} and gives {', '.join(map(str, outputs))}"
    )


def _sizes(tensor: Tensor) -> list[int]:
    return [size for size in without_batch_axis(tensor) if size != 1]


class _Layout(NamedTuple):
    frames: int  # or _FREE
    is_time_last: bool = False


def _layout(frame: Tensor, tensor: Tensor) -> _Layout | None:
    """How a tensor holds whole frames: flat, or along its first or last axis."""
    sizes, own = _sizes(tensor), [size for size in frame.shape if size != 1]
    if not (frame.size and tensor.size):
        return None
    if len(sizes) == 1 and sizes[0] > 0 and sizes[0] % frame.size == 0:
        return _Layout(sizes[0] // frame.size)
    if sizes == own:
        return _Layout(1)
    if sizes[1:] == own:
        return _Layout(sizes[0])
    return _Layout(sizes[-1], is_time_last=True) if sizes[:-1] == own else None


def windows(sound: Sound, port: Port, sample: Sample) -> Iterator[tuple[np.ndarray, TimeStep]]:
    """The features of each run: real values, or the integers that the input stores."""
    front_end, rate = port.front_end, port.sample_rate
    assert front_end
    layout = _layout(front_end.output, port.tensor)
    assert layout
    if not rate:
        raise OptionError(
            f"the front end takes {front_end.length} samples, and does not say at which rate: "
            "give the one that the model was trained at as --sample-rate"
        )
    are_stored = _gives_stored_values(front_end.output, port)
    hop = _frame_hop(front_end, port, layout.frames, rate)
    period, is_live = hop * front_end.runs_per_frame, sound.frames is None
    count = _count(front_end, port, layout.frames, period, rate)
    # So many frames start within a window's samples and end past them. Only state needs them all.
    spare = 0 if port.has_state or count == 1 else math.ceil(front_end.length / period) - 1
    stride = _stride(port, count, spare, period, rate)
    blocks = audio.waveform(sound, port, sample, is_mono=True)
    sample.assume(
        f"the front end makes a frame of {front_end.length} samples at {rate} Hz every "
        f"{period / rate:g} s (see --sample-rate and --frame-hop)"
    )
    if are_stored:
        sample.assume(f"its {front_end.output.type} values have no scale, so they go in as stored")
    with front_end.started() as executor:
        listener = _Listener(front_end, executor, hop)
        frames = listener.frames(blocks, is_live)
        if count == _FREE:
            whole = audio.whole(frames)
            frames, count, stride = iter([whole]), len(whole), len(whole)
        shape = without_batch_axis(port.tensor)
        length = (count - 1) * period + front_end.length
        sliding = audio.slide(frames, count, stride, is_live, spare)
        for number, (window, is_last) in enumerate(sliding):
            start = number * stride * period
            end = min(start + length, listener.heard)
            if number == 0:
                audio.note_length(sample, end, length, None if is_last else stride * period, rate)
            if len(window) < count:
                window = np.concatenate([window, *listener.silence(count - len(window))])
            if not are_stored:
                window = to_real(window, front_end.output).astype(np.float32)
            window = window.T if layout.is_time_last else window
            yield window.reshape(shape), TimeStep(number, is_last, start / rate, end / rate)


class _Listener:
    """Runs a front end over one sound, and over the silence after it. Frames are [1, feature]."""

    def __init__(self, front_end: FrontEnd, executor: Executor, hop: int) -> None:
        self._executor, self._input, self._hop = executor, front_end.input, hop
        types = [x.type for x in executor.outputs]
        self._flags = [at for at, type in enumerate(types) if type == "bool"]
        self._features = types.index(front_end.output.type)
        self._samples = np.zeros(0)  # of the latest run
        self.heard = 0  # samples of the sound

    def frames(self, blocks: Iterator[np.ndarray], is_live: bool) -> Iterator[np.ndarray]:
        dtype = np.int16 if audio.takes_pcm(self._input) else np.float32
        blocks = (audio.levels(block, self._input).astype(dtype) for block in blocks)
        has_frames = False
        for run, (samples, _) in enumerate(
            audio.slide(blocks, self._input.size, self._hop, is_live)
        ):
            self.heard = run * self._hop + len(samples)
            if (frame := self._run(samples)) is not None:
                has_frames = True
                yield frame
        if not has_frames:
            yield from self.silence(1)

    def silence(self, count: int) -> Iterator[np.ndarray]:
        """The frames that would follow, had the sound been padded."""
        for _ in range(count):
            runs = (self._run(self._samples[self._hop :]) for _ in range(_MOST_RUNS_PER_FRAME))
            if (frame := next((x for x in runs if x is not None), None)) is None:
                raise InputError("the front end says of every frame that it is not valid")
            yield frame

    def _run(self, samples: np.ndarray) -> np.ndarray | None:
        if missing := self._input.size - len(samples):
            samples = np.concatenate([samples, np.zeros(missing, samples.dtype)])
        self._samples = samples
        outputs = self._executor.run(samples.reshape(self._input.shape))
        if self._flags and not all(outputs[at].all() for at in self._flags):
            return None
        return outputs[self._features].reshape(1, -1)


def _gives_stored_values(frame: Tensor, port: Port) -> bool:
    """Bytes with no scale were scaled for one range of input. Any other values are real."""
    tensor = port.tensor
    if is_quantized(frame) or frame.dtype.kind == "f":
        return False
    if frame.type == tensor.type and (port.stored or not is_quantized(tensor)):
        return True
    if frame.dtype.itemsize > 1:
        return False
    problem = f"the front end gives {frame.type} values with no scale"
    if frame.type != tensor.type:
        raise OptionError(
            f"{problem}, which only an {frame.type} model can read, but this one takes {tensor}: "
            "use a front end that gives floats"
        )
    ends = np.iinfo(tensor.dtype)
    low, high = (
        to_real(np.full(tensor.shape, x, ends.dtype), tensor) for x in (ends.min, ends.max)
    )
    if max(abs(low).max(), abs(high - _BYTES_RANGE).max()) > _RANGE_TOLERANCE * _BYTES_RANGE:
        raise OptionError(
            f"{problem}. Those of TFLite Micro stand for 0 to {_BYTES_RANGE}, but the model's "
            f"stand for {low.min():.4g} to {high.max():.4g}: use a front end that gives floats, "
            "or add --stored if this one was scaled for this model"
        )
    return True


def _frame_hop(front_end: FrontEnd, port: Port, count: int, rate: int) -> int:
    """The samples from one run of the front end to the next."""
    length = front_end.input.size
    if front_end.cuts_its_frames:
        if port.frame_hop and round(port.frame_hop * rate) != length:
            raise OptionError(
                f"the front end fixes its hop at {length / rate:g} s: drop --frame-hop"
            )
        return length
    if port.frame_hop:
        return max(1, round(port.frame_hop * rate))
    if count == 1 and not port.has_state:  # A frame is a window.
        return max(1, round(port.hop * rate)) if port.hop else _usual_hop(length, length / rate)
    usual = [round(seconds * rate) for seconds in _USUAL_HOPS]
    if port.has_state:  # It moves on by a frame's length in each run.
        fitting = [hop for hop in usual if count * hop == length]
    else:  # Its frames are all those of a clip.
        clips = [round(seconds * rate) for seconds in _USUAL_WINDOWS]
        fitting = [hop for hop in usual for clip in clips if 1 + (clip - length) // hop == count]
    if len(fitting) == 1 and front_end.runs_per_frame == 1:
        return fitting[0]
    raise OptionError(
        f"the model takes {port.tensor}, which does not tell how far apart its frames are. Give "
        "the seconds that it was trained with as --frame-hop: 0.01 and 0.02 are the usual ones"
    )


def _count(front_end: FrontEnd, port: Port, count: int, period: int, rate: int) -> int:
    """The frames in a window."""
    if port.window is not None:
        asked = 1 + max(0, round(port.window * rate) - front_end.length) // period
        if count not in (_FREE, asked):
            raise OptionError(f"the model fixes its window at {count} frames: drop --window")
        count = asked
    limits.check("tensor_bytes", 4 * count * front_end.output.size, "a window")
    return count


def _stride(port: Port, count: int, spare: int, period: int, rate: int) -> int:
    """The frames from one window's start to the next."""
    if port.hop is None:
        if port.has_state or count == _FREE:
            return count
        return _usual_hop(count + spare, (count + spare) * period / rate)
    if count == _FREE:
        raise OptionError("the model takes a sound of any length, so --hop needs --window")
    stride = max(1, round(port.hop * rate / period))
    if port.has_state and stride != count:
        raise OptionError("the model has state, so it must hear each frame once: drop --hop")
    return stride


def _usual_hop(window: int, seconds: float) -> int:
    """In the unit of `window`, which lasts so many seconds."""
    shortest, longest = _KEYWORD_SECONDS
    return max(1, window // _HOPS_PER_WINDOW) if shortest <= seconds <= longest else window

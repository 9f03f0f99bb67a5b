"""Files of any kind to the exact arrays that a model takes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from qrt.errors import InputError, naming
from qrt.graph import Tensor, is_quantized
from qrt.io import arrays, audio, picture_files, sources, tables
from qrt.io.files import File, Row
from qrt.io.images import Layout, Normalization
from qrt.io.pixels import from_picture, scaled
from qrt.io.samples import Port, Sample, Step
from qrt.limits import limits
from qrt.runtime.values import as_input, to_real

MUCH_CLIPPING = 0.05

Files = Sequence[tuple[int, File | Row]]  # each with the position of the input that it feeds
Stream = Iterator[tuple[np.ndarray, Step]]


def read_sample(ports: Sequence[Port], files: Files) -> Sample:
    """For callers that make one run of the files. Of a long sound, that is the first window."""
    sample = next(read_steps(ports, files))
    if sample.step:
        sample.warnings.append(f"only the first {sample.step.end:g} s of the sound are used")
    return sample


def read_steps(
    ports: Sequence[Port], files: Files, has_state: Callable[[], bool] = lambda: False
) -> Iterator[Sample]:
    """One run, or one for each window of a sound, or for each frame if the model has state.

    The other inputs are the same in every run, and one without a file gets zeros.
    """
    common = Sample()
    tensors = [port.tensor for port in ports]
    fixed: dict[int, np.ndarray] = {}
    streams: dict[int, Stream] = {}
    for position, file in files:
        with naming(file.path):
            for at, content in _open(file, position, ports, common, has_state):
                if at in fixed or at in streams:
                    raise InputError(f"input {tensors[at].name!r} is given twice")
                if isinstance(content, np.ndarray):
                    fixed[at] = content
                else:
                    streams[at] = _named(content, file)
    if missing := [at for at in range(len(tensors)) if at not in fixed and at not in streams]:
        names = sources.some_of([repr(tensors[at].name) for at in missing])
        common.warnings.append(f"no file was given for input {names}, so zeros are used")
        fixed |= {at: _zeros(tensors[at]) for at in missing}
    if not streams:
        yield replace(common, arrays=[fixed[at] for at in range(len(tensors))])
    for parts in itertools.zip_longest(*streams.values()):
        if len({step.last for _, step in parts}) > 1:
            names = " and ".join(repr(tensors[at].name) for at in streams)
            raise InputError(f"the files for {names} differ in length")
        found, step = fixed | {at: x for at, (x, _) in zip(streams, parts)}, parts[0][1]
        sample = replace(common, arrays=[found[at] for at in range(len(tensors))])
        yield sample if step.last and step.step == 0 else replace(sample, step=step)


def rescaled(
    sample: Sample, ports: Sequence[Port], scales: Mapping[int, Normalization]
) -> list[np.ndarray]:
    """The sample's arrays, had the pictures at these positions been read with these scales."""
    changed = list(sample.arrays)
    for at, scale in scales.items():
        tensor = ports[at].tensor
        changed[at] = as_input(scaled(sample.pixels[at], scale, tensor), tensor)
    return changed


def _open(
    file: File | Row,
    position: int,
    ports: Sequence[Port],
    sample: Sample,
    has_state: Callable[[], bool],
) -> Iterator[tuple[int, np.ndarray | Stream]]:
    """What the file gives to each input that it feeds."""
    suffix = file.path.suffix.lower()
    if isinstance(file, File) and audio.is_sound(file.path):
        if ports[position].hop and has_state():
            sample.warnings.append(
                "the model has state, so it hears twice, or misses, what --hop overlaps or skips"
            )
        yield position, _sound(file, ports[position], position, sample)
        return
    content = _read(file, ports[position], position, sample)
    from_text = suffix in (*sources.TABLE_SUFFIXES, ".json")
    for at, array in assign(content, position, [port.tensor for port in ports]).items():
        port = ports[at]
        frames = arrays.as_frames(array, port.tensor)
        if frames is None or not has_state():
            yield at, _fit(arrays.fit_shape(array, port.tensor), port, sample, from_text)
            continue
        sample.assume("the model has state, so the frames run in order")
        if spare := array.size - frames.size:
            sample.warnings.append(f"the last {spare} values make no whole frame, and are left out")
        steps = (Step(n, n == len(frames) - 1) for n in range(len(frames)))
        stored = _fit(frames.reshape(-1, *port.tensor.shape[1:]), port, sample, from_text)
        yield at, zip(stored.reshape(frames.shape), steps)


def _named(stream: Stream, file: File | Row) -> Stream:
    with naming(file.path):
        yield from stream


def _sound(file: File, port: Port, position: int, sample: Sample) -> Stream:
    has_clipped = False
    for waveform, step in audio.windows(file, port, position, sample):
        aside = Sample()  # so that the first window that clips gives the only warning
        fitted = _fit(arrays.fit_shape(waveform, port.tensor), port, aside, from_text=False)
        if aside.warnings and not has_clipped:
            sample.warnings += aside.warnings
            has_clipped = True
        yield fitted, step


def _read(
    file: File | Row, port: Port, position: int, sample: Sample
) -> np.ndarray | dict[str, np.ndarray]:
    if isinstance(file, Row):
        return _read_row(file, port, position, sample)
    suffix, data = file.path.suffix.lower(), file.data
    if not data:
        raise InputError("the file is empty")
    if suffix in picture_files.FORMATS:
        picture = picture_files.open_picture(data, sample.warnings)
        return from_picture(picture, port, position, sample)
    if suffix in sources.NUMPY_SUFFIXES:
        return arrays.parse_numpy(data)
    if suffix in sources.TABLE_SUFFIXES:
        return tables.parse_table(data, lambda x: arrays.fits(x, port.tensor), sample.warnings)
    if suffix == ".json":
        return tables.parse_json(data, sample.warnings)
    if suffix in arrays.RAW_SUFFIXES:
        return arrays.parse_raw(data, port.tensor)
    if suffix in audio.FOREIGN_SUFFIXES:
        raise InputError(f"qrt reads no {suffix}: convert it with `ffmpeg -i FILE sound.wav`")
    raise InputError(f"its name must end in one of {' '.join(sources.SUFFIXES)}")


def _read_row(
    row: Row, port: Port, position: int, sample: Sample
) -> np.ndarray | dict[str, np.ndarray]:
    """Datasets keep pictures as uint8, and these give what the same pictures in files would."""
    (array, *others), tensor = row.arrays.values(), port.tensor
    is_picture = array.dtype == np.uint8 and array.ndim > 1 and array.shape[2:] in ((), (1,), (3,))
    if others or not is_picture or port.stored or not Layout.of(tensor):
        return dict(row.arrays)
    from PIL import Image

    pixels = array[..., 0] if array.shape[2:] == (1,) else array
    return from_picture(Image.fromarray(pixels).convert("RGB"), port, position, sample)


def assign(
    content: np.ndarray | dict[str, np.ndarray], position: int, tensors: Sequence[Tensor]
) -> dict[int, np.ndarray]:
    """An archive's arrays go to inputs by name. `arr_0` is what numpy.savez calls the first."""
    if not isinstance(content, dict):
        return {position: content}
    if not content:
        raise InputError("there are no arrays in it")
    if len(content) == 1 and not content.keys() & {tensor.name for tensor in tensors}:
        return {position: next(iter(content.values()))}
    return {
        sources.position_of(re.sub(r"^arr_(?=\d+$)", "", name), tensors): array
        for name, array in content.items()
    }


def _fit(array: np.ndarray, port: Port, sample: Sample, from_text: bool) -> np.ndarray:
    """To the type that the input stores."""
    tensor = port.tensor
    if not is_quantized(tensor) or port.stored or array.dtype.kind not in "fiu":
        return arrays.fit_type(array, tensor)
    if from_text:  # which cannot tell 1 from 1.0
        sample.assume(f"numbers for {tensor.name!r} are read as real values (see --stored)")
    elif array.dtype.kind != "f":
        if array.dtype.name != tensor.dtype.name:
            raise InputError(
                f"it holds {array.dtype}, but input {tensor.name!r} takes {tensor.type}: "
                f"give it {tensor.type}, or real values as floats"
            )
        return arrays.fit_type(array, tensor)
    real = array if array.dtype.kind == "f" else array.astype(float)
    stored = as_input(real, tensor)
    # The ends of a range often miss by a step, as 1.0 does in steps of 1/128.
    assert tensor.quantization
    clipped = np.abs(to_real(stored, tensor) - real) > 1.5 * tensor.quantization.scales.max()
    if clipped.sum() > MUCH_CLIPPING * clipped.size:
        ends = np.iinfo(tensor.dtype)
        low, high = (to_real(np.full_like(stored, end), tensor) for end in (ends.min, ends.max))
        sample.warnings.append(
            f"{clipped.mean():.0%} of input {tensor.name!r} clips: "
            f"its values go from {real.min():.4g} to {real.max():.4g}, "
            f"but it holds {low.min():.4g} to {high.max():.4g}"
        )
    return stored


def _zeros(tensor: Tensor) -> np.ndarray:
    limits.check("tensor_bytes", tensor.nbytes, f"input {tensor.name!r}")
    if is_quantized(tensor):
        return as_input(np.zeros(tensor.shape, np.float32), tensor)
    return np.full(tensor.shape, b"" if tensor.dtype == object else 0, tensor.dtype)

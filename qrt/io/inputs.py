"""Files of any kind to the exact arrays that a model takes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from qrt.errors import InputError, naming
from qrt.graph import Tensor, is_quantized
from qrt.io import arrays, audio, images, sources, tables
from qrt.io.files import File, Row
from qrt.io.images import Layout, Normalization
from qrt.limits import limits
from qrt.runtime.values import as_input, to_real

if TYPE_CHECKING:
    from PIL.Image import Image

DEFAULT_NORMALIZATION = Normalization((127.5,), (127.5,), "qrt's default")
MUCH_CLIPPING = 0.05

Files = Sequence[tuple[int, File | Row]]  # each with the position of the input that it feeds


@dataclass(frozen=True)
class Port:
    """An input of a model, with what its metadata or the user says about it."""

    tensor: Tensor
    normalization: Normalization | None = None
    sample_rate: int | None = None
    stored: bool = False  # numbers in text are the stored integers, not real values


@dataclass
class Sample:
    """The inputs of one run."""

    arrays: list[np.ndarray] = field(default_factory=list)  # of the tensors' types, in their order
    notes: list[str] = field(default_factory=list)  # what was assumed in reading them
    assumptions: list[str] = field(default_factory=list)  # the same, for a job to say once
    warnings: list[str] = field(default_factory=list)
    picture: Image | None = None  # the first picture among them, at its full size


def read_sample(ports: Sequence[Port], files: Files) -> Sample:
    """An input without a file gets zeros."""
    sample = Sample()
    tensors = [port.tensor for port in ports]
    found: dict[int, np.ndarray] = {}
    for position, file in files:
        with naming(file.path):
            content = _read(file, ports[position], sample)
            from_text = file.path.suffix.lower() in (*sources.TABLE_SUFFIXES, ".json")
            for at, array in _assign(content, position, tensors).items():
                if at in found:
                    raise InputError(f"input {tensors[at].name!r} is given twice")
                found[at] = _fit(array, ports[at], sample, from_text)
    for at, tensor in enumerate(tensors):
        if at not in found:
            sample.warnings.append(f"no file was given for input {tensor.name!r}, so it is zeros")
        sample.arrays.append(found[at] if at in found else _zeros(tensor))
    return sample


def _read(file: File | Row, port: Port, sample: Sample) -> np.ndarray | dict[str, np.ndarray]:
    if isinstance(file, Row):
        return _read_row(file, port, sample)
    suffix, data = file.path.suffix.lower(), file.data
    if not data:
        raise InputError("the file is empty")
    if suffix in images.FORMATS:
        return _from_picture(images.open_picture(data), port, sample)
    if suffix in audio.SUFFIXES:
        return _read_sound(data, port, sample)
    if suffix in sources.NUMPY_SUFFIXES:
        return arrays.parse_numpy(data)
    if suffix in sources.TABLE_SUFFIXES:
        table = tables.parse_table(data)
        if min(table.shape) > 1 and (table[0] == np.arange(table.shape[1])).all():
            sample.warnings.append(
                "the first row counts from 0, as pandas heads its columns, but is read as data: "
                "if it is a header, remove it"
            )
        return table
    if suffix == ".json":
        return tables.parse_json(data)
    if suffix in arrays.RAW_SUFFIXES:
        return arrays.parse_raw(data, port.tensor)
    raise InputError(f"its name must end in one of {' '.join(sources.SUFFIXES)}")


def _read_row(row: Row, port: Port, sample: Sample) -> np.ndarray | dict[str, np.ndarray]:
    """Datasets keep pictures as uint8, and these give what the same pictures in files would."""
    (array, *others), tensor = row.arrays.values(), port.tensor
    is_picture = array.dtype == np.uint8 and array.ndim > 1 and array.shape[2:] in ((), (1,), (3,))
    if others or not is_picture or port.stored or not Layout.of(tensor):
        return dict(row.arrays)
    from PIL import Image

    pixels = array[..., 0] if array.shape[2:] == (1,) else array
    return _from_picture(Image.fromarray(pixels).convert("RGB"), port, sample)


def _from_picture(picture: Image, port: Port, sample: Sample) -> np.ndarray:
    tensor = port.tensor
    layout = Layout.of(tensor)
    if layout is None:
        raise InputError(f"input {tensor.name!r} takes {tensor}, which is not a picture's shape")
    sample.picture = sample.picture or picture
    pixels = layout.pixels(picture)
    values, rule = _pixel_values(pixels, port)
    height, width, channels = pixels.shape
    sample.assumptions.append(f"pictures are scaled as: {rule}")
    sample.notes.append(
        f"{picture.width}x{picture.height} picture to {width}x{height} "
        f"{'grey' if channels == 1 else 'RGB'}; {rule}"
    )
    return layout.arrange(values, tensor)


def _pixel_values(pixels: np.ndarray, port: Port) -> tuple[np.ndarray, str]:
    """Real or stored values, and the rule that made them."""
    tensor, normalization = port.tensor, port.normalization
    if tensor.dtype.kind == "f" or (is_quantized(tensor) and tensor.dtype.itemsize > 1):
        normalization = normalization or DEFAULT_NORMALIZATION
        return normalization(pixels), str(normalization)
    # An 8-bit input was calibrated on the range of its pictures, however they were normalized.
    offset = 128 if tensor.dtype == np.int8 else 0
    shifted = (pixels.astype(np.int16) - offset).astype(tensor.dtype)
    if normalization is None:
        return shifted, f"{'pixel - 128' if offset else 'pixels as they are'}, by qrt's default"
    quantization = tensor.quantization
    if quantization is None:
        return np.rint(normalization(pixels)), str(normalization)
    # Where the rule only restates that, its rounding would move some pixels by one step.
    ends = np.array([[0], [255]]).repeat(pixels.shape[-1], axis=1)
    steps = normalization(ends) / quantization.scale + quantization.zero_point
    if np.abs(steps - (ends - offset)).max() < 1.01:
        return shifted, str(normalization)
    return normalization(pixels), str(normalization)


def _read_sound(data: bytes, port: Port, sample: Sample) -> np.ndarray:
    sound = audio.open_sound(data)
    samples = audio.waveform(sound, port.tensor, port.sample_rate)
    note = f"{len(samples)} samples at {sound.rate} Hz"
    if samples.size < sound.samples.size:
        note += ", mixed down to mono"
    if not port.sample_rate:
        note += "; the model states no sample rate, so this one is unchecked (see --sample-rate)"
    sample.notes.append(note)
    if port.tensor.dtype == np.int16 and not is_quantized(port.tensor):
        return np.rint(samples * 32768).clip(-32768, 32767)
    return samples


def _assign(
    content: np.ndarray | dict[str, np.ndarray], position: int, tensors: Sequence[Tensor]
) -> dict[int, np.ndarray]:
    """An archive's arrays go to inputs by name. `arr_0` is what numpy.savez calls the first."""
    if isinstance(content, np.ndarray):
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
    tensor = port.tensor
    array = arrays.fit_shape(array, tensor)
    if not is_quantized(tensor) or port.stored or array.dtype.kind not in "fiu":
        return arrays.fit_type(array, tensor)
    if from_text:  # which cannot tell 1 from 1.0
        note = f"numbers for {tensor.name!r} are read as real values (see --stored)"
        sample.notes.append(note)
        sample.assumptions.append(note)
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

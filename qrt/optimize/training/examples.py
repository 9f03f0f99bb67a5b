"""The task that reads one example for training, on any of a job's threads."""

from __future__ import annotations

import hashlib

import numpy as np

from qrt.errors import InputError
from qrt.graph import is_quantized
from qrt.io.images import Layout
from qrt.io.inputs import Files, read_sample
from qrt.io.pixels import DEFAULT_NORMALIZATION
from qrt.io.samples import Port
from qrt.optimize.training.inputs import as_samples
from qrt.predict.job import Record
from qrt.predict.loaded import LoadedModel


def read_example(model: LoadedModel, files: Files) -> Record:
    sample = read_sample(model.ports, files)
    arrays = sample.arrays
    inputs = arrays[0] if len(arrays) == 1 else arrays  # as a Trainer takes them
    if (count := len(as_samples(inputs, model.inputs)[0])) > 1:
        raise InputError(f"it holds {count} samples: give each a file of its own")
    pictured = enumerate(model.ports) if sample.picture else ()
    return {
        "inputs": inputs,
        "digest": hashlib.sha256(b"".join(map(_content, arrays))).hexdigest(),
        "normalizations": {
            at: _normalization(port) for at, port in pictured if Layout.of(port.tensor)
        },
        "assumptions": sample.assumptions,
        "warnings": sample.warnings,
    }


def _content(array: np.ndarray) -> bytes:
    return b"\0".join(array.flat) if array.dtype == object else array.tobytes()


def _normalization(port: Port) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and the std that pictures were read with, also where that was by default."""
    tensor, given = port.tensor, port.normalization
    if given or tensor.dtype.kind == "f" or (is_quantized(tensor) and tensor.dtype.itemsize > 1):
        given = given or DEFAULT_NORMALIZATION
        return tuple(given.mean), tuple(given.std)
    offset = 128 if tensor.dtype == np.int8 else 0  # The pixels span the type's range.
    if tensor.quantization is None:
        return (offset,), (1,)
    return (offset + tensor.quantization.zero_point,), (1 / tensor.quantization.scale,)

"""From older checkpoints to today's: what their runs took for granted is written down."""

from __future__ import annotations

import contextlib
from dataclasses import asdict
from typing import Any

import numpy as np

from qrt.graph import Graph, Model, is_quantized
from qrt.io.picture_layout import Normalization
from qrt.io.pixel_scales import USUAL_SCALES
from qrt.optimize.training.anatomy import Anatomy
from qrt.optimize.training.checkpoint import VERSION, Checkpoint
from qrt.optimize.training.fitting import Epoch
from qrt.optimize.training.head import Attachment, find_head, last_computation
from qrt.predict.loaded import LoadedModel

# Version 2 has gained these settings. A run from before them had these values.
_LATER_SETTINGS: dict[str, dict[str, Any]] = {
    "trainer": {"task": "classification"},
    "run": {"balance": False, "flip": False, "crop": False},
}


def migrated(checkpoint: Checkpoint, model: Model) -> Checkpoint:
    if checkpoint.header["version"] < VERSION:
        checkpoint = _from_version_1(checkpoint, model)
    header = dict(checkpoint.header)
    for section, defaults in _LATER_SETTINGS.items():
        if isinstance(header.get(section), dict):
            header[section] = defaults | header[section]
    return Checkpoint(header, checkpoint.arrays)


def _from_version_1(checkpoint: Checkpoint, model: Model) -> Checkpoint:
    mean = checkpoint.arrays.get("head_mean")
    head = None if mean is None else _attachment(model.graphs[0], mean.size)
    added: dict[str, Any] = {"anatomy": asdict(Anatomy(0, head, trains_front_end=True))}
    if "run" in checkpoint.header:
        # Its digest is of a sound's first window, and of all the splits of a manifest.
        added |= {"has_comparable_digest": False, "has_validation_split": False}
        added["pixel_scale"] = _pixel_scale(LoadedModel(model))
        with contextlib.suppress(LookupError, TypeError):  # Resuming reports the damage.
            added["progress"] = _with_best_epoch(checkpoint.header["progress"])
    return Checkpoint({**checkpoint.header, **added, "version": VERSION}, checkpoint.arrays)


def _with_best_epoch(progress: dict[str, Any]) -> dict[str, Any]:
    epochs = [Epoch(**epoch) for epoch in progress["epochs"]]
    return {"best": max(epochs, key=Epoch.rank).epoch if epochs else 0, **progress}


def _attachment(graph: Graph, depth: int) -> Attachment:
    """By the shapes in the file, and with the channels taken to be last."""
    if head := find_head(graph):
        return Attachment(head.features, (), depth)
    _, (features, *_) = last_computation(graph)
    return Attachment(features, tuple(range(1, len(graph.tensors[features].shape) - 1)), depth)


def _pixel_scale(model: LoadedModel) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
    """Unless the model said otherwise, pixels spanned an 8-bit input's range, or else -1 to 1."""
    port = model.ports[0]
    if not port.scales:
        return None
    tensor, grid = port.tensor, port.tensor.quantization
    scale = port.scale if port.scale.is_stated else model.convention(tensor)[0]
    if scale is None and is_quantized(tensor) and grid and tensor.dtype.itemsize == 1:
        scale = Normalization((grid.zero_point - np.iinfo(tensor.dtype).min,), (1 / grid.scale,))
    elif scale is None:
        is_real = tensor.dtype.kind == "f" or is_quantized(tensor)
        scale = USUAL_SCALES["-1..1"] if is_real else port.scale
    return scale.mean, scale.std

"""The inputs of one forward pass, other than its cache."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from qrt.errors import ModelError, UnsupportedError
from qrt.format import load
from qrt.format.files import ModelFile
from qrt.graph import Tensor
from qrt.graph.kv_cache import masked_value
from qrt.language.dataflow import Padding
from qrt.language.signatures import ROLES, DecoderSpec
from qrt.language.steps import Step
from qrt.runtime.executor import Executor

# The model in the container that makes each kind of embedding.
_EMBEDDERS = {
    "embeddings": "TF_LITE_EMBEDDER",
    "per_layer_embeddings": "TF_LITE_PER_LAYER_EMBEDDER",
}


class Inputs:
    def __init__(
        self, spec: DecoderSpec, file: ModelFile, sliding_window: int, options: Mapping[str, Any]
    ) -> None:
        roles = {ROLES[name] for forward in spec.forwards for name in forward.inputs}
        self._embedders = {}
        for role in sorted(roles & _EMBEDDERS.keys()):
            name = _EMBEDDERS[role]
            if name not in file.parts:
                raise ModelError(f"it takes {role}, so it needs a container that also has {name}")
            self._embedders[role] = _Embedder(file.part(name), options)
        if "local_mask" in roles and sliding_window <= 0:
            raise UnsupportedError("it takes a local mask, but does not state its sliding window")
        self._sliding_window = sliding_window

    @property
    def executors(self) -> list[Executor]:
        return [x for embedder in self._embedders.values() for x in embedder.by_length.values()]

    def of(self, step: Step, slots: int) -> dict[str, np.ndarray]:
        """Masks with a column for each position get the first `slots` of them."""
        forward, padding = step.forward, step.forward.padding or Padding()
        tokens = np.full(forward.length, padding.token)
        tokens[: len(step.tokens)] = step.tokens
        return {name: self._input(name, step, tokens, slots) for name in forward.inputs}

    def _input(self, name: str, step: Step, tokens: np.ndarray, slots: int) -> np.ndarray:
        role, tensor, padding = ROLES[name], step.forward.inputs[name], step.forward.padding
        positions = np.arange(step.start, step.end)
        if role == "tokens":
            return _fitted(tokens.astype(tensor.dtype), tensor)
        if role == "positions":
            if padding and padding.is_told_by_position:
                positions[len(step.tokens) :] = 0
            return _fitted(positions.astype(tensor.dtype), tensor)
        if role == "span":  # where the cache's update starts and ends, and where its keys end
            span, end = np.zeros(tensor.shape, tensor.dtype), step.start + len(step.tokens)
            span.flat[:3] = step.start, end, end
            return span
        if role in _EMBEDDERS:
            return _fitted(self._embedders[role].embed(tokens), tensor)
        if name in step.forward.slot_masks:
            tensor = replace(tensor, shape=(*tensor.shape[:-1], slots))
        elif role == "local_mask":
            return _mask(ring_mask(positions, tensor.shape[-1], self._sliding_window), tensor)
        keys = np.arange(tensor.shape[-1])
        visible = keys <= positions[:, None]
        if role == "local_mask":
            visible &= keys > positions[:, None] - self._sliding_window
        return _mask(visible, tensor)


class _Embedder:
    """A model from tokens to embeddings, with a signature for one token and maybe for more."""

    def __init__(self, file: ModelFile, options: Mapping[str, Any]) -> None:
        model = load(file)
        first = Executor(model, **options)
        executors = [first.with_signature(key) for key in model.signatures] or [first]
        self.by_length = {e.inputs[0].size: e for e in executors if len(e.inputs) == 1}
        if 1 not in self.by_length:
            raise ModelError(f"{file.name} has no signature for one token")

    def embed(self, tokens: np.ndarray) -> np.ndarray:
        length = len(tokens) if len(tokens) in self.by_length else 1
        executor = self.by_length[length]
        (tensor,) = executor.inputs
        groups = tokens.astype(tensor.dtype).reshape(-1, *tensor.shape)
        return np.stack([executor.run(group).real() for group in groups])


def ring_mask(positions: np.ndarray, width: int, window: int) -> np.ndarray:
    """Which keys of a ring buffer each position sees.

    Decoding sees the ring with its own token written. Prefill sees the ring as it was, followed
    by its own tokens.
    """
    appended = positions if len(positions) > 1 else positions[:0]
    slots, newest = width - len(appended), positions[-1] - len(appended)
    keys = np.concatenate([newest - (newest - np.arange(slots)) % max(slots, 1), appended])
    age = positions[:, None] - keys
    return (keys >= 0) & (age >= 0) & (age < window)


def _mask(visible: np.ndarray, tensor: Tensor) -> np.ndarray:
    if tensor.dtype == bool:
        return _fitted(visible, tensor)
    return _fitted(np.where(visible, np.float32(0), masked_value(np.dtype(np.float32))), tensor)


def _fitted(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    """A model for a batch gets the same sequence in every row."""
    if values.size == tensor.size:
        return values.reshape(tensor.shape)
    if not tensor.shape or values.size * tensor.shape[0] != tensor.size:
        raise ModelError(f"its input {tensor.name!r} is {tensor}, which fits none of the others")
    return np.repeat(values.reshape(1, *tensor.shape[1:]), tensor.shape[0], axis=0)

"""The inputs of one forward pass, other than its cache."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from qrt.errors import ModelError, UnsupportedError
from qrt.format import load
from qrt.format.files import ModelFile
from qrt.graph import Tensor
from qrt.language.signatures import ROLES, DecoderSpec, Forward
from qrt.runtime.executor import Executor

# The model in the container that makes each kind of embedding.
_EMBEDDERS = {
    "embeddings": "TF_LITE_EMBEDDER",
    "per_layer_embeddings": "TF_LITE_PER_LAYER_EMBEDDER",
}
# A masked score, as a share of the type's lowest value. It is finite, as LiteRT-LM's is, since
# a graph may multiply its mask.
_MASKED = 0.7


class Inputs:
    def __init__(
        self, spec: DecoderSpec, file: ModelFile, sliding_window: int, options: Mapping[str, Any]
    ) -> None:
        roles = {
            ROLES[name] for forward in (spec.decode, *spec.prefills) for name in forward.inputs
        }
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

    def of(self, forward: Forward, tokens: np.ndarray, start: int) -> dict[str, np.ndarray]:
        """For `forward.length` tokens from position `start` on."""
        positions = np.arange(start, start + forward.length)
        return {
            name: self._input(ROLES[name], tensor, tokens, positions)
            for name, tensor in forward.inputs.items()
        }

    def _input(
        self, role: str, tensor: Tensor, tokens: np.ndarray, positions: np.ndarray
    ) -> np.ndarray:
        if role == "tokens":
            return _fitted(tokens.astype(tensor.dtype), tensor)
        if role == "positions":
            return _fitted(positions.astype(tensor.dtype), tensor)
        if role == "mask":
            return _mask(np.arange(tensor.shape[-1]) <= positions[:, None], tensor)
        if role == "local_mask":
            return _mask(ring_mask(positions, tensor.shape[-1], self._sliding_window), tensor)
        if role == "span":  # where the cache's update starts and ends, and where its keys end
            span = np.zeros(tensor.shape, tensor.dtype)
            span.flat[:3] = positions[0], positions[-1] + 1, positions[-1] + 1
            return span
        return _fitted(self._embedders[role].embed(tokens), tensor)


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
    real = tensor.dtype.type if tensor.dtype.kind == "f" else np.float32
    return _fitted(np.where(visible, real(0), real(_MASKED * np.finfo(real).min)), tensor)


def _fitted(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    """A model for a batch gets the same sequence in every row."""
    if values.size == tensor.size:
        return values.reshape(tensor.shape)
    if not tensor.shape or values.size * tensor.shape[0] != tensor.size:
        raise ModelError(f"its input {tensor.name!r} is {tensor}, which fits none of the others")
    return np.repeat(values.reshape(1, *tensor.shape[1:]), tensor.shape[0], axis=0)

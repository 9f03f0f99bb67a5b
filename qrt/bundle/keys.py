"""The cache's keys. Each hashes what is known before planning, and all that could change a plan."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from qrt import on_demand
from qrt.bundle.release import release
from qrt.graph import Model
from qrt.mapping import chunks

if TYPE_CHECKING:
    import hashlib

    import blake3
else:
    blake3, hashlib = on_demand.Module("blake3"), on_demand.Module("hashlib")

_KEY_DIGITS = 40

_model_keys: weakref.WeakKeyDictionary[Model, dict[str, str]] = weakref.WeakKeyDictionary()


@functools.cache
def hash_names() -> tuple[str, ...]:
    """The quickest first. BLAKE3 is as hard to forge as SHA-256, and keeps up with memory."""
    try:
        return blake3.blake3.name, "sha256"
    except ImportError:  # It has no wheel for some systems, and a small install leaves it out.
        return ("sha256",)


def hasher(start: bytes = b"", name: str | None = None) -> Any:
    return (hashlib.sha256 if (name or hash_names()[0]) == "sha256" else blake3.blake3)(start)


def key_of(*parts: object) -> str:
    """Of bytes, of arrays, and of values whose repr says all about them."""
    digest = hasher()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(repr((part.dtype.str, part.shape)).encode())
            part = np.ascontiguousarray(part).reshape(-1).view(np.uint8).data
        content = part if isinstance(part, (bytes, memoryview)) else repr(part).encode()
        digest.update(len(content).to_bytes(8, "little"))
        digest.update(content)
    return digest.hexdigest()[:_KEY_DIGITS]


def model_key(model: Model, hash_name: str | None = None) -> str:
    """Of its content, since a file can change and keep its name, size and time."""
    known, hash_name = _model_keys.setdefault(model, {}), hash_name or hash_names()[0]
    if hash_name not in known:
        digest = hasher(name=hash_name)
        for name, content in model.contents.items():
            digest.update(repr((name, len(content))).encode())
            for chunk in chunks(content):
                digest.update(chunk)
        known[hash_name] = digest.hexdigest()[:_KEY_DIGITS]
    return known[hash_name]


def code_key() -> str:
    """Of the source that plans, and of the Python and NumPy that compute its tables."""
    return key_of(release(), sys.version, np.__version__)

"""The file of `qrt compile`: Bundles for one or more models and targets, with their segments.

Every release can read its start: the identifier, the file's size, a CRC-32 of all that follows
these, and a label as JSON, which says how the file was made. Sections come next: an index as JSON,
the Bundles and the segments. Slack ends it, so that it can be run from a mapping.
"""

from __future__ import annotations

import functools
import json
import os
import stat
import struct
import weakref
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qrt.bundle import keys, sections
from qrt.bundle.bundle import Bundle
from qrt.bundle.release import release
from qrt.bundle.spaces import SLACK, aligned, read_or_map
from qrt.errors import InputError, naming
from qrt.format.files import PRECOMPILED
from qrt.graph import Model
from qrt.mapping import chunks

_ENVELOPE = struct.Struct("<8sQII")  # Its last field is the label's size.
_CHECKED_FROM = 20


def pieces(bundles: Mapping[Model, Sequence[Bundle]], options: Sequence[str]) -> sections.Pieces:
    """`options` are those of the command that would make it again."""
    listed = [(model, bundle) for model, own in bundles.items() for bundle in own]
    segments = {name: x for _, bundle in listed for name, x in bundle.segments.items()}
    # The reader may lack the quicker hash function.
    digests = {x: [keys.model_key(x, name) for name in keys.hash_names()] for x in bundles}
    index = {
        "hashes": keys.hash_names(),
        "bundles": [
            (digests[model], bundle.target and bundle.target.name) for model, bundle in listed
        ],
        "segments": [*segments],
    }
    parts = [[json.dumps(index).encode()], *(bundle.pieces() for _, bundle in listed)]
    body = [*sections.joined([*parts, *([x] for x in segments.values())]), bytes(SLACK)]
    sizes = [len(model.content) for model in bundles]
    label = json.dumps({"release": release(), "options": options, "model_sizes": sizes}).encode()
    label = label.ljust(aligned(_ENVELOPE.size + len(label)) - _ENVELOPE.size)
    size, checksum = _ENVELOPE.size + len(label) + sections.size_of(body), 0
    for piece in _ENVELOPE.pack(b"", 0, 0, len(label))[_CHECKED_FROM:], label, *body:
        checksum = zlib.crc32(piece, checksum)
    return [_ENVELOPE.pack(PRECOMPILED, size, checksum, len(label)), label, *body]


class PrecompiledFile:
    """One that has been found whole. Only its attributes can be read of another release's."""

    def __init__(self, path: str, content: memoryview) -> None:
        label_end = _ENVELOPE.size + _ENVELOPE.unpack_from(content)[-1]
        label = json.loads(bytes(content[_ENVELOPE.size : label_end]))
        self.path, self._body = path, np.frombuffer(content, np.uint8)[label_end:]
        self.release: str = label["release"]
        self.options: list[str] = label["options"]
        self.model_sizes: list[int] = label["model_sizes"]

    def targets(self, model: Model) -> list[str]:
        """The names of those that it has for the model."""
        return [*self._numbers(model)]

    def bundle(self, model: Model, target: str) -> Bundle:
        _, *parts = sections.split(self._body)
        segments = dict(zip(self._index["segments"], parts[len(self._index["bundles"]) :]))
        bundle = Bundle.read(parts[self._numbers(model)[target]], segments.get)
        assert bundle
        return bundle

    @functools.cached_property
    def _index(self) -> Any:
        return json.loads(sections.split(self._body)[0].tobytes())

    def _numbers(self, model: Model) -> dict[str, int]:
        hash_name = next(name for name in keys.hash_names() if name in self._index["hashes"])
        digest, listed = keys.model_key(model, hash_name), enumerate(self._index["bundles"])
        return {target: number for number, (digests, target) in listed if digest in digests}


_open: weakref.WeakValueDictionary[object, PrecompiledFile] = weakref.WeakValueDictionary()


def open_precompiled(path: str) -> PrecompiledFile:
    """A file that is in use, and has not changed, is mapped and checked only once."""
    with naming(path):
        try:
            if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a pipe would wait for ever.
                raise FileNotFoundError
            with open(path, "rb") as file:
                if file.read(len(PRECOMPILED)) != PRECOMPILED:
                    raise InputError("it is no file of `qrt compile`, or its start is damaged")
                status = os.fstat(file.fileno())
                identity = path, status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
                if (found := _open.get(identity)) is None:
                    found = _open[identity] = PrecompiledFile(path, _checked(read_or_map(file)))
                return found
        except FileNotFoundError:
            raise InputError("there is no such file: `qrt compile` makes one") from None
        except OSError as error:
            raise InputError(f"cannot read the file: {error.strerror}") from error


def _checked(content: memoryview) -> memoryview:
    if len(content) >= _ENVELOPE.size:
        _, size, expected, _ = _ENVELOPE.unpack_from(content)
        checksum = 0
        for chunk in chunks(content[_CHECKED_FROM:]):
            checksum = zlib.crc32(chunk, checksum)
        if (size, checksum) == (len(content), expected):
            return content
    raise InputError("it is damaged or cut short: copy it again, or remake it with `qrt compile`")

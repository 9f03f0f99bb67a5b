"""The ways in which a model may be run, each as the requests that its Executor would make."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from qrt.bundle.request import Request
from qrt.errors import InputError, ModelError, UnsupportedError
from qrt.format.files import ModelFile
from qrt.graph import Model, Tensor
from qrt.language.config import read_config
from qrt.language.decoder import Decoder
from qrt.language.signatures import decoder_spec
from qrt.numerics import GENERATING
from qrt.planning.support import require_supported, unsupported_operators
from qrt.runtime.executor import Executor, dispatcher_of


class Entry(NamedTuple):
    model: Model
    request: Request  # for the file's own shapes
    inputs: Sequence[Tensor]
    names: Sequence[set[str]]  # by which a user may know each input


Keys = Sequence[str | None]
"""Of signatures. None stands for the first graph."""


def supported_signatures(model: Model, notes: list[str], *, may_be_none: bool) -> Keys:
    """A model may have others that nobody runs here, as for saving a checkpoint through Flex."""
    keys = [*model.signatures, None]
    lacking = {key: unsupported_operators(model, model.signature(key).graph) for key in keys}
    if all(lacking.values()):
        if may_be_none:  # Only a Generator runs an export that computes in float16.
            return []
        require_supported(model, 0)
    for key in model.signatures:
        if lacking[key]:
            notes.append(f"signature {key!r} is left out: qrt lacks {', '.join(lacking[key])}")
    return [key for key in keys if not lacking[key]]


def plain_entries(model: Model, keys: Keys, numerics: str) -> Iterator[Entry]:
    for key in keys:
        entry = entry_of(Executor(model, jit=False, numerics=numerics, signature=key))
        yield entry
        # The drop-in returns all of the graph's outputs, which a signature may not.
        outputs = model.graphs[entry.request.graph].outputs
        yield entry._replace(request=entry.request._replace(outputs=outputs))


def entries_with(
    model: Model,
    keys: Keys,
    numerics: str,
    outputs: Sequence[str | int],
    feedback: Mapping[str, str],
) -> list[Entry]:
    """Of each signature that has these tensors."""
    options: dict[str, Any] = {"outputs": outputs or None, "feedback": feedback or None}
    entries, errors = [], []
    for key in keys:
        try:
            entries.append(
                entry_of(Executor(model, jit=False, numerics=numerics, signature=key, **options))
            )
        except InputError as error:
            errors.append(error)
    if not entries:
        raise errors[0]
    return entries


def generator_entries(file: ModelFile, model: Model) -> list[Entry]:
    """Those of a language model, and of the models in its container that embed its tokens."""
    try:
        decoder_spec(model)
    except (ModelError, UnsupportedError):
        return []
    options = {"jit": False, "numerics": GENERATING.name}
    sliding_window = read_config(file.parts).sliding_window
    try:
        decoder = Decoder(file, sliding_window, options)
    except (ModelError, UnsupportedError):  # No Generator would take it.
        return []
    forwards = [Entry(own, request, (), ()) for own, request in decoder.requests]
    return [*forwards, *map(entry_of, decoder.embedders)]


def entry_of(executor: Executor) -> Entry:
    dispatcher = dispatcher_of(executor)
    model, request = dispatcher.model, dispatcher.request
    aliases = [
        (name, dispatcher.graph.tensors[at])
        for signature in model.signatures.values()
        if signature.graph == request.graph
        for name, at in signature.inputs.items()
    ]
    names = [
        {str(position), tensor.name, *(name for name, own in aliases if own is tensor)}
        for position, tensor in enumerate(dispatcher.inputs)
    ]
    shapes = tuple(tensor.shape for tensor in dispatcher.inputs)
    return Entry(model, request._replace(shapes=shapes), dispatcher.inputs, names)

"""A model opened for a command: its Executor, its ends, and what it says about them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from qrt.errors import ModelError
from qrt.format import load
from qrt.format.files import file_at
from qrt.format.metadata import Metadata, TensorMetadata, read_metadata
from qrt.format.ultralytics import Export, read_export
from qrt.graph import Signature, Tensor
from qrt.graph.calls import has_state
from qrt.io.images import Fit, Layout, Normalization
from qrt.io.samples import Port
from qrt.io.sources import AliasedInput
from qrt.predict.decoders import movenet, yolo
from qrt.predict.heads import Head, calibration_of, labels_by_output, producer
from qrt.runtime.executor import Executor


@dataclass(frozen=True)
class ModelOptions:
    """The Executor's arguments."""

    threads: int | None = None
    numerics: str = "tflite"
    jit: bool = True
    signature: str | None = None


@dataclass(frozen=True)
class InputOptions:
    """What the user says about the inputs. It overrides the model's metadata."""

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    sample_rate: int | None = None
    stored: bool = False
    window: float | None = None
    hop: float | None = None
    decoder: str | None = None  # which also says how a picture goes in


class LoadedModel:
    """To read the inputs that a user named:

    for source in find_sources(arguments, model.inputs):
        sample = read_sample(model.ports, source.read())
        model.executor.run(*sample.arrays)
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | bytes,
        options: ModelOptions | None = None,
        input_options: InputOptions | None = None,
    ) -> None:
        self.options = options or ModelOptions()
        self.input_options = input_options or InputOptions()
        self.model = load(source)
        self.executor = Executor(self.model, **asdict(self.options))
        self.inputs, self.outputs = self.executor.inputs, self.executor.outputs
        self.warnings: list[str] = []  # about metadata that could not be used, once it is asked for
        self._path = None if isinstance(source, bytes) else Path(source)
        self._signature = self.model.signature(self.options.signature)
        self.graph_index = self._signature.graph
        self.graph = self.model.graphs[self.graph_index]
        if self.options.signature is None and len(self.model.signatures) == 1:
            self.inputs = self._aliased(*self.model.signatures.values())

    def _aliased(self, signature: Signature) -> tuple[Tensor, ...]:
        aliases = {at: name for name, at in signature.inputs.items() if signature.graph == 0}
        return tuple(
            AliasedInput(**vars(tensor), alias=aliases[at]) if at in aliases else tensor
            for at, tensor in zip(self.graph.inputs, self.inputs)
        )

    @property
    def files(self) -> list[Path]:
        """Those that the model consists of, and that no output may replace."""
        return [file_at(self._path), *self._path.rglob("*")] if self._path else []

    @property
    def output_indices(self) -> list[int]:
        """Where `outputs` are among the graph's tensors."""
        if self._signature.outputs:
            return [self._signature.outputs[tensor.name] for tensor in self.outputs]
        return list(self.graph.outputs)

    @cached_property
    def has_state(self) -> bool:
        return has_state(self.model, self.graph_index)

    @cached_property
    def ports(self) -> list[Port]:
        options, described = self.input_options, self._metadata
        ports = []
        for at, tensor in enumerate(self.inputs):
            said = described.inputs[at] if described else TensorMetadata()
            normalization, fit = self._convention(tensor)
            if options.mean or options.std:
                mean, std = options.mean or (0,), options.std or (1,)
                normalization = Normalization(mean, std, "--mean and --std")
            elif said.mean:
                normalization = Normalization(said.mean, said.std, "the model's metadata")
            rate = options.sample_rate or said.sample_rate
            port = Port(
                tensor, normalization, rate, options.stored, fit, options.window, options.hop
            )
            ports.append(port)
        return ports

    @cached_property
    def heads(self) -> list[Head]:
        """One for each of `outputs`."""
        heads = [
            Head(tensor, *producer(self.graph, index))
            for tensor, index in zip(self.outputs, self.output_indices)
        ]
        if (metadata := self._metadata) is None:
            return heads
        labels, are_owned = labels_by_output(metadata, self.export, self.warnings)
        for position, index in enumerate(self.output_indices):
            if index in self.graph.outputs:  # in whose order the metadata is
                at = self.graph.outputs.index(index)
                heads[position] = replace(
                    heads[position],
                    labels=labels[at],
                    owns_labels=are_owned,
                    calibration=calibration_of(metadata, metadata.outputs[at], self.warnings),
                    threshold=metadata.outputs[at].threshold,
                )
        return heads

    @property
    def labels(self) -> Mapping[int, str]:
        """Of the first output that has any."""
        return next((head.labels for head in self.heads if head.labels), {})

    @cached_property
    def export(self) -> Export | None:
        return _export(self._metadata, self.warnings) if self._metadata else None

    @cached_property
    def _metadata(self) -> Metadata | None:
        """It describes the first graph only, and a model runs well without it."""
        try:
            return read_metadata(self.model) if self.graph is self.model.graphs[0] else None
        except ModelError as error:
            self.warnings.append(f"{error}; it is ignored")
            return None

    def _convention(self, tensor: Tensor) -> tuple[Normalization | None, Fit]:
        """How a known family of models takes its pictures."""
        layout, chosen = Layout.of(tensor), self.input_options.decoder
        if layout is None:
            return None, "stretch"
        if self.export and self.export.task == "classify":
            return yolo.NORMALIZATION, "crop"
        if self.export:
            return yolo.NORMALIZATION, "stretch" if self.export.is_detr else "letterbox"
        shapes, size = [x.shape for x in self.outputs], (layout.height or 0, layout.width or 0)
        if chosen == "yolo" or (chosen is None and yolo.has_shapes(shapes, size)):
            return yolo.NORMALIZATION, "letterbox"
        if movenet.has_shapes(shapes) and tensor.dtype.kind == "f":
            return movenet.NORMALIZATION, "stretch"
        return None, "stretch"


def labels_in(metadata: Metadata, warnings: list[str]) -> Mapping[int, str]:
    """Of the first output that has any."""
    labels, _ = labels_by_output(metadata, _export(metadata, warnings), warnings)
    return next(filter(None, labels), {})


def _export(metadata: Metadata, warnings: list[str]) -> Export | None:
    try:
        return read_export(metadata.files)
    except ModelError as error:
        warnings.append(f"{error}; it is ignored")
        return None

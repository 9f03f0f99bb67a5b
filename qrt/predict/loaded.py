"""A model opened for a command: its Executor, its ends, and what it says about them."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path

from qrt.errors import ModelError, OptionError
from qrt.format.archive import Archive
from qrt.format.files import ModelFile, file_at
from qrt.format.metadata import Fit, Metadata, TensorMetadata, read_metadata
from qrt.format.model import load_with_file
from qrt.format.ultralytics import Export, read_export
from qrt.graph import Model, Signature, Tensor, is_quantized
from qrt.graph.calls import has_state
from qrt.io.frame_resizer import FrameResizer
from qrt.io.front_end import FrontEnd, FrontEndFile
from qrt.io.picture_layout import Normalization, PictureLayout
from qrt.io.pixel_scales import fits_range
from qrt.io.samples import Port
from qrt.io.sources import AliasedInput, Source, find_sources, position_of
from qrt.io.text import TextInputs
from qrt.numerics import FLOAT32
from qrt.predict import origins
from qrt.predict.decoders import fomo, movenet, yolo, yolo_forms
from qrt.predict.first_layer import has_weights, is_flat_picture, scales_in_graph
from qrt.predict.heads import (
    SSD_OPERATOR,
    Head,
    UnreadableCalibration,
    calibration_of,
    labels_by_output,
    producer,
)
from qrt.runtime.executor import Executor, uses_jit
from qrt.tokenizing.files import TokenizerFile, own_tokenizer


@dataclass(frozen=True)
class ModelOptions:
    """The Executor's arguments."""

    threads: int | None = None
    numerics: str = "default"
    jit: bool = True
    signature: str | None = None
    compiled: tuple[str, ...] = ()
    precision: str = FLOAT32


@dataclass(frozen=True)
class InputOptions:
    """What the user says about the inputs. It overrides the model's metadata."""

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    sample_rate: int | None = None
    stored: bool = False
    fit: Fit | None = None
    fps: float | None = None
    window: float | None = None
    hop: float | None = None
    front_end: FrontEndFile | None = None
    frame_hop: float | None = None
    decoder: str | None = None  # which also says how a picture goes in
    zeros: tuple[str, ...] = ()  # the inputs that are zeros, by name or position
    any_rate: bool = False  # the work is right at any rate or scale, as timing it is
    tokenizer: TokenizerFile | None = None
    padded_length: int | None = None  # of texts, where the model leaves that free
    # What data or a twin left of the model's pixel scales, by an input's position.
    scales: Mapping[int, tuple[Normalization, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Description:
    """What a model says about itself, as far as that can be read."""

    metadata: Metadata | None = None
    export: Export | None = None
    damage: str = ""  # why the rest cannot


class LoadedModel:
    """To read the inputs that a user named:

    for source in model.find_sources(arguments):
        for sample in read_steps(model.ports, source.read()):
            model.executor.run(*sample.arrays)
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | bytes | Model | ModelFile,
        options: ModelOptions | None = None,
        input_options: InputOptions | None = None,
        *,
        or_largest: bool = False,
    ) -> None:
        self.options = options or ModelOptions()
        self.input_options = input_options or InputOptions()
        if isinstance(source, Model):
            self.model, self.file = source, ModelFile(source.content)
        else:
            self.model, self.file = load_with_file(source, or_largest=or_largest)
        self.executor = Executor(self.model, **asdict(self.options))
        self.inputs, self.outputs = self.executor.inputs, self.executor.outputs
        self.warnings: list[str] = []  # about metadata that could not be used, once it is asked for
        self._path = Path(source) if isinstance(source, (str, os.PathLike)) else None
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
        own = [file_at(self._path), *self._path.rglob("*")] if self._path else []
        tokenizer, front_end = self.input_options.tokenizer, self.input_options.front_end
        own += [front_end.path] if front_end and front_end.path else []
        return [*own, Path(tokenizer.name)] if tokenizer else own

    @property
    def input_indices(self) -> list[int]:
        """Where `inputs` are among the graph's tensors."""
        if self._signature.inputs:
            return [self._signature.inputs[tensor.name] for tensor in self.inputs]
        return list(self.graph.inputs)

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
    def tokenizer(self) -> TokenizerFile | None:
        if self.input_options.tokenizer:
            return self.input_options.tokenizer
        return own_tokenizer(self.file.parts, self._description.metadata)

    @cached_property
    def text(self) -> TextInputs | None:
        """None unless the model has a tokenizer, or takes one string."""
        takes_a_string = [(x.type, x.size) for x in self.inputs] == [("string", 1)]
        if not (takes_a_string or self.tokenizer):
            return None
        described = self._description.metadata
        names = []
        for tensor, index in zip(self.inputs, self.input_indices):
            said = described.inputs[self.graph.inputs.index(index)].name if described else ""
            alias = tensor.alias if isinstance(tensor, AliasedInput) else ""
            names.append([said, alias, tensor.name])
        tokenizer = None if takes_a_string else self.tokenizer
        length = self.input_options.padded_length
        return TextInputs(self.graph, self.input_indices, names, tokenizer, self._zeros, length)

    @property
    def _zeros(self) -> set[int]:
        return {position_of(name, self.inputs) for name in self.input_options.zeros}

    def find_sources(
        self,
        arguments: Sequence[str | Path],
        warnings: list[str] | None = None,
        *,
        with_videos: bool = False,
    ) -> list[Source]:
        return find_sources(arguments, self.inputs, warnings, self.text, with_videos=with_videos)

    def with_scales(self, scales: Mapping[int, tuple[Normalization, ...]]) -> LoadedModel:
        """The same model and Executor, with these pixel scales for the inputs at these places."""
        scales = {**self.input_options.scales, **scales}
        return self.with_input_options(replace(self.input_options, scales=scales))

    def with_input_options(self, input_options: InputOptions) -> LoadedModel:
        """The same model and Executor, with other Ports."""
        changed = copy.copy(self)
        changed.input_options = input_options
        vars(changed).pop("ports", None)
        return changed

    def with_own_state(self) -> LoadedModel:
        """The same model, in another Executor."""
        changed = copy.copy(self)
        changed.executor = Executor(self.model, **asdict(self.options))
        return changed

    def with_likeliest_scales(self) -> LoadedModel:
        """For work that is right with any of the scales that are left."""
        return self.with_scales({at: port.scales[:1] for at, port in enumerate(self.ports)})

    @cached_property
    def ports(self) -> list[Port]:
        options, described = self.input_options, self._description.metadata
        any_rate = options.any_rate or not has_weights(self.graph)
        damage = "" if options.any_rate else self._description.damage
        compiles, ports = uses_jit(self.executor), []
        for at, (tensor, index) in enumerate(zip(self.inputs, self.input_indices)):
            said = described.inputs[at] if described else TensorMetadata()
            convention, fit = self.convention(tensor)
            scales = options.scales.get(at) or self._scales(index, said, convention)
            port = Port(
                tensor,
                scales,
                sample_rate=options.sample_rate or said.sample_rate,
                stored=options.stored,
                fit=options.fit or said.fit or fit,
                window=options.window or said.window,
                resizer=FrameResizer(is_on_disk=self.model.is_on_disk) if compiles else None,
                hop=options.hop,
                fps=options.fps,
                columns=said.columns,
                is_flat_picture=is_flat_picture(self.graph, index),
                takes_any_rate=any_rate,
                has_state=self.has_state,
                is_zeros=at in self._zeros,
                damage=damage,
                text=self.text,
            )
            ports.append(port)
        return self._with_front_end(ports, options.front_end) if options.front_end else ports

    def _with_front_end(self, ports: list[Port], file: FrontEndFile) -> list[Port]:
        """It feeds the first input that holds its frames."""
        options = replace(self.options, threads=1, signature=None, precision=FLOAT32)
        front_end = FrontEnd(file, **asdict(options))
        for at, port in enumerate(ports):
            if not port.is_zeros and front_end.feeds(port.tensor):
                rate, hop = port.sample_rate or front_end.sample_rate, self.input_options.frame_hop
                ports[at] = replace(port, front_end=front_end, sample_rate=rate, frame_hop=hop)
                return ports
        raise OptionError(
            f"the front end gives frames of {front_end.output}, but the model takes "
            f"{', '.join(map(str, self.inputs))}: use the front end that it was trained with"
        )

    @cached_property
    def heads(self) -> list[Head]:
        """One for each of `outputs`."""
        heads = [
            Head(tensor, *producer(self.graph, index))
            for tensor, index in zip(self.outputs, self.output_indices)
        ]
        metadata, damage = self._description.metadata, self._description.damage
        if metadata is None:
            if damage and _may_be_calibrated(self.model):
                return [replace(x, calibration=UnreadableCalibration(damage)) for x in heads]
            return heads
        labels, are_owned = labels_by_output(metadata, self.export, self.warnings)
        for position, index in enumerate(self.output_indices):
            if index in self.graph.outputs:  # in whose order the metadata is
                at = self.graph.outputs.index(index)
                heads[position] = replace(
                    heads[position],
                    labels=labels[at],
                    owns_labels=are_owned,
                    calibration=calibration_of(metadata, metadata.outputs[at]),
                    threshold=metadata.outputs[at].threshold,
                    task=metadata.outputs[at].task,
                )
        return heads

    @property
    def labels(self) -> Mapping[int, str]:
        """Of the first output that has any."""
        return next((head.labels for head in self.heads if head.labels), {})

    @property
    def export(self) -> Export | None:
        return self._description.export

    @cached_property
    def is_fomo(self) -> bool:
        chosen = self.input_options.decoder
        return chosen == "fomo" or (chosen in (None, "none") and fomo.has_graph(self.graph))

    @property
    def is_detector(self) -> bool:
        """As far as that shows without a run."""
        if self.export:
            return self.export.task in ("detect", "segment", "pose")
        is_yolo = any(self.convention(x) == (yolo.NORMALIZATION, "letterbox") for x in self.inputs)
        return is_yolo or self.is_fomo or any(x.operator == SSD_OPERATOR for x in self.heads)

    @cached_property
    def takes_channels_first(self) -> bool:
        return any(x.channels_first for x in map(PictureLayout.of, self.inputs) if x)

    @cached_property
    def _description(self) -> _Description:
        """It is of the first graph only. Arrays run well without it."""
        metadata = None
        try:
            if self.graph is not self.model.graphs[0]:
                return _Description()
            metadata = read_metadata(self.model)
            return _Description(metadata, read_export(metadata.files))
        except ModelError as error:
            self.warnings.append(f"{error}; it is ignored")
            return _Description(metadata, damage=str(error))

    def _scales(
        self, index: int, said: TensorMetadata, convention: Normalization | None
    ) -> tuple[Normalization, ...]:
        """The pixel scales that an input may have, by the best evidence that the model gives."""
        options, tensor = self.input_options, self.graph.tensors[index]
        if (layout := PictureLayout.of(tensor)) is None:
            return ()
        if options.mean or options.std:
            mean, std = options.mean or (0,), options.std or (1,)
            return (Normalization(mean, std, "the options", is_stated=True),)
        if said.mean:
            stated = Normalization(said.mean, said.std, "the model's metadata", is_stated=True)
            if not is_quantized(tensor) or fits_range(stated, tensor):
                return (stated,)
            return (replace(stated, is_stated=False), *scales_in_graph(self.graph, index, layout))
        if convention and self.export and tensor.dtype.kind == "f":
            return (replace(convention, is_stated=True),)
        scales = scales_in_graph(self.graph, index, layout)
        if convention and convention in scales:
            return (convention,)
        # Where nothing was learned, no scale is wrong.
        return tuple(scales if has_weights(self.graph) else scales[:1])

    def convention(self, tensor: Tensor) -> tuple[Normalization | None, Fit]:
        """How a known family of models takes its pictures."""
        layout, chosen = PictureLayout.of(tensor), self.input_options.decoder
        if layout is None:
            return None, "stretch"
        if self.export and self.export.task == "classify":
            return yolo.NORMALIZATION, "crop"
        if self.export:
            return yolo.NORMALIZATION, "stretch" if self.export.is_detr else "letterbox"
        shapes, size = [x.shape for x in self.outputs], (layout.height or 0, layout.width or 0)
        if chosen == "yolo" or (chosen is None and yolo_forms.has_shapes(shapes, size)):
            return yolo.NORMALIZATION, "letterbox"
        if self.is_fomo:
            return fomo.NORMALIZATION, "crop"
        if movenet.has_shapes(shapes) and tensor.dtype.kind == "f":
            return movenet.NORMALIZATION, "stretch"
        if origins.is_from_teachable_machine(self.graph):
            return origins.TEACHABLE_MACHINE_SCALE, "crop"
        # Metadata that states a scale is for runtimes that stretch, unless it says otherwise.
        described = self._description.metadata
        states_scale = described and any(said.mean for said in described.inputs)
        if not states_scale and origins.is_from_torchvision(self.graph, layout):
            return None, "crop"
        return None, "stretch"


def labels_in(metadata: Metadata, warnings: list[str]) -> Mapping[int, str]:
    """Of the first output that has any."""
    try:
        export = read_export(metadata.files)
    except ModelError as error:
        warnings.append(f"{error}; it is ignored")
        export = None
    labels, _ = labels_by_output(metadata, export, warnings)
    return next(filter(None, labels), {})


def _may_be_calibrated(model: Model) -> bool:
    """A score calibration is a file that is zipped onto the model."""
    try:
        return any("label" not in name.lower() for name in Archive(model.content))
    except ModelError:
        return True

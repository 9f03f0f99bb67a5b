"""A model opened for a command: its Executor, its ends, and what it says about them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from qrt.errors import InputError, ModelError, naming
from qrt.format import load
from qrt.format.metadata import Metadata, TensorMetadata, read_metadata
from qrt.graph import Signature, Tensor
from qrt.io.images import Normalization
from qrt.io.inputs import Port
from qrt.io.labels import parse_labels
from qrt.io.sources import AliasedInput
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
        return [self._path, *self._path.rglob("*")] if self._path else []

    @property
    def output_indices(self) -> list[int]:
        """Where `outputs` are among the graph's tensors."""
        if self._signature.outputs:
            return [self._signature.outputs[tensor.name] for tensor in self.outputs]
        return list(self.graph.outputs)

    @cached_property
    def ports(self) -> list[Port]:
        options, described = self.input_options, self._metadata
        ports = []
        for at, tensor in enumerate(self.inputs):
            said = described.inputs[at] if described else TensorMetadata()
            normalization = None
            if options.mean or options.std:
                mean, std = options.mean or (0,), options.std or (1,)
                normalization = Normalization(mean, std, "--mean and --std")
            elif said.mean:
                normalization = Normalization(said.mean, said.std, "the model's metadata")
            rate = options.sample_rate or said.sample_rate
            ports.append(Port(tensor, normalization, rate, options.stored))
        return ports

    @cached_property
    def labels(self) -> Mapping[int, str]:
        return labels_in(self._metadata, self.warnings) if self._metadata else {}

    @cached_property
    def _metadata(self) -> Metadata | None:
        """It describes the first graph only, and a model runs well without it."""
        try:
            return read_metadata(self.model) if self.graph is self.model.graphs[0] else None
        except ModelError as error:
            self.warnings.append(f"{error}; it is ignored")
            return None


def labels_in(metadata: Metadata, warnings: list[str]) -> Mapping[int, str]:
    """The file that the metadata names, or else a zipped one whose own name says so."""
    files = metadata.files
    names = [name for output in metadata.outputs for name in output.label_files]
    names += [name for name in files if "label" in name.lower() and name.endswith(".txt")]
    for name in filter(files.__contains__, names):
        try:
            with naming(name):
                return parse_labels(files[name])
        except (InputError, ModelError) as error:
            warnings.append(f"the model's labels are ignored: {error}")
    return {}

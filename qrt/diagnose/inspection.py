"""What is in a model. This works on models that qrt cannot run, too."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from qrt.backend_cpu.layer import Context, NeedsData
from qrt.diagnose.micro import micro_warnings, missing_kernels, resolver_methods
from qrt.diagnose.peer import Peer
from qrt.diagnose.peer.process import PeerError
from qrt.diagnose.plans import PlanInfo, describe_plan, half_format
from qrt.errors import Error, InputError, ModelError
from qrt.format.encodings import stored_size
from qrt.format.metadata import read_metadata
from qrt.graph import OMITTED, Graph, Model, Quantization, Shape, Tensor
from qrt.graph.calls import has_state
from qrt.planning.configure import configure_operator
from qrt.planning.support import accelerator_advice, require_supported, unsupported_operators
from qrt.predict.loaded import ModelOptions, labels_in
from qrt.runtime.instance import Instance
from qrt.runtime.precompiled import paths_of
from qrt.runtime.session import Options, Session


@dataclass(frozen=True)
class TensorInfo:
    index: int
    name: str
    type: str
    shape: Shape  # -1 where a dimension is free
    quantization: Quantization | None
    is_constant: bool


@dataclass(frozen=True)
class LayerInfo:
    index: int
    operator: str
    inputs: list[TensorInfo | None]
    outputs: list[TensorInfo]
    options: Mapping[str, Any]
    multiply_adds: int | None
    params: Mapping[str, Any] | None  # by dotted names; None if it cannot be configured yet
    problem: str | None


@dataclass(frozen=True)
class LayerSummary:
    index: int
    operator: str
    output: str
    tensor: str
    multiply_adds: int | None


@dataclass(frozen=True)
class MicroNeeds:
    """What a program that runs the model in TFLite Micro must give it."""

    resolver: list[str]  # the methods of MicroMutableOpResolver to call
    arena_bytes: int | None = None  # None if it could not be measured: see the warnings
    peer: str | None = None  # that measured it


@dataclass(frozen=True)
class Inspection:
    """Operators and weights are counted over all graphs. The rest is of the one that runs."""

    description: str
    file_bytes: int
    weight_bytes: int
    arena_bytes: int | None  # None, like the multiply-adds, if there is no plan: see the warnings
    multiply_adds: int | None
    half: str | None  # the format of its products' factors, if any have 16 bits
    has_state: bool
    graphs: int
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    signatures: Mapping[str, Mapping[str, list[str]]]
    metadata: Mapping[str, Any]
    labels: Mapping[int, str]
    operators: Mapping[str, int]
    unsupported: list[str]
    layers: list[LayerSummary]
    micro: MicroNeeds | None  # under its numerics, and then `arena_bytes` is its arena too
    warnings: list[str]


def inspect_model(
    model: Model, options: ModelOptions, peer_python: str | None = None
) -> Inspection:
    warnings: list[str] = []
    entry = model.signature(options.signature).graph
    graph, unsupported = model.graphs[entry], unsupported_operators(model, entry)
    plan = None
    try:
        plan = None if unsupported else _plan(model, entry, options)
    except Error as error:
        warnings.append(f"it cannot run at the file's own input shapes: {error}")
    tensors = plan.configured.tensors if plan else graph.tensors
    calls = plan.configured.calls if plan else ()
    work = {call.index: call.layer.multiply_adds for call in calls if call.layer}
    layers = [
        LayerSummary(
            index,
            operator.name,
            ", ".join(str(tensors[at]) for at in operator.outputs),
            ", ".join(tensors[at].name for at in operator.outputs),
            work.get(index),
        )
        for index, operator in enumerate(graph.operators)
    ]
    metadata, labels = _metadata(model, warnings)
    warnings += filter(None, [accelerator_advice(model, entry)])
    warnings += micro_warnings(model, targets_micro=options.numerics == "micro")
    arena_bytes, micro = plan.manifest.arena_bytes if plan else None, None
    if options.numerics == "micro":
        micro = _micro_needs(model, peer_python, warnings)
        arena_bytes = micro.arena_bytes
    counts = Counter(operator.name for one in model.graphs for operator in one.operators)
    return Inspection(
        description=model.description,
        file_bytes=len(model.content),
        weight_bytes=_weight_bytes(model),
        arena_bytes=arena_bytes,
        multiply_adds=sum(work.values()) if plan else None,
        half=half_format(plan) if plan else None,
        has_state=has_state(model, entry),
        graphs=len(model.graphs),
        inputs=[_described(graph, at) for at in graph.inputs],
        outputs=[_described(graph, at) for at in graph.outputs],
        signatures={
            key: {"inputs": list(signature.inputs), "outputs": list(signature.outputs)}
            for key, signature in model.signatures.items()
        },
        metadata=metadata,
        labels=labels,
        operators=dict(counts.most_common()),
        unsupported=unsupported,
        layers=layers,
        micro=micro,
        warnings=warnings,
    )


def _micro_needs(model: Model, peer_python: str | None, warnings: list[str]) -> MicroNeeds:
    resolver = resolver_methods(model)
    if missing_kernels(model):  # which a warning names
        return MicroNeeds(resolver)
    try:
        with Peer(peer_python, "micro", micro=True) as peer:
            return MicroNeeds(resolver, peer.micro_arena(model), str(peer.version))
    except PeerError as error:
        warnings.append(f"the size of TFLite Micro's arena is unknown: {error}")
        return MicroNeeds(resolver)


def inspect_layer(model: Model, index: int, options: ModelOptions) -> LayerInfo:
    """Its Params, which are all that the kernel and the JIT compute with besides its inputs."""
    entry = model.signature(options.signature).graph
    graph = model.graphs[entry]
    if not 0 <= index < len(graph.operators):
        raise InputError(f"there is no layer {index}: the graph has {len(graph.operators)}, from 0")
    operator, layer, problem = graph.operators[index], None, None
    tensors: Sequence[Tensor] = graph.tensors
    with contextlib.suppress(Error):  # if another operator is at fault, the file's shapes serve
        tensors = _plan(model, entry, dataclasses.replace(options, jit=False)).configured.tensors
    alone = dataclasses.replace(graph, operators=(operator,))
    graphs = (*model.graphs[:entry], alone, *model.graphs[entry + 1 :])
    try:
        require_supported(dataclasses.replace(model, graphs=graphs), entry)
        layer = configure_operator(operator, tensors, Context.of(model, options.numerics))
    except NeedsData:
        problem = "they depend on values that only a run gives"
    except Error as error:
        problem = str(error)
    return LayerInfo(
        index,
        operator.name,
        [None if at == OMITTED else _described(graph, at) for at in operator.inputs],
        [_described(graph, at) for at in operator.outputs],
        operator.options,
        layer.multiply_adds if layer else None,
        dict(_flattened("", layer.params)) if layer else None,
        problem,
    )


def inspect_plan(model: Model, options: ModelOptions) -> PlanInfo:
    """For the file's own input shapes."""
    entry = model.signature(options.signature).graph
    return describe_plan(_plan(model, entry, options), model.graphs[entry])


def _plan(model: Model, entry: int, options: ModelOptions) -> Instance:
    require_supported(model, entry)
    graph = model.graphs[entry]
    shapes = tuple(graph.tensors[at].shape for at in graph.inputs)
    compiled = paths_of(options.compiled)
    session = Session(
        model, Options(options.numerics, options.jit, options.threads, compiled, options.precision)
    )
    return session.plan(session.request(entry, shapes, graph.outputs))


def _described(graph: Graph, at: int) -> TensorInfo:
    tensor = graph.tensors[at]
    shape, is_constant = tensor.shape_signature or tensor.shape, tensor.data is not None
    return TensorInfo(at, tensor.name, tensor.type, shape, tensor.quantization, is_constant)


def _metadata(model: Model, warnings: list[str]) -> tuple[dict[str, Any], Mapping[int, str]]:
    """Without the fields that the model leaves empty."""
    found: dict[str, Any] = {"buffers": list(model.metadata)}
    labels: Mapping[int, str] = {}
    try:
        metadata = read_metadata(model)
    except ModelError as error:
        warnings.append(str(error))
    else:
        labels = labels_in(metadata, warnings)
        found = {**vars(metadata), **found, "files": list(metadata.files)}
        found["tokenizer"] = metadata.tokenizer and metadata.tokenizer.kind
        for side in ("inputs", "outputs"):
            for at, tensor in enumerate(found.pop(side)):
                found |= {f"{side}.{at}.{key}": value for key, value in asdict(tensor).items()}
    return {key: value for key, value in found.items() if value}, labels


def _weight_bytes(model: Model) -> int:
    """Of the constants at their types' widths. Tensors that share a buffer count once."""
    sizes = {}
    for tensor in (tensor for graph in model.graphs for tensor in graph.tensors):
        if tensor.data is not None:
            if tensor.type == "string":
                size = sum(map(len, tensor.data.flat))
            else:
                size = stored_size(tensor.type, tensor.size)
            sizes[tensor.data.ctypes.data, size] = size
    return sum(sizes.values())


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The plain values in nested Params. What the runtime lends to a Layer is left out."""
    prefix = name and f"{name}."
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _flattened(prefix + field.name, getattr(value, field.name))
    elif isinstance(value, (tuple, list)):
        if all(isinstance(item, (int, float, np.number)) for item in value):
            yield name or "value", list(value)
        else:
            for at, item in enumerate(value):
                yield from _flattened(f"{prefix}{at}", item)
    elif isinstance(value, (np.ndarray, np.generic, int, float, str, bytes)):
        yield name or "value", value
    elif isinstance(value, (enum.Enum, np.dtype)):
        yield name or "value", value.name
    elif isinstance(value, slice):
        yield name or "value", f"{value.start}:{value.stop}:{value.step}".replace("None", "")
    elif hasattr(value, "__name__"):
        yield name or "value", value.__name__

"""What a model says about itself: its TFLITE_METADATA buffer, and the files zipped onto it."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from qrt.errors import ModelError
from qrt.format.archive import Archive
from qrt.format.flatbuffer import Reader, Record, Schema, Tables, union_member
from qrt.graph import Model

BUFFER_NAME = "TFLITE_METADATA"
IDENTIFIER = b"M001"
# For what that schema has no field: JSON, a list with a "fit", "window" or "columns" by input.
EXTRA_BUFFER_NAME = "qrt_inputs"
# Hugging Face's names. That schema has no unit for the first, so a model's file is known by these.
HUB_TOKENIZERS = ("tokenizer.json", "tokenizer.model")
FEATURE, IMAGE, AUDIO = 1, 2, 4  # members of the union Properties
NORMALIZATION = 1  # a member of the union UnitOptions
AXIS_LABELS, VALUE_LABELS, CALIBRATION = 2, 3, 4  # the types of files

Fit = Literal["stretch", "letterbox", "crop"]
# The last two are the names that `qrt train` gives to such an output. The schema has no field.
LearningTask = Literal["classification", "multilabel", "regression"]
# The titles of a table's features. If it had none: "" for a feature, and None for another column.
Columns = tuple[str | None, ...]

# All of version 1.5, since `qrt.format.writer.metadata` carries over only what is listed here.
SCHEMA = Schema(
    tables={
        "Model": """name:string description:string version:string subgraphs:[SubGraph]
            author:string license:string files:[File] min_parser_version:string""",
        "SubGraph": """name:string description:string inputs:[Tensor] outputs:[Tensor] files:[File]
            input_process_units:[Unit] output_process_units:[Unit]
            input_groups:[Group] output_groups:[Group] custom:[Custom]""",
        "Group": "name:string tensor_names:[string]",
        "Custom": "name:string data:bytes",
        "Tensor": """name:string description:string dimension_names:[string] content:Content
            process_units:[Unit] stats:Stats files:[File]""",
        "Content": "properties:Properties range:Range",
        "Range": "min:int max:int",
        "Image": "color_space:byte default_size:Size",
        "Size": "width:uint height:uint",
        "Box": "index:[uint] type:byte coordinate_type:byte",
        "Audio": "sample_rate:uint channels:uint",
        "Stats": "max:[float] min:[float]",
        "Unit": "options:UnitOptions",
        "Normalization": "mean:[float] std:[float]",
        "Calibration": "transformation:byte default_score:float",
        "Threshold": "score:float",
        "Bert": "vocabulary:[File]",
        "SentencePiece": "model:[File] vocabulary:[File]",
        "Regex": "delimiter:string vocabulary:[File]",
        "File": "name:string description:string type:byte locale:string version:string",
    },
    enums={},
    unions={
        "Properties": {IMAGE: "Image", 3: "Box", AUDIO: "Audio"},
        "UnitOptions": dict(
            enumerate(
                ["Normalization", "Calibration", "Threshold", "Bert", "SentencePiece", "Regex"],
                start=NORMALIZATION,
            )
        ),
    },
)

_COLOR_SPACES = {1: "RGB", 2: "GRAYSCALE"}
_TRANSFORMATIONS = {0: "IDENTITY", 1: "LOG", 2: "INVERSE_LOGISTIC"}


@dataclass(frozen=True)
class Preprocessing:
    """How pictures, sounds or tables become an input's values. An empty field says nothing."""

    mean: tuple[float, ...] = ()  # real = (pixel - mean) / std, for all channels or for each
    std: tuple[float, ...] = ()
    fit: Fit | None = None
    sample_rate: int | None = None
    window: float | None = None  # seconds of sound in a run, where the input leaves that free
    columns: Columns = ()


@dataclass(frozen=True)
class TensorMetadata(Preprocessing):
    name: str = ""
    description: str = ""
    color_space: str | None = None  # "RGB" or "GRAYSCALE"
    label_files: tuple[str, ...] = ()  # keys of Metadata.files, the default language first
    calibration_file: str = ""  # a line of a sigmoid's parameters for each class
    score_transformation: str | None = None  # applied before that sigmoid; None if there is none
    default_score: float = 0.0  # for a class that the calibration leaves out
    threshold: float | None = None  # the lowest score that is worth reporting

    @property
    def task(self) -> LearningTask | None:
        return next((task for task in get_args(LearningTask) if task == self.name), None)


@dataclass(frozen=True)
class TokenizerMetadata:
    kind: Literal["wordpiece", "sentencepiece", "words"]
    file: str  # a key of Metadata.files
    delimiter: str = ""  # the regular expression between "words"


@dataclass(frozen=True)
class Metadata:
    inputs: tuple[TensorMetadata, ...]  # one for each input of the first graph, in its order
    outputs: tuple[TensorMetadata, ...]
    files: Mapping[str, bytes] = field(repr=False)  # each is unpacked when it is looked up
    name: str = ""
    description: str = ""
    version: str = ""
    author: str = ""
    license: str = ""
    tokenizer: TokenizerMetadata | None = None


def read_metadata(model: Model) -> Metadata:
    """What the model does not say is left empty, so this works on any model."""
    graph, files = model.graphs[0], Archive(model.content)
    try:
        root = root_record(model)
        subgraphs = root["subgraphs"]
        described = subgraphs[0] if subgraphs else SCHEMA.defaults("SubGraph")
        inputs = _tensors(described["inputs"], len(graph.inputs))
        outputs = _tensors(described["outputs"], len(graph.outputs))
        tokenizer = _tokenizer(described)
    except ModelError as error:
        raise ModelError(f"the model's {BUFFER_NAME} cannot be read: {error}") from error
    extras = extra_preprocessing(model)
    inputs = tuple(
        replace(x, fit=own.fit, window=own.window, columns=own.columns)
        for x, own in zip(inputs, extras)
    )
    about = {name: root[name] for name in ("name", "description", "version", "author", "license")}
    return Metadata(inputs, outputs, files, **about, tokenizer=tokenizer)


def root_record(model: Model) -> Record:
    content = model.metadata.get(BUFFER_NAME)
    if content and content[4:8] != IDENTIFIER:
        raise ModelError(f"it does not have the identifier {IDENTIFIER.decode()}")
    return Reader(content, SCHEMA).root("Model") if content else SCHEMA.defaults("Model")


def extra_preprocessing(model: Model) -> list[Preprocessing]:
    """The fit, the window and the columns of each input of the first graph."""
    count = len(model.graphs[0].inputs)
    if EXTRA_BUFFER_NAME not in model.metadata:
        return [Preprocessing()] * count
    try:
        entries = json.loads(bytes(model.metadata[EXTRA_BUFFER_NAME]))
        extras = [
            Preprocessing(
                fit=x.get("fit"), window=x.get("window"), columns=tuple(x.get("columns", ()))
            )
            for x in entries
        ]
        is_valid = len(extras) == count and all(map(_is_valid, extras))
    except (ValueError, TypeError, AttributeError, RecursionError):
        is_valid = False
    if not is_valid:
        raise ModelError(f"the model's {EXTRA_BUFFER_NAME} cannot be read")
    return extras


def _is_valid(extra: Preprocessing) -> bool:
    is_length = extra.window is None or 0 < extra.window < math.inf
    are_titles = all(title is None or isinstance(title, str) for title in extra.columns)
    return is_length and are_titles and extra.fit in (None, *get_args(Fit))


def _tokenizer(subgraph: Record) -> TokenizerMetadata | None:
    """BERT's serves the graph's three inputs, and that of a model of words its only one."""
    units = [*subgraph["input_process_units"]]
    units += (unit for tensor in subgraph["inputs"] for unit in tensor["process_units"])
    for options in (union_member(unit, "options") for unit in units):
        if files := options.get("model"):
            return TokenizerMetadata("sentencepiece", files[0]["name"])
        if (files := options.get("vocabulary")) and "delimiter" in options:
            return TokenizerMetadata("words", files[0]["name"], options["delimiter"])
        if files and "model" not in options:
            return TokenizerMetadata("wordpiece", files[0]["name"])
    return None


def _tensors(records: Tables, count: int) -> tuple[TensorMetadata, ...]:
    return tuple(
        _tensor(records[at]) if at < len(records) else TensorMetadata() for at in range(count)
    )


def _tensor(record: Record) -> TensorMetadata:
    content = union_member(record["content"], "properties")
    units = [union_member(unit, "options") for unit in record["process_units"]]
    normalization, calibration, thresholding = (
        next((unit for unit in units if key in unit), {})
        for key in ("mean", "transformation", "score")
    )
    mean, std = normalization.get("mean", ()), normalization.get("std", ())
    are_paired = len(mean) == len(std) or min(len(mean), len(std)) == 1  # one serves all channels
    if not are_paired or not all(map(math.isfinite, mean + std)) or 0 in std:
        raise ModelError(f"{record['name']!r} cannot be normalized by its mean and std")
    labels = (
        file["name"] for file in record["files"] if file["type"] in (AXIS_LABELS, VALUE_LABELS)
    )
    calibrations = (x["name"] for x in record["files"] if x["type"] == CALIBRATION)
    return TensorMetadata(
        name=record["name"],
        description=record["description"],
        mean=mean,
        std=std,
        color_space=_COLOR_SPACES.get(content.get("color_space", 0)),
        sample_rate=content.get("sample_rate") or None,
        label_files=tuple(labels),
        calibration_file=next(calibrations, ""),
        score_transformation=_TRANSFORMATIONS.get(calibration.get("transformation", -1)),
        default_score=calibration.get("default_score", 0.0),
        threshold=thresholding.get("score"),
    )

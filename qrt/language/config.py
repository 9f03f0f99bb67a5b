"""How a model is prompted, sampled and stopped, as its container or its tokenizer's folder says."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qrt.errors import InputError, ModelError, naming
from qrt.io.files import decode, describe
from qrt.language.sampling import Sampling
from qrt.tokenizing import protos
from qrt.tokenizing.files import HUB_TOKENIZERS, decompressed, read_tokenizer

Token = str | tuple[int, ...]
"""One or more tokens, as text or as ids."""

_GREEDY = 3  # a type of LiteRT-LM's sampler
_BYTES_TO_UNICODE = 1  # a normalization of MediaPipe's
_ROLES = ("system", "user", "assistant")
_REASONING_MARKERS = ("<think>", "</think>", "<|channel>", "<channel|>", "[THINK]", "[/THINK]")

_GEMMA_OPEN, _GEMMA_CLOSE = "<start_of_turn>", "<end_of_turn>\n"
_GEMMA_TURNS = {
    "user": (f"{_GEMMA_OPEN}user\n", _GEMMA_CLOSE),
    "assistant": (f"{_GEMMA_OPEN}model\n", _GEMMA_CLOSE),
}
# The model types for which LiteRT-LM has a template of its own, in place of the file's affixes.
_BUILT_IN_TURNS = {
    "gemma3": _GEMMA_TURNS,
    "gemma3n": _GEMMA_TURNS,
    "function_gemma": {**_GEMMA_TURNS, "system": (f"{_GEMMA_OPEN}developer\n", _GEMMA_CLOSE)},
}


@dataclass(frozen=True)
class Config:
    tokenizer: bytes = field(default=b"", repr=False)  # a tokenizer.json or a SentencePiece model
    bytes_as_characters: bool = False  # SentencePiece sees each byte as GPT-2's character for it
    start: Token | None = None  # None leaves it to the tokenizer
    stops: tuple[Token, ...] = ()
    suppressed: tuple[int, ...] = ()
    template: str = ""  # Jinja
    template_variables: Mapping[str, str] = field(default_factory=dict)
    # What older files have in place of a template: text before and after each role's turn.
    affixes: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    preamble: str = ""
    trims: bool = False  # a turn's text is written without the whitespace around it
    model_type: str | None = None  # "" in a .litertlm that names none
    channels: tuple[tuple[str, str], ...] = ()  # what starts and ends an answer's reasoning
    sampling: Sampling = field(default_factory=Sampling)
    sliding_window: int = 0

    @property
    def reasoning_markers(self) -> list[str]:
        return [*filter(None, itertools.chain(*self.channels)), *_REASONING_MARKERS]


def read_config(parts: Mapping[str, memoryview]) -> Config:
    """From the parts of a .litertlm or a .task."""
    config = Config()
    for name, read in _READERS.items():
        if name in parts:
            with naming(name):
                config = read(config, parts[name])
    return _with_built_in_turns(config)


def with_tokenizer(config: Config, path: Path) -> Config:
    """`path` is a tokenizer's file, or a Hugging Face folder, which has the template too."""
    file = read_tokenizer(path)
    config, path = (
        replace(config, tokenizer=file.content, bytes_as_characters=False),
        Path(file.name),
    )
    try:
        return _with_hub_files(config, path.parent) if path.name in HUB_TOKENIZERS else config
    except OSError as error:
        raise InputError(f"cannot read the tokenizer: {describe(error)}") from error


def with_template(config: Config, template: str | os.PathLike[str]) -> Config:
    """`template` is Jinja, or the path of a file that has it."""
    if not isinstance(template, (str, os.PathLike)):
        raise InputError(f"a template is a text or a path, not {type(template).__name__}")
    if isinstance(template, str) and "{" in template:
        return replace(config, template=template)
    try:
        return replace(config, template=_read_template(Path(template)))
    except OSError as error:
        raise InputError(f"cannot read the template: {describe(error)}") from error


def _read_template(path: Path) -> str:
    """As in `transformers`, the newline that ends the file is not part of the prompt."""
    with naming(os.fspath(path)):
        template = decode(path.read_bytes()).replace("\r\n", "\n").removesuffix("\n")
        if not template:
            raise InputError("it is empty")
    return template


def _with_built_in_turns(config: Config) -> Config:
    model_type = config.model_type
    # Files from before there were types are known by their tokenizer.
    if model_type == "" and not config.affixes and _GEMMA_OPEN.encode() in config.tokenizer:
        model_type = "gemma3"
    if config.template or model_type not in _BUILT_IN_TURNS:
        return config
    return replace(config, affixes=_BUILT_IN_TURNS[model_type], trims=True)


def _with_hub_files(config: Config, folder: Path) -> Config:
    """They fill in what the container leaves out."""
    settings = _json_object(folder / "tokenizer_config.json")
    template = settings.get("chat_template")
    if isinstance(template, list):  # of named templates
        named = (entry for entry in template if isinstance(entry, dict))
        template = next((e.get("template") for e in named if e.get("name") == "default"), None)
    if (file := folder / "chat_template.jinja").is_file():
        template = _read_template(file)
    elif isinstance(template, str):
        template = template.removesuffix("\n")
    variables = {}
    for name in (name for name in settings if name.endswith("_token")):
        token = settings[name]
        if isinstance(text := token.get("content") if isinstance(token, dict) else token, str):
            variables[name] = text
    ends = _json_object(folder / "generation_config.json").get("eos_token_id")
    ends = ends if isinstance(ends, list) else [ends]
    stops: list[Token] = [(id,) for id in ends if isinstance(id, int)]
    if stops and "eos_token" in variables:
        stops.append(variables["eos_token"])
    if not (config.template or config.affixes):
        # Such a template writes the start token itself, if the model takes one.
        template = template if isinstance(template, str) else ""
        config = replace(config, template=template, template_variables=variables)
    return replace(config, stops=config.stops or tuple(stops))


def _json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes()) if path.is_file() else {}
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from error
    return value if isinstance(value, dict) else {}


def _with_llm_metadata(config: Config, content: memoryview) -> Config:
    def token(message: Any) -> Token:
        return _text(message.text) or tuple(message.ids.ids)

    metadata = protos.parse("LlmMetadata", content)
    return replace(
        config,
        start=token(metadata.start_token),
        stops=tuple(filter(None, map(token, metadata.stop_tokens))),
        suppressed=tuple(metadata.suppressed.ids),
        template=_text(metadata.template),
        affixes=_affixes(metadata.affixes),
        model_type=_model_type(metadata),
        channels=tuple((_text(x.start), _text(x.end)) for x in metadata.channels if x.end),
        sampling=_sampling(metadata.sampler),
    )


def _model_type(metadata: Any) -> str:
    known = (field.name for field, _ in metadata.model_type.ListFields())
    return next(known, "other") if metadata.HasField("model_type") else ""


def _sampling(sampler: Any) -> Sampling:
    """A field that is left out reads as zero, so a sampler with no temperature is greedy."""
    if sampler.type == _GREEDY or sampler.top_k == 1:
        return Sampling()
    try:
        return Sampling(sampler.temperature, max(sampler.top_k, 0), sampler.top_p or 1.0)
    except InputError as error:
        raise ModelError(str(error)) from error


def _with_executor_metadata(config: Config, content: memoryview) -> Config:
    masks = protos.parse("ExecutorMetadata", content).llm.masks
    return replace(config, sliding_window=masks.sliding_window)


def _with_task_metadata(config: Config, content: memoryview) -> Config:
    """A .task has MediaPipe's message or LiteRT-LM's, which starts with its start token."""
    try:
        start = protos.parse("LlmMetadata", content).start_token
    except ModelError:
        return _with_llm_parameters(config, content)
    is_litert_lm = start.text or start.ids.ids
    return (_with_llm_metadata if is_litert_lm else _with_llm_parameters)(config, content)


def _with_llm_parameters(config: Config, content: memoryview) -> Config:
    parameters = protos.parse("LlmParameters", content)
    prompt, affixes = parameters.prompt, _affixes(parameters.affixes)
    if not affixes and (prompt.prefix or prompt.suffix):  # its suffix opens the answer too
        affixes = {"user": (_text(prompt.prefix), _text(prompt.suffix))}
    has_id = parameters.HasField("start_id")
    return replace(
        config,
        start=(parameters.start_id,) if has_id else _text(parameters.start_text),
        stops=tuple(filter(None, map(_text, parameters.stop_texts))),
        affixes=affixes,
        preamble=_text(prompt.preamble),
        bytes_as_characters=_BYTES_TO_UNICODE in parameters.normalizations,
    )


def _affixes(roles: Any) -> dict[str, tuple[str, str]]:
    given = {role: getattr(roles, role) for role in _ROLES if roles.HasField(role)}
    return {role: (_text(each.prefix), _text(each.suffix)) for role, each in given.items()}


def _text(value: str | bytes) -> str:
    if isinstance(value, bytes):  # how protobuf returns a string that is not UTF-8
        raise ModelError("it is damaged: its text is not UTF-8")
    return value


def _with_sentencepiece(config: Config, content: memoryview) -> Config:
    return replace(config, tokenizer=bytes(content))


def _with_compressed_json(config: Config, content: memoryview) -> Config:
    return replace(config, tokenizer=decompressed(content))


_READERS = {
    "METADATA": _with_task_metadata,
    "TOKENIZER_MODEL": _with_sentencepiece,
    "LlmMetadataProto": _with_llm_metadata,
    "ExecutorMetadataProto": _with_executor_metadata,
    "SP_Tokenizer": _with_sentencepiece,
    "HF_Tokenizer_Zlib": _with_compressed_json,
}

"""How a model is prompted, sampled and stopped, as its container or its tokenizer's folder says."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qrt.errors import InputError, ModelError, naming
from qrt.io.files import decode, describe
from qrt.language.sampling import Sampling
from qrt.limits import limits
from qrt.tokenizing import protos

Token = str | tuple[int, ...]
"""One or more tokens, as text or as ids."""

_GREEDY = 3  # a type of LiteRT-LM's sampler
_BYTES_TO_UNICODE = 1  # a normalization of MediaPipe's
_SIZE_BYTES = 8  # a compressed tokenizer starts with its size
_ROLES = ("system", "user", "assistant")
_HUB_TOKENIZERS = ("tokenizer.json", "tokenizer.model")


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
    sampling: Sampling = field(default_factory=Sampling)
    sliding_window: int = 0


def read_config(parts: Mapping[str, memoryview]) -> Config:
    """From the parts of a .litertlm or a .task."""
    config = Config()
    for name, read in _READERS.items():
        if name in parts:
            with naming(name):
                config = read(config, parts[name])
    return config


def with_tokenizer(config: Config, path: Path) -> Config:
    """`path` is a tokenizer's file, or a Hugging Face folder, which has the template too."""
    if path.is_dir():
        files = [path / name for name in _HUB_TOKENIZERS if (path / name).is_file()]
        if not files:
            raise InputError(f"{path} has no {' or '.join(_HUB_TOKENIZERS)}")
        path = files[0]
    try:
        config = replace(config, tokenizer=path.read_bytes(), bytes_as_characters=False)
        if not config.tokenizer:
            raise InputError(f"{path} is empty")
        return _with_hub_files(config, path.parent) if path.name in _HUB_TOKENIZERS else config
    except OSError as error:
        raise InputError(f"cannot read the tokenizer: {describe(error)}") from error


def _with_hub_files(config: Config, folder: Path) -> Config:
    """They fill in what the container leaves out."""
    settings = _json_object(folder / "tokenizer_config.json")
    template = settings.get("chat_template")
    if (file := folder / "chat_template.jinja").is_file():
        template = decode(file.read_bytes()).replace("\r\n", "\n")
    elif isinstance(template, list):  # of named templates
        named = (entry for entry in template if isinstance(entry, dict))
        template = next((e.get("template") for e in named if e.get("name") == "default"), None)
    variables = {}
    for name in ("bos_token", "eos_token"):
        token = settings.get(name)
        if isinstance(text := token.get("content") if isinstance(token, dict) else token, str):
            variables[name] = text
    ends = _json_object(folder / "generation_config.json").get("eos_token_id")
    ends = ends if isinstance(ends, list) else [ends]
    stops: list[Token] = [(id,) for id in ends if isinstance(id, int)]
    if stops and "eos_token" in variables:
        stops.append(variables["eos_token"])
    if isinstance(template, str) and not (config.template or config.affixes):
        # Such a template writes the start token itself, if the model takes one.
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
        sampling=_sampling(metadata.sampler),
    )


def _sampling(sampler: Any) -> Sampling:
    """A field that is left out reads as zero."""
    if not sampler.type or sampler.type == _GREEDY or sampler.top_k == 1:
        return Sampling()
    try:
        return Sampling(sampler.temperature or 1.0, max(sampler.top_k, 0), sampler.top_p or 1.0)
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
    size = int.from_bytes(content[:_SIZE_BYTES], "little")
    limits.check("archive_bytes", size, "the unpacked tokenizer")
    try:
        tokenizer = zlib.decompressobj().decompress(content[_SIZE_BYTES:], max(size, 1))
    except zlib.error as error:
        raise ModelError(f"it is damaged: {error}") from error
    return replace(config, tokenizer=tokenizer)


_READERS = {
    "METADATA": _with_task_metadata,
    "TOKENIZER_MODEL": _with_sentencepiece,
    "LlmMetadataProto": _with_llm_metadata,
    "ExecutorMetadataProto": _with_executor_metadata,
    "SP_Tokenizer": _with_sentencepiece,
    "HF_Tokenizer_Zlib": _with_compressed_json,
}

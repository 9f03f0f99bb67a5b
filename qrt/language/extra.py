"""The libraries of the `language` extra, each imported when a model first needs it."""

from __future__ import annotations

from types import ModuleType

from qrt import on_demand
from qrt.errors import UnsupportedError

_LIBRARIES = "tokenizers sentencepiece jinja2 protobuf"


def library(name: str) -> ModuleType:
    try:
        return on_demand.module(name)
    except ImportError as error:
        raise UnsupportedError(
            f"this model needs {name}, which cannot be imported: pip install {_LIBRARIES}"
        ) from error

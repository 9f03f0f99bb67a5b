"""The libraries of the `language` extra, each imported when a model first needs it."""

# mypy: disable-error-code="import-untyped, import-not-found"

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

from qrt import on_demand
from qrt.errors import UnsupportedError

if TYPE_CHECKING:  # for PyInstaller: see qrt/on_demand.py
    import google.protobuf.descriptor_pb2
    import google.protobuf.descriptor_pool
    import google.protobuf.message
    import google.protobuf.message_factory  # noqa: F401
    import llguidance  # noqa: F401
    import sentencepiece  # noqa: F401
    import tokenizers  # noqa: F401

_LIBRARIES = "tokenizers sentencepiece jinja2 protobuf llguidance"


def library(name: str) -> ModuleType:
    try:
        return on_demand.module(name)
    except ImportError as error:
        raise UnsupportedError(
            f"{name} is needed, and cannot be imported: pip install {_LIBRARIES}"
        ) from error

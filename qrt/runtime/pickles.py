"""What a pickled Executor holds: the model, the options and the state. Plans stay behind.

Pickles name `executor._bound` and `session.Session`, and those of version 1 also `state.Snapshot`.
So these keep their names.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from qrt.errors import InputError
from qrt.format import file_of, load
from qrt.graph import Model
from qrt.runtime.precompiled import Lack, Precompiled, precompiled_for
from qrt.runtime.state import Snapshot

VERSION = 2


def stored(model: Model, options: Mapping[str, Any], snapshot: Snapshot) -> dict[str, Any]:
    return {
        "version": VERSION,
        "model": file_of(model),
        "options": options,
        "state": vars(snapshot),
    }


def opened(content: Any) -> tuple[Model, Mapping[str, Any], Precompiled | None, Snapshot]:
    content = _migrated(content)
    model, options, precompiled = load(content["model"]), content["options"], None
    if options["jit"] and (paths := options["compiled"]):
        try:
            precompiled = precompiled_for(model, paths)
        except InputError as error:  # The state must open, whatever has become of that file.
            precompiled = Precompiled(lack=Lack(f"its file cannot be used ({error})", paths[0]))
    return model, options, precompiled, Snapshot(**content["state"])


def _migrated(content: Any) -> dict[str, Any]:
    if isinstance(content, tuple):  # version 1
        model, (numerics, jit, threads), snapshot = content
        options = {"numerics": numerics, "jit": jit, "threads": threads, "compiled": ()}
        content = {"version": 2, "model": model, "options": options, "state": vars(snapshot)}
    if content["version"] > VERSION:
        raise InputError("this Executor was pickled by a later release: upgrade qrt to open it")
    return content

"""Fuzz the loader and the planner with atheris: python -m tools.fuzz CORPUS [SEEDS] [OPTIONS]

CORPUS is a folder that grows, and SEEDS are folders of small models, which are only read. The
options are libFuzzer's, such as -max_total_time=900. The first model to raise each kind of
exception other than a qrt.Error is written to findings/, and fuzzing goes on.
"""

from __future__ import annotations

import contextlib
import sys
import traceback
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["qrt"], exclude=["qrt.compiler"]):
    import qrt
    from qrt.backend_cpu.registry import registrations
    from qrt.format import load
    from qrt.limits import limits
    from qrt.planning.support import require_supported
    from qrt.runtime.session import Options, Session
    from tools.mutate import SECONDS, mutated

    registrations()

FINDINGS = Path("findings")
seen: set[str] = set()


def plan(content: bytes) -> None:
    """One model in eight is compiled too, which takes far longer than the rest."""
    model = load(content)
    require_supported(model, 0)
    graph = model.graphs[0]
    shapes = tuple(graph.tensors[at].shape for at in graph.inputs)
    jit = sum(content) % 8 == 0
    session = Session(model, Options("tflite", jit, threads=1))
    session.plan(session.request(0, shapes, graph.outputs))


def try_one(content: bytes) -> None:
    try:
        with contextlib.suppress(qrt.Error):
            plan(content)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        last = [frame for frame in frames if frame.filename.startswith(qrt.__path__[0])][-1]
        kind = f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}"
        if kind not in seen:
            seen.add(kind)
            (FINDINGS / f"{kind}.tflite").write_bytes(content)
            print(f"finding {kind}:", traceback.format_exc(limit=-4), flush=True)


def mutate(content: bytes, most: int, seed: int) -> bytes:
    """libFuzzer's own edits mostly shift bytes, which breaks every offset after them."""
    if seed % 4 == 0 or len(content) < 64:
        return atheris.Mutate(content, most)
    return mutated(content, np.random.default_rng(seed))


if __name__ == "__main__":
    limits.tensor_bytes, limits.arena_bytes = 16 << 20, 64 << 20  # to keep each try quick
    FINDINGS.mkdir(exist_ok=True)
    options = [f"-timeout={SECONDS}", f"-artifact_prefix={FINDINGS}/"]
    atheris.Setup([sys.argv[0], *options, *sys.argv[1:]], try_one, custom_mutator=mutate)
    atheris.Fuzz()

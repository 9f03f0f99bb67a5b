"""Run damaged copies of models: python -m tools.mutate FOLDER

Each copy must run or raise a qrt.Error, with and without the JIT, in a child process that has
4 GiB of address space and 20 seconds. A model runs on the arrays in0, in1, ... of the .npz beside
it, or else on random inputs of the shapes that the damaged copy declares.
"""

from __future__ import annotations

import argparse
import collections
import faulthandler
import importlib
import multiprocessing
import pkgutil
import resource
import sys
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import qrt
from qrt.bundle import keys
from qrt.compiler import pipeline
from qrt.graph import Tensor
from qrt.runtime.jit import jit_target, llvm_serves

ADDRESS_SPACE = 4 << 30
SECONDS = 20
EDGES = (2**31 - 1, 2**31, 2**32 - 1, 2**32 - 2, 0x7F800000, 0x7FC00000, 0x7F7FFFFF, 0x00800000)
"""The ends of int32, -1 and -2, and float32's infinity, NaN, largest and smallest."""


def mutated(content: bytes, rng: np.random.Generator) -> bytes:
    """One copy in ten has its end cut off. The others have up to four 32-bit words overwritten."""
    if rng.random() < 0.1:
        return content[: rng.integers(len(content))]
    copy = bytearray(content)
    words = np.frombuffer(copy, "<u4", len(copy) // 4)
    # Sizes, indices and options are small numbers. Damage to them gets furthest past the loader.
    small = np.flatnonzero(words < 256)
    places = small if small.size and rng.random() < 0.5 else np.arange(len(words))
    for at in rng.choice(places, rng.integers(1, 5)):
        nearby = (int(words[at]) + int(rng.choice([-1, 1]))) % 2**32
        any_size = rng.integers(2 ** rng.integers(1, 33))
        words[at] = rng.choice([nearby, rng.integers(8), any_size, rng.choice(EDGES)])
    return bytes(copy)


def made_up_input(tensor: Tensor, rng: np.random.Generator) -> np.ndarray:
    """Repeats one value where the shape is huge, so that only qrt can run out of memory."""
    shape = tensor.shape if tensor.size < 2**24 else ()
    if tensor.dtype == object:
        values = np.full(shape, b"text", object)
    else:
        values = rng.integers(0, 3, shape).astype(tensor.dtype)
    try:
        return np.broadcast_to(values, tensor.shape)
    except ValueError:  # no array can have that shape
        return values


def outcome(content: bytes, inputs: list[np.ndarray] | None, jit: bool) -> str:
    """Either "ran" or the kind of qrt.Error. Any other exception is a finding, and passes."""
    try:
        executor = qrt.Executor(content, jit=jit)
        if inputs is None:
            rng = np.random.default_rng(0)
            inputs = [made_up_input(tensor, rng) for tensor in executor.inputs]
        executor.run(*inputs)
    except qrt.Error as error:
        return type(error).__name__
    return "ran"


def recorded_inputs(model: Path) -> list[np.ndarray] | None:
    if not model.with_suffix(".npz").exists():
        return None
    with np.load(model.with_suffix(".npz")) as archive:
        return [archive[f"in{n}"] for n in range(sum(k.startswith("in") for k in archive.files))]


def _import_lazy_modules() -> None:
    """Once, rather than in each child."""
    for package in "qrt.backend_cpu", "qrt.compiler", "qrt.planning", "qrt.runtime":
        for found in pkgutil.walk_packages(
            importlib.import_module(package).__path__, f"{package}."
        ):
            importlib.import_module(found.name)
    if (target := jit_target()) and llvm_serves():
        pipeline.compile_configured([], target)  # just the driver
        keys.code_key()


def _child(pipe: Connection, content: bytes, inputs: list[np.ndarray] | None, jit: bool) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    faulthandler.enable()
    faulthandler.dump_traceback_later(SECONDS)
    try:
        pipe.send((outcome(content, inputs, jit), ""))
    except Exception:
        pipe.send(("failed", traceback.format_exc(limit=-3)))


def isolated(content: bytes, inputs: list[np.ndarray] | None, jit: bool) -> tuple[str, str]:
    """The outcome, and what went wrong if it is "failed"."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(writer, content, inputs, jit))
    child.start()
    writer.close()
    try:
        return reader.recv() if reader.poll(SECONDS + 0.1) else ("failed", "it ran out of time")
    except EOFError:
        child.join()
        return "failed", f"it crashed with exit code {child.exitcode}"
    finally:
        child.kill()
        child.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--findings", type=Path, default=Path("findings"), help="for failed copies")
    args = parser.parse_args()
    models = sorted(args.folder.rglob("*.tflite"))
    if not models:
        parser.error(f"{args.folder} has no .tflite file")
    _import_lazy_modules()
    tally: dict[bool, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    slowest = 0.0, ""
    for number in range(args.count):
        rng = np.random.default_rng([args.seed, number])
        model = models[rng.integers(len(models))]
        content, inputs = mutated(model.read_bytes(), rng), recorded_inputs(model)
        name = f"{model.stem}.{args.seed}-{number}.tflite"
        for jit in (False, True):
            start = time.perf_counter()
            result, problem = isolated(content, inputs, jit)
            slowest = max(slowest, (time.perf_counter() - start, name))
            tally[jit][result] += 1
            if problem:
                args.findings.mkdir(parents=True, exist_ok=True)
                (args.findings / name).write_bytes(content)
                print(f"{name}, {jit=}: {problem}", flush=True)
    for jit, counts in tally.items():
        print(f"{jit=}:", ", ".join(f"{count} {result}" for result, count in counts.most_common()))
    print("slowest: {:.1f} s, {}".format(*slowest))
    sys.exit(any(counts["failed"] for counts in tally.values()))


if __name__ == "__main__":
    main()

"""Export a model, link it into a C program, and run that on the target or an emulator of it.

assert_exports(model, "cortex-m4")
"""

import functools
import io
import math
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import qrt
from qrt.bundle.image import OVER_CAPACITY, WRONG_GUESS
from qrt.bundle.target import EXPORTED, Target
from qrt.deploy.export import Choices, export
from qrt.deploy.shapes import Declared, Span
from qrt.graph.extents import capacities
from tests.kit.oracle import TOLERANCE, assert_same, random_array
from tests.kit.toolchains import toolchain_for

RESET = "reset"
"""Among runs, a call of `net_init`."""

_CALLER = Path(__file__).with_name("firmware.c")
_STRICT = "-O1", "-Wall", "-Wextra", "-Werror", "-Wl,--fatal-warnings"
_ENDINGS = {3: "it wrote outside its arena", 4: "the core took a hard fault"}  # by exit status
_GUARDS = OVER_CAPACITY, WRONG_GUESS
_SECONDS = 600  # after which a program is taken to hang


class StatedLimit(AssertionError):
    """The model is too large for the board, or a run has a size that the header does not allow."""


class Run(NamedTuple):
    status: int
    stack_bytes: int  # the measured peak so far
    outputs: list[np.ndarray]


class Firmware:
    """It skips the test where the target's compiler or emulator is missing.

    `flags` are further ones for the C compiler, and `choices` are those of `qrt export`.
    """

    def __init__(self, model, target, flags=(), **choices):
        pytest.importorskip("llvmlite")
        target = Target.named(target, EXPORTED)
        if not (toolchain := toolchain_for(target)):
            pytest.skip(f"nothing here runs {target.name}")
        if lacking := toolchain.lacking():
            pytest.skip(f"needs {' and '.join(lacking)}")
        self.toolchain = toolchain.with_flags(*flags)
        self.exported = export(model, target, "net", Choices(**choices))
        self.code = self.exported.code

    def random_inputs(self, seed=0):
        rng, inputs = np.random.default_rng(seed), zip(self.exported.inputs, self.code.inputs)
        return [random_array(view.shape, tensor.dtype, rng) for tensor, view in inputs]

    def run(self, *runs):
        """A Run for each list of inputs, all from one start of the program.

        The arena starts as garbage and lies against a guard page, at each of its ends in turn.
        """
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "inputs").write_bytes(b"".join(self._requests(runs)))
            command = [*self.toolchain.emulator, self._build(folder)]
            with open(folder / "inputs") as inputs, open(folder / "reports", "w") as reports:
                streams = {"stdin": inputs, "stdout": reports, "stderr": subprocess.PIPE}
                done = subprocess.run(command, cwd=folder, text=True, timeout=_SECONDS, **streams)
            assert done.returncode == 0, _ENDINGS.get(done.returncode) or done
            stream = io.BytesIO((folder / "reports").read_bytes())
        return [self._report(stream) for run in runs if run is not RESET]

    def require_no_fault(self, run):
        if run.status:
            fault = self.code.faults[run.status - 1]
            raise (StatedLimit if fault.kind in _GUARDS else AssertionError)(fault)

    def _build(self, folder):
        (folder / "net.o").write_bytes(self.code.content)
        (folder / "net.h").write_text(self.exported.header)
        numbers = {
            "INPUT": range(len(self.code.inputs)),
            "OUTPUT": range(len(self.code.outputs)),
            "LIVE_OUTPUT": [at for at, view in enumerate(self.code.outputs) if view.is_live],
        }
        macros = [f"-DEACH_{x}(X)={''.join(f'X({n})' for n in own)}" for x, own in numbers.items()]
        compiler, _, libraries, memory_bytes = self.toolchain
        if len(self.code.content) + self.code.arena_bytes > memory_bytes:
            raise StatedLimit(f"the board has only {memory_bytes:,} bytes")
        command = [*compiler, *_STRICT, *macros, "-I.", _CALLER, "net.o", *libraries, "-o", "main"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return folder / "main"

    def _requests(self, runs):
        for before, run in zip([None, *runs], runs):
            if run is not RESET:
                yield bytes([before is RESET])
                for array, tensor, view in zip(
                    run, self.exported.inputs, self.code.inputs, strict=True
                ):
                    assert (array.dtype, array.shape) == (tensor.dtype, view.shape)
                    yield array.tobytes()

    def _report(self, stream):
        def read(shape, dtype=np.dtype(np.int32)):  # noqa: B008
            content = stream.read(math.prod(shape) * dtype.itemsize)
            return np.frombuffer(content, dtype).reshape(shape)

        status, stack_bytes = read([2]).tolist()
        assert stack_bytes <= self.code.stack_bytes, "its stack passed the bound"
        views = self.code.outputs
        shapes = [read([len(view.shape)]) if view.is_live else view.shape for view in views]
        wholes = [read(capacities(v.shape), x.dtype) for v, x in zip(views, self.exported.outputs)]
        outputs = [x[(*map(slice, shape), ...)] for x, shape in zip(wholes, shapes)]
        return Run(status, stack_bytes, outputs)


def is_refused(error):
    """Whether this is a limit that `qrt export` states, and no bug."""
    is_stated = isinstance(error, StatedLimit | qrt.UnsupportedError | qrt.LimitError)
    return is_stated and "a bug in qrt" not in str(error)


def shapes_of(inputs):
    """As `--shape` declares them."""
    spans = (tuple(Span(size, size) for size in x.shape) for x in inputs)
    return [Declared(str(at), own) for at, own in enumerate(spans)]


def assert_exports(model, target, *inputs, runs=None, tolerance=TOLERANCE, flags=(), **choices):
    """The exported model gives the NumPy kernels' results, and a fault where they raise an error.

    It runs on each list of inputs in `runs`, or twice on `inputs`, or else on two random sets.
    It gives the Export.
    """
    firmware = Firmware(model, target, flags, **choices)
    runs = runs or [inputs or firmware.random_inputs(seed) for seed in range(2)]
    options = {key: choices[key] for key in ("signature", "outputs", "feedback") if key in choices}
    fresh = functools.partial(
        qrt.Executor, model, jit=False, numerics=firmware.exported.numerics, **options
    )
    reference, reports = fresh(), enumerate(firmware.run(*runs))
    for run in runs:
        if run is RESET:
            reference = fresh()
            continue
        number, report = next(reports)
        try:
            expected = reference.run(*run)
        except qrt.Error as error:
            assert report.status, f"run {number} has no fault, where NumPy says: {error}"
            continue
        firmware.require_no_fault(report)
        for at, (got, want) in enumerate(zip(report.outputs, expected, strict=True)):
            assert_same(got, want, tolerance, f"run {number}, output {at}:")
    return firmware.exported

"""The plans that files of `qrt compile` have for one model, and what to say of any other."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

from qrt import on_demand
from qrt.backend_cpu.user_operators import uses_user_operators
from qrt.bundle.bundle import Bundle
from qrt.bundle.release import release
from qrt.bundle.request import Bucket, Request, Shapes, holds
from qrt.bundle.target import Target, runnable
from qrt.errors import InputError
from qrt.graph import Model

if TYPE_CHECKING:
    import shlex
    import subprocess

    from qrt.bundle import file as files
else:
    shlex, subprocess = on_demand.Module("shlex"), on_demand.Module("subprocess")
    files = on_demand.Module("qrt.bundle.file")

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

VARIABLE = "QRT_COMPILED"


class Lack(NamedTuple):
    """Why a file does not serve, and the options of `qrt compile` that make one that does."""

    problem: str
    path: str  # empty if no file would serve
    options: Sequence[str] = ()

    @property
    def way_out(self) -> str:
        words = ["qrt", "compile", "MODEL", *self.options, "-o", self.path]
        return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _lack_of(file: files.PrecompiledFile, problem: str, *more_options: str) -> Lack:
    """The way out replaces the file, so it keeps all that the file was made for."""
    return Lack(problem, file.path, [*file.options, *more_options])


class Precompiled:
    """It is empty if no file was named for the model, or if `lack` says why none can serve."""

    def __init__(
        self,
        bundles: Sequence[tuple[files.PrecompiledFile, Bundle]] = (),
        lack: Lack | None = None,
    ) -> None:
        """Of two Bundles with the same request, the first is used."""
        self._lack, self._files = lack, [file for file, _ in bundles]
        self.bundles: dict[Request, Bundle] = {}
        for _, bundle in bundles:
            self.bundles |= {x: bundle for x in bundle.images if x not in self.bundles}

    def has_graph(self, graph: int) -> bool:
        return any(request.graph == graph for request in self.bundles)

    def serving(self, wanted: Request) -> Request | None:
        """Its request for these inputs, or else for a bucket that holds them."""
        shapes = cast(Shapes, wanted.shapes)
        found = [
            request
            for request in self.bundles
            if request._replace(shapes=shapes, capacity_scale=wanted.capacity_scale) == wanted
            if holds(request.shapes, shapes)
        ]
        return min(found, key=lambda request: request.is_bucket, default=None)

    def lacking(self, wanted: Request) -> Lack | None:
        """None for what no file is expected to have: inner tensors, and a NumPy step's callees."""
        if not self._files:
            return self._lack
        file = self._files[0]
        alike = [x for x in self.bundles if (x.graph, x.outputs) == (wanted.graph, wanted.outputs)]
        if not (alike or wanted.feedback):
            return None
        if all(x.feedback != wanted.feedback for x in alike):
            problem = f"{file.path} has no plan with this feedback"
            return _lack_of(file, problem, "--feedback", "OUTPUT=INPUT")
        if all(x.numerics != wanted.numerics for x in alike):
            problem = f"{file.path} has no plan for the numerics {wanted.numerics!r}"
            return _lack_of(file, problem, "--numerics", wanted.numerics)
        if all(x.precision != wanted.precision for x in alike):
            problem = f"{file.path} has no plan for the precision {wanted.precision!r}"
            return _lack_of(file, problem, "--precision", wanted.precision)
        if wanted.resized:
            return Lack(f"{file.path} cannot serve a model whose state is resized", path="")
        if wanted.is_bucket or wanted.capacity_scale != 1:
            return Lack(f"these inputs outgrow every plan in {file.path}", path="")
        shapes = [list(shape) for shape in wanted.shapes]
        problem = f"{file.path} has no plan for inputs of shapes {shapes}"
        return _lack_of(file, problem, *_shape_options(wanted.shapes, alike[0].shapes))

    def after_a_change(self) -> Precompiled:
        """For the same model with other constants."""
        if not self._files:
            return self
        return Precompiled(lack=Lack(f"{self._files[0].path} has the weights from before", path=""))


def _shape_options(wanted: Bucket, first: Bucket) -> Iterator[str]:
    """An input's first shape may have gone without saying, and must still go with the others'."""
    for position, (shape, own) in enumerate(zip(wanted, first)):
        if shape != own:
            for sizes in [own, shape] if len(wanted) > 1 else [shape]:
                yield from ("--shape", f"{position}={','.join(map(str, sizes))}")


def paths_of(named: Paths | None) -> tuple[str, ...]:
    """Absolute, since a pickle takes them to other processes."""
    listed = [named] if isinstance(named, (str, os.PathLike)) else named or ()
    if not (
        isinstance(listed, (list, tuple)) and all(isinstance(x, (str, os.PathLike)) for x in listed)
    ):
        raise InputError(f"compiled must be the path of a file, not {type(named).__name__}")
    return tuple(os.path.abspath(os.path.expanduser(path)) for path in listed if path != "")


def precompiled_for(model: Model, named: Sequence[str]) -> Precompiled:
    """From the named files, one of which must be for this model, or else from QRT_COMPILED's."""
    paths = named or paths_of(os.environ.get(VARIABLE, "").split(os.pathsep))
    if not (paths and model.is_as_read):
        return Precompiled()
    opened = [files.open_precompiled(path) for path in paths]
    stale = [file for file in opened if file.release != release()]
    own = {file: names for file in opened if file not in stale and (names := file.targets(model))}
    if own:
        return _for_this_processor(model, own)
    # Of another release's file, only a size hints at which model it is for.
    likely = [file for file in stale if len(model.content) in file.model_sizes]
    if suspects := likely or (stale if named else []):
        file = suspects[0]
        releases = f"{file.release}, and this is {release()}"
        problem = f"{file.path} was made by another release of qrt ({releases})"
        return Precompiled(lack=_lack_of(file, problem))
    if named:
        raise InputError(f"{paths[0]} was made from another model: `qrt compile` this one")
    # The size tells which it is, of the models in someone else's package.
    problem = f"no file in {VARIABLE} was made from this model of {len(model.content):,} bytes"
    return Precompiled(lack=Lack(problem, "FILE"))


def _for_this_processor(model: Model, own: dict[files.PrecompiledFile, list[str]]) -> Precompiled:
    """`own` has the names of each file's targets."""
    first = next(iter(own))
    if uses_user_operators(model):
        problem = f"{first.path} lacks the operators that were registered"
        return Precompiled(lack=_lack_of(first, problem))
    best: dict[files.PrecompiledFile, Bundle] = {}
    for target in runnable():
        for file, names in own.items():
            if target.name in names and file not in best:
                best[file] = file.bundle(model, target.name)
    if best:
        return Precompiled([*best.items()])
    listed = ", ".join(name for names in own.values() for name in names)
    if (host := Target.host()) is None:
        problem = f"{first.path} is for {listed}, and qrt has no code for this processor"
        return Precompiled(lack=Lack(problem, path=""))
    problem = f"{first.path} is for {listed}, which this processor does not run"
    return Precompiled(lack=_lack_of(first, problem, "--target", host.name))

"""The compiler as a function. It runs nothing, and does not look at the machine."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from qrt import on_demand
from qrt.bundle.bundle import NO_DRIVER, Bundle
from qrt.bundle.image import Code
from qrt.bundle.request import Request
from qrt.bundle.store import Store
from qrt.bundle.target import Target
from qrt.compiler import llvm
from qrt.compiler.driver_code import driver_module
from qrt.compiler.pool import Pool
from qrt.graph import Model
from qrt.planning.configure import Configuration, configure

if TYPE_CHECKING:
    from qrt.compiler import stages
else:  # The driver compiles while this imports the kernels.
    stages = on_demand.Module("qrt.compiler.stages")

_drivers: dict[str, Code] = {}  # by architecture


def compile(
    model: Model, requests: Iterable[Request], target: Target | None, store: Store | None = None
) -> Bundle:
    """Without a Target, every step is NumPy's. `store` only saves work that was done before."""
    return compile_configured((configure(model, x) for x in requests), target, store)


def compile_configured(
    configurations: Iterable[Configuration], target: Target | None, store: Store | None = None
) -> Bundle:
    """For a caller that keeps the Configurations, whose Layers its NumPy steps run."""
    store, images, segments = store or Store(), {}, dict[str, np.ndarray]()
    with _compiling_driver(target, store) as driver:
        for configuration in configurations:
            pool = target and Pool(store)
            with stages.compiling():
                images[configuration.request] = stages.image(configuration, target, pool, store)
            segments |= pool.segments if pool else {}
        return Bundle(target, images, segments, driver())


@contextlib.contextmanager
def _compiling_driver(target: Target | None, store: Store) -> Iterator[Callable[[], Code]]:
    """On another core, which is idle until there are kernels. What this yields waits for it."""
    if target is None or target.architecture in _drivers:
        yield lambda: _drivers[target.architecture] if target else NO_DRIVER
        return
    with llvm.Compilation(target.architecture, (), store.cache) as compilation:
        compilation.add(driver_module(target.architecture))
        yield lambda: _drivers.setdefault(target.architecture, compilation.code())

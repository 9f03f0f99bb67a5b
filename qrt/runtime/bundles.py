"""Where a model's Bundles come from: a precompiled file, the cache, the JIT, or else NumPy."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from qrt import on_demand
from qrt.backend_cpu.user_operators import uses_user_operators
from qrt.bundle import keys
from qrt.bundle.bundle import Bundle
from qrt.bundle.cache import cache_of
from qrt.bundle.request import Request
from qrt.bundle.store import Store, store_of
from qrt.bundle.target import Target
from qrt.errors import UnsupportedError
from qrt.graph import Model
from qrt.limits import limits
from qrt.mapping import release_heap, release_pages
from qrt.runtime import jit
from qrt.runtime.precompiled import Precompiled

if TYPE_CHECKING:
    from qrt.compiler import pipeline
    from qrt.planning import configure as planning
    from qrt.planning import support
else:
    pipeline = on_demand.Module("qrt.compiler.pipeline")
    planning = on_demand.Module("qrt.planning.configure")
    support = on_demand.Module("qrt.planning.support")

_LARGE_WEIGHTS_BYTES = 16 << 20


class Unlinked(NamedTuple):
    """A plan that only waits to be linked."""

    bundle: Bundle
    request: Request
    configuration: Callable[[], planning.Configuration]  # which only NumPy steps need


class BundleSource:
    """It knows no state, so any thread may ask it."""

    def __init__(self, model: Model, target: Target | None, precompiled: Precompiled) -> None:
        """`target` is the JIT's, if there is one."""
        self._model, self._target, self.precompiled = model, target, precompiled
        self._has_warned = False

    @property
    def has_jit(self) -> bool:
        return self._target is not None

    def require_supported(self, graph: int, *, widened: bool = False) -> None:
        """The answer is cached too, since finding it imports every operator."""
        if self.precompiled.has_graph(graph):
            return
        key = self._key_of("supported", graph, widened)
        if key is None or self._store.cache.read(key) is None:
            with on_demand.planning:
                support.require_supported(self._model, graph, widened=widened)
            if key:
                self._store.cache.write(key, [])

    def configure(self, request: Request) -> planning.Configuration:
        with on_demand.planning:
            return planning.configure(self._model, request)

    def get(self, request: Request, *, is_awaited: bool = True) -> Unlinked:
        if bundle := self.precompiled.bundles.get(request):
            # Planning held it to the limits of the machine that compiled it.
            limits.check("arena_bytes", bundle.images[request].manifest.arena_bytes, "its memory")
            return Unlinked(bundle, request, functools.partial(self.configure, request))
        found = self._from_jit(request, is_awaited) or self.in_numpy(request)
        if not self._has_warned and (lack := self.precompiled.lacking(request)):
            self._has_warned = True
            instead = "compiles here" if found.bundle.target else "runs its slower NumPy kernels"
            remedy = f". To remake it: {lack.way_out}" if lack.path else ""
            message = f"qrt {instead}, since {lack.problem}{remedy}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return found

    def in_numpy(self, request: Request) -> Unlinked:
        if request.is_bucket:
            raise UnsupportedError("only native code takes inputs of varying shapes")
        configuration = self.configure(request._replace(capacity_scale=0))
        with on_demand.planning:
            bundle = pipeline.compile_configured([configuration], None)
        return Unlinked(bundle, configuration.request, lambda: configuration)

    def _from_jit(self, request: Request, is_awaited: bool) -> Unlinked | None:
        if self._target is None:
            return None
        key = self._key_of("bundle", request, self._target)
        configure = functools.partial(self.configure, request)
        if key and (bundle := self._store.bundle(key)):
            return Unlinked(bundle, request, configure)
        with jit.compiling, self._store.lock(key):
            # Another thread or process may have compiled it during the wait.
            if key and (bundle := self._store.bundle(key)):
                return Unlinked(bundle, request, configure)
            configuration = configure()
            if not jit.llvm_serves():
                self._target = None
                return None
            for listener in jit.on_compile if is_awaited else ():
                listener()
            bundle = pipeline.compile_configured([configuration], self._target, self._store)
            if key:
                self._store.add_bundle(key, bundle)
        for content in self._model.contents.values():
            release_pages(content)
        if sum(segment.nbytes for segment in bundle.segments.values()) >= _LARGE_WEIGHTS_BYTES:
            release_heap()
        # A Configuration holds every folded constant, so it is kept only if it is needed.
        has_numpy_steps = bundle.images[request].manifest.numpy_steps
        return Unlinked(bundle, request, (lambda: configuration) if has_numpy_steps else configure)

    @functools.cached_property
    def _store(self) -> Store:
        return store_of(self._model_key, cache_of(self._model))

    @property
    def _model_key(self) -> str | None:
        """A model that was made or changed in memory is not its file's content."""
        return keys.model_key(self._model) if self._target and self._model.is_as_read else None

    def _key_of(self, *parts: object) -> str | None:
        """None if nothing may be cached."""
        if not self._model_key or uses_user_operators(self._model):
            return None
        return keys.key_of(self._model_key, keys.code_key(), limits.on_models(), *parts)

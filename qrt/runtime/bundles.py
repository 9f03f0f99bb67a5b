"""Where a model's Images come from: this process, the cache, or else the planner."""

from __future__ import annotations

import functools
import importlib.util
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from qrt import executable, on_demand
from qrt.backend_cpu.user_operators import user_operators
from qrt.bundle import keys
from qrt.bundle.cache import Cache, cache_of
from qrt.bundle.image import LITERALS, Image
from qrt.bundle.request import Request
from qrt.bundle.spaces import Space
from qrt.compiler.pool import pool_of
from qrt.graph import Model
from qrt.mapping import release_pages

if TYPE_CHECKING:
    from qrt.compiler import assemble, targets
    from qrt.planning import support
    from qrt.planning.configure import Configuration
else:
    targets = on_demand.Module("qrt.compiler.targets")
    assemble = on_demand.Module("qrt.compiler.assemble")
    support = on_demand.Module("qrt.planning.support")

Segments = dict[str, np.ndarray]

_in_use: weakref.WeakValueDictionary[tuple[str, Cache], Image] = weakref.WeakValueDictionary()


@functools.cache
def jit_may_run() -> bool:
    """Without importing LLVM, which has the last word if anything must be compiled."""
    with on_demand.planning:
        is_installed = importlib.util.find_spec("llvmlite") is not None
        return sys.maxsize > 2**32 and is_installed and executable.is_allowed()


class Images:
    def __init__(self, model: Model, jit: bool) -> None:
        self._model, self.jit = model, jit and jit_may_run()
        # A model that was made or changed in memory is not its file's content.
        self._key = keys.model_key(model) if self.jit and model.is_as_read else None
        self._cache = cache_of(model)
        self._pool = pool_of(self._key, self._cache)

    def require_supported(self, graph: int) -> None:
        """The answer is cached too, since finding it imports every operator."""
        key = self._key_of("supported", graph)
        if key is None or self._cache.read(key) is None:
            with on_demand.planning:
                support.require_supported(self._model, graph)
            if key:
                self._cache.write(key, [])

    def get(
        self,
        request: Request,
        options: object,
        threads: int,
        configure: Callable[[], Configuration],
    ) -> tuple[Image, Segments]:
        """`options` is whatever else shapes the plan. Its repr is part of the key."""
        key = self._key_of("image", request, options, threads) if request.jit else None
        if key and (found := self._stored(key)):
            return found
        with on_demand.planning:
            isa = targets.selected() if request.jit else None
            pool = self._pool if isa else None
            image, segments = assemble.assemble(configure(), request.outputs, isa, threads, pool)
            if key and isa:
                self._cache.write(key, image.sections())
                _in_use[key, self._cache] = image
        if isa:
            for content in self._model.content, *self._model.weights.values():
                release_pages(content)
        return image, segments

    def _key_of(self, *parts: object) -> str | None:
        """None if nothing may be cached. A user's function can change while its name stays."""
        operators = (operator for graph in self._model.graphs for operator in graph.operators)
        if not self._key or (user_operators and any(x.name in user_operators for x in operators)):
            return None
        return keys.key_of(self._key, keys.planner_key(), *parts)

    def _stored(self, key: str) -> tuple[Image, Segments] | None:
        image = _in_use.get((key, self._cache))
        if image is None and (content := self._cache.read(key)) is not None:
            image = _in_use[key, self._cache] = Image.read(content)
        if image is None:
            return None
        segments = {}
        for space, name, _ in image.manifest.regions:
            if space is Space.CONSTANT and name != LITERALS:
                if (segment := self._pool.segment(name)) is None:
                    return None
                segments[name] = segment
        return image, segments

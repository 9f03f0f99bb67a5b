"""From a sequence of tokens to the logits of the next, with a KV cache that outlives the call."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from qrt.bundle.request import Request
from qrt.errors import InputError, ModelError
from qrt.format import load
from qrt.format.files import ModelFile
from qrt.graph import Model
from qrt.language.cache import Cache, Contents
from qrt.language.inputs import Inputs
from qrt.language.plans import ForwardPlans, slots_for
from qrt.language.signatures import decoder_spec
from qrt.language.steps import Step, prompt_steps
from qrt.limits import out_of_memory
from qrt.runtime.executor import Executor

_FIRST_SLOTS = 1024  # of a cache that grows


class TokenSequence:
    """A prompt, and the tokens that have been chosen after it."""

    def __init__(self, prompt: list[int], steps: list[Step]) -> None:
        self.tokens, self.steps = list(prompt), steps
        self.turns = 0  # how often it has taken the cache
        self.saved: Contents | None = None  # the cache as it left it, while another has it

    def __len__(self) -> int:
        return len(self.tokens)

    def append(self, token: int) -> None:
        self.steps.append(Step(self.steps[-1].forward, len(self), (token,)))
        self.tokens.append(token)


class Decoder:
    """Native code gets the whole cache at once, since it touches only the slots in use.

    NumPy copies all that it is given, and a system may not lend that much memory. Then the cache
    starts small and doubles as it fills, with new plans each time.
    """

    def __init__(
        self,
        file: ModelFile,
        sliding_window: int,
        options: Mapping[str, Any],
        context: int | None = None,
    ) -> None:
        self._model, self._options = load(file), options
        self.spec = spec = decoder_spec(self._model)
        self.capacity = _checked_context(context, spec.capacity)
        self._inputs = Inputs(spec, file, sliding_window, options)
        self._plans = self._first_plans()
        self._cache = Cache(self._plans.cache_arrays, spec)
        self._lock = threading.Lock()
        self._last_served: Callable[[], TokenSequence | None] = lambda: None

    @property
    def embedders(self) -> list[Executor]:
        return self._inputs.executors

    @property
    def requests(self) -> list[tuple[Model, Request]]:
        """For its forward passes, with any context."""
        spec = self.spec
        return [(self._model, self._plans.request(f, spec.capacity)) for f in spec.forwards]

    def begin(self, prompt: list[int]) -> TokenSequence:
        return TokenSequence(prompt, prompt_steps(self.spec, prompt))

    def logits(self, sequence: TokenSequence) -> np.ndarray:
        """Only the steps that the cache lacks are run, whichever sequence it last served."""
        with self._lock:
            if self._last_served() is not sequence:
                self._switch_to(sequence)
            self._cache.rewind(len(sequence.steps) - 1)
            *earlier, last = sequence.steps[len(self._cache.steps) :]
            self._make_room(max(step.end for step in (*earlier, last)))
            for step in earlier:
                self._cache.append(step, self._run)
            logits = self._cache.append(last, self._run)
        if not logits.size or logits.shape[-1:] != (self.spec.vocabulary,):
            raise ModelError(f"its logits are {list(logits.shape)}, not {self.spec.logits}")
        return logits.reshape(-1, self.spec.vocabulary)[0]

    def _first_plans(self) -> ForwardPlans:
        with contextlib.suppress(MemoryError):
            plans = ForwardPlans(self._model, self.spec, self._options, self.spec.capacity)
            if plans.are_native:
                return plans
        return self._growing_plans(1)

    def _growing_plans(self, used: int) -> ForwardPlans:
        slots = min(slots_for(used, _FIRST_SLOTS), self.spec.capacity)
        try:
            return ForwardPlans(self._model, self.spec, self._options, slots)
        except MemoryError as error:
            raise out_of_memory(error) from error

    def _make_room(self, used: int) -> None:
        if used > self._plans.stored_slots:
            plans = self._growing_plans(used)
            cache = Cache(plans.cache_arrays, self.spec)
            cache.load(self._cache.save())
            self._plans, self._cache = plans, cache

    def _switch_to(self, sequence: TokenSequence) -> None:
        displaced, self._last_served = self._last_served(), lambda: None
        # Most answers that are interrupted never go on, so only one that has is worth a copy.
        if displaced is not None and displaced.turns > 1:
            displaced.saved = self._cache.save()
        if sequence.saved:
            self._cache.load(sequence.saved)
        self._cache.keep_common(sequence.steps)
        sequence.turns, sequence.saved = sequence.turns + 1, None
        self._last_served = weakref.ref(sequence)

    def _run(self, step: Step) -> np.ndarray:
        return self._plans.run(step, self._inputs.of)


def _checked_context(context: int | None, most: int) -> int:
    if context is None:
        return most
    if isinstance(context, bool) or not isinstance(context, Integral) or context < 1:
        raise InputError(f"context must be a whole number from 1 up, not {context!r}")
    if context > most:
        raise InputError(
            f"a context of {context:,} tokens is more than the model's KV cache holds: give "
            f"{most:,} at most, or export the model with a longer cache"
        )
    return int(context)

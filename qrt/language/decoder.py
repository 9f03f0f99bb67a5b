"""From a sequence of tokens to the logits of the next, with a KV cache that outlives the call."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from qrt.errors import InputError
from qrt.format import load
from qrt.format.files import ModelFile
from qrt.language.inputs import Inputs
from qrt.language.signatures import LOGITS, Forward, decoder_spec
from qrt.runtime.executor import Executor
from qrt.runtime.values import Outputs

# A forward pass reads all the weights once, which takes about as long as this many tokens do.
_TOKENS_PER_WEIGHT_READ = 8
_PADDING = 0


class Decoder:
    def __init__(
        self,
        file: ModelFile,
        sliding_window: int,
        options: Mapping[str, Any],
        context: int | None = None,
    ) -> None:
        model = load(file)
        self.spec = spec = decoder_spec(model)
        self.capacity = _checked_context(context, spec.capacity)
        self._inputs = Inputs(spec, file, sliding_window, options)
        feedback = {name: name for name in spec.decode.cache}
        decode = Executor(model, signature=spec.decode.key, feedback=feedback, **options)
        self._executors = {
            forward: decode.with_signature(forward.key, feedback=feedback)
            for forward in spec.prefills
        }
        self._executors[spec.decode] = decode
        self._lock = threading.Lock()
        self._cached: list[int] = []  # the tokens whose keys and values the cache holds

    @property
    def executors(self) -> list[Executor]:
        """All that it may run."""
        return [*self._executors.values(), *self._inputs.executors]

    def logits(self, tokens: list[int]) -> np.ndarray:
        """Only what the cache lacks is computed, whichever sequence it last served."""
        with self._lock:
            self._keep_prefix(tokens[:-1])
            # Prefill gives no logits, so the last token is always decoded.
            while (missing := len(tokens) - 1 - len(self._cached)) > 0:
                self._append(self._cheapest(missing), tokens[:-1])
            outputs = self._append(self.spec.decode, tokens)
        return outputs.real(LOGITS).reshape(-1, self.spec.vocabulary)[0]

    def _keep_prefix(self, tokens: list[int]) -> None:
        cached = self._cached
        if tokens[: len(cached)] != cached:
            differing = (at for at, (a, b) in enumerate(zip(cached, tokens)) if a != b)
            del cached[next(differing, len(tokens)) if self.spec.can_rewind else 0 :]
        if not cached and not self.spec.can_rewind:
            self._executors[self.spec.decode].reset_state()

    def _cheapest(self, missing: int) -> Forward:
        """The forward pass that costs least for each token that it adds."""
        # Padding would stay in a cache that cannot be overwritten.
        forwards = [f for f in self.spec.prefills if self.spec.can_rewind or f.length <= missing]
        return min(
            [self.spec.decode, *forwards],
            key=lambda f: (_TOKENS_PER_WEIGHT_READ + f.length) / min(f.length, missing),
        )

    def _append(self, forward: Forward, tokens: list[int]) -> Outputs:
        """Add as many of the tokens that the cache lacks as the forward pass takes."""
        # Where padding would pass the end of the cache, it starts earlier and repeats some tokens.
        start = min(len(self._cached), self.spec.capacity - forward.length)
        chunk = tokens[start : start + forward.length]
        padded = np.array(chunk + [_PADDING] * (forward.length - len(chunk)))
        inputs = self._inputs.of(forward, padded, start)
        # If the run is interrupted, whatever it may have written counts as lost.
        self._cached = tokens[: start if self.spec.can_rewind else 0]
        outputs = self._run(forward, inputs)
        self._cached = tokens[: start + len(chunk)]
        return outputs

    def _run(self, forward: Forward, inputs: Mapping[str, np.ndarray]) -> Outputs:
        return self._executors[forward].run(**inputs)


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

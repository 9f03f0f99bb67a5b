"""From a sequence of tokens to the logits of the next, with a KV cache that outlives the call."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from qrt.format import load
from qrt.format.files import ModelFile
from qrt.language.inputs import Inputs
from qrt.language.signatures import LOGITS, Step, find_layout
from qrt.runtime.executor import Executor
from qrt.runtime.values import Outputs

# A step reads all the weights once. That takes about as long as computing with this many tokens.
_TOKENS_PER_WEIGHT_READ = 8
_PADDING = 0


class Decoder:
    def __init__(self, file: ModelFile, sliding_window: int, options: Mapping[str, Any]) -> None:
        model = load(file)
        self.layout = layout = find_layout(model)
        self._inputs = Inputs(layout, file, sliding_window, options)
        feedback = {name: name for name in layout.decode.cache}
        decode = Executor(model, signature=layout.decode.key, feedback=feedback, **options)
        self._executors = {
            step: decode.with_signature(step.key, feedback=feedback) for step in layout.prefills
        }
        self._executors[layout.decode] = decode
        self._lock = threading.Lock()
        self._cached: list[int] = []  # the tokens whose keys and values the cache holds

    def logits(self, tokens: list[int]) -> np.ndarray:
        """Only what the cache lacks is computed, whichever sequence it last served."""
        with self._lock:
            self._keep_prefix(tokens[:-1])
            # Prefill gives no logits, so the last token is always decoded.
            while (missing := len(tokens) - 1 - len(self._cached)) > 0:
                self._append(self._cheapest(missing), tokens[:-1])
            outputs = self._append(self.layout.decode, tokens)
        return outputs.real(LOGITS).reshape(-1, self.layout.vocabulary)[0]

    def _keep_prefix(self, tokens: list[int]) -> None:
        cached = self._cached
        if tokens[: len(cached)] != cached:
            differing = (at for at, (a, b) in enumerate(zip(cached, tokens)) if a != b)
            del cached[next(differing, len(tokens)) if self.layout.can_rewind else 0 :]
        if not cached and not self.layout.can_rewind:
            self._executors[self.layout.decode].reset_state()

    def _cheapest(self, missing: int) -> Step:
        """The step that costs least for each token that it adds."""
        # Padding would stay in a cache that cannot be overwritten.
        steps = [s for s in self.layout.prefills if self.layout.can_rewind or s.length <= missing]
        return min(
            [self.layout.decode, *steps],
            key=lambda step: (_TOKENS_PER_WEIGHT_READ + step.length) / min(step.length, missing),
        )

    def _append(self, step: Step, tokens: list[int]) -> Outputs:
        """Add as many of the tokens that the cache lacks as the step takes."""
        # A padded step that would pass the cache's end starts earlier, and repeats some tokens.
        start = min(len(self._cached), self.layout.capacity - step.length)
        chunk = tokens[start : start + step.length]
        padded = np.array(chunk + [_PADDING] * (step.length - len(chunk)))
        inputs = self._inputs.of(step, padded, start)
        # If the run is interrupted, whatever it may have written counts as lost.
        self._cached = tokens[: start if self.layout.can_rewind else 0]
        outputs = self._run(step, inputs)
        self._cached = tokens[: start + len(chunk)]
        return outputs

    def _run(self, step: Step, inputs: Mapping[str, np.ndarray]) -> Outputs:
        return self._executors[step].run(**inputs)

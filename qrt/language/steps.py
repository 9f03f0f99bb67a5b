"""Which forward passes take a prompt.

Prefill and decode round differently, and a model that quantizes its activations magnifies that
into other tokens. So the choice rests on the prompt alone, and never on what the cache holds.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from qrt.language.signatures import DecoderSpec, Forward

# A forward pass reads all the weights once, which takes about as long as this many tokens do.
_TOKENS_PER_WEIGHT_READ = 8


class Step(NamedTuple):
    """One forward pass. After equal steps, equal ones leave the same bits in the cache."""

    forward: Forward
    start: int
    tokens: tuple[int, ...]  # without any padding

    @property
    def end(self) -> int:
        """Of the slots that it writes, with padding."""
        return self.start + self.forward.length


def prompt_steps(spec: DecoderSpec, prompt: Sequence[int]) -> list[Step]:
    """Prefill gives no logits, so the last step decodes."""
    steps, start, last = [], 0, len(prompt) - 1
    while start < last:
        choices = [_step(f, prompt, start, last) for f in (spec.decode, *spec.prefills)]
        steps.append(min((x for x in choices if _is_possible(spec, x)), key=_cost_per_token))
        start += len(steps[-1].tokens)
    return [*steps, Step(spec.decode, last, (prompt[last],))]


def _step(forward: Forward, prompt: Sequence[int], start: int, end: int) -> Step:
    tokens = tuple(prompt[start : min(start + forward.length, end)])
    padding = forward.padding
    # A graph that tells padding by its id takes it to be at the end.
    if forward.length > 1 and padding and padding.is_told_by_id and padding.token in tokens:
        tokens = tokens[: tokens.index(padding.token)]
    return Step(forward, start, tokens)


def _is_possible(spec: DecoderSpec, step: Step) -> bool:
    is_full = len(step.tokens) == step.forward.length
    return step.end <= spec.capacity and (is_full or bool(step.tokens and step.forward.padding))


def _cost_per_token(step: Step) -> float:
    return (_TOKENS_PER_WEIGHT_READ + step.forward.length) / len(step.tokens)

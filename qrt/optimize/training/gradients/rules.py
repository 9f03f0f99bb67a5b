"""The table of gradient rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from qrt.optimize.training.trace import Symbol

Gradients = Sequence[Symbol | None]
"""One for each input, in that input's shape. None, or a list that ends early, stands for zero."""

Rule = Callable[..., Gradients]
"""(operator, *its outputs' gradients), which have been taken through any fused activation."""

RULES: dict[str, Rule] = {}


def gradient(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register

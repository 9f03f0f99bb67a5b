"""Check which outputs a user wants fed back as inputs, and make the state that holds them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from qrt.errors import InputError
from qrt.graph import Tensor
from qrt.graph.variables import Feedback
from qrt.runtime.state import State

Ends = Sequence[tuple[int, Tensor]]
"""A graph's inputs or its outputs: each one's index, and its tensor under the user's name."""


def feedback_pairs(
    feedback: Mapping[str, str], inputs: Ends, outputs: Ends, state: State
) -> tuple[Feedback, ...]:
    if not isinstance(feedback, Mapping):
        raise InputError("feedback must be a dict from the names of outputs to those of inputs")
    if len(set(feedback.values())) < len(feedback):
        raise InputError("feedback gives one input two outputs")
    pairs = []
    for output_name, input_name in feedback.items():
        result, output = _named(outputs, output_name, "output")
        source, input = _named(inputs, input_name, "input")
        if output.type != input.type or input.dtype.hasobject or not _scaled_alike(output, input):
            raise InputError(
                f"output {output_name!r} ({output}) cannot feed input {input_name!r} ({input}): "
                "they must be numbers of one type and one quantization"
            )
        pairs.append(Feedback(f"feedback/{input_name}", source, result))
        state.add_feedback(pairs[-1].variable, input)
    return tuple(sorted(pairs, key=lambda pair: pair.input))  # so that any order has the same plan


def _named(ends: Ends, name: str, side: str) -> tuple[int, Tensor]:
    found = next((end for end in ends if end[1].name == name), None)
    if found is None:
        raise InputError(f"feedback names {name!r}, but the model has no such {side}")
    return found


def _scaled_alike(a: Tensor, b: Tensor) -> bool:
    ours, theirs = a.quantization, b.quantization
    if ours is None or theirs is None:
        return ours is theirs
    same_scales = np.array_equal(ours.scales, theirs.scales)
    return same_scales and np.array_equal(ours.zero_points, theirs.zero_points)

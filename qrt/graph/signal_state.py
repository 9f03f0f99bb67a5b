"""The state of the `Signal*` operators, for which a file has no tensors. It starts as zeros."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from qrt.graph import OMITTED, Graph, Operator, Shape

SIGNAL_OPERATORS_WITH_STATE = (
    "SignalDelay",
    "SignalFilterBankSpectralSubtraction",
    "SignalFramer",
    "SignalOverlapAdd",
    "SignalStacker",
)
_COUNTER = (1,), np.dtype(np.int32)


def signal_state(graph: Graph, operator: Operator) -> dict[str, tuple[Shape, np.dtype]]:
    """By the shape that the file gives its input. Configuring reports what is wrong with either."""
    if not operator.inputs or operator.inputs[0] == OMITTED:
        return {}
    x, options = graph.tensors[operator.inputs[0]], operator.options
    outer, length = x.shape[:-1], x.shape[-1] if x.shape else 0

    def samples(*shape: int) -> tuple[Shape, np.dtype]:
        return tuple(max(size, 0) for size in shape), x.dtype

    match operator.name:
        case "SignalDelay":
            return {"history": samples(*outer, _count(options, "delay_length"))}
        case "SignalFramer":
            size, step = _count(options, "frame_size"), max(_count(options, "frame_step"), 1)
            # Without a prefill, the first frame starts with the first sample, so the last one
            # may end before the last step does.
            reach = size if options.get("prefill") else size + -size % step
            return {"history": samples(*outer, reach - step), "heard": _COUNTER}
        case "SignalOverlapAdd":
            return {"tail": samples(*outer[:-1], length - _count(options, "frame_step"))}
        case "SignalStacker":
            context = sum(_count(options, f"stacker_{side}_context") for side in ("left", "right"))
            return {"history": samples(context, _count(options, "num_channels")), "run": _COUNTER}
    return {"noise": samples(_count(options, "num_channels"))}


def _count(options: Mapping[str, Any], name: str) -> int:
    value = options.get(name)
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**24 else 0

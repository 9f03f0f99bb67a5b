"""How many bytes are live at each step, for a pass that must not raise the peak."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from qrt.compiler.memory.arena import spans_of
from qrt.compiler.memory.views import Buffer
from qrt.compiler.steps import Step


class Pressure:
    def __init__(self, steps: Sequence[Step], outputs: Collection[Buffer]) -> None:
        self._steps, self._spans = steps, spans_of(steps, outputs, {})
        self._live = np.zeros(len(steps) + 1, np.int64)
        for buffer, (first, last) in self._spans.items():
            self._live[first : last + 1] += buffer.nbytes
        # Results that lie over their sources can at best halve the peak.
        self._harmless = self._live.max() // 2

    def try_advancing(self, step: int, to: int, saved: Buffer | None) -> bool:
        """Have an earlier step write this one's results, unless that needs more memory.

        `saved` is a buffer that then goes away, as it only passed between the two.
        """
        before = self._live[to : step + 1]
        after = before - (saved.nbytes if saved else 0)
        spans = {x: self._spans[x] for x in self._steps[step].writes() if x in self._spans}
        for buffer, (first, _) in spans.items():
            after[: max(first - to, 0)] += buffer.nbytes
        if after.max() > max(before.max(), self._harmless):
            return False
        before[:] = after
        self._spans |= {x: (min(first, to), last) for x, (first, last) in spans.items()}
        return True

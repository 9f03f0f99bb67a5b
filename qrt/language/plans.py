"""The plans of a decoder's forward passes, in which only the used part of the cache costs time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from qrt.bundle.request import Bucket, Request, Varying, largest
from qrt.errors import LimitError, UnsupportedError
from qrt.graph import Model
from qrt.graph.kv_cache import KeyAxis
from qrt.graph.passes.widening import widened
from qrt.graph.variables import Feedback
from qrt.language.signatures import LOGITS, DecoderSpec, Forward
from qrt.language.steps import Step
from qrt.limits import out_of_memory
from qrt.runtime.feedback import Ends, feedback_pairs
from qrt.runtime.precompiled import paths_of
from qrt.runtime.program import Program
from qrt.runtime.replanning import Replanner
from qrt.runtime.session import Options, Session
from qrt.runtime.values import as_input, to_real

InputsOf = Callable[[Step, int], Mapping[str, np.ndarray]]
"""A step's inputs by name, with masks for that many slots of the cache."""

_FEWEST_SLOTS = 64  # that a plan with fixed shapes is made for


class ForwardPlans:
    """One plan serves a forward pass at any position, with the used slots as a live extent.

    NumPy has no live extents, and a whole cache's scores may pass a limit. Then each plan serves
    twice as many slots as the last.
    """

    def __init__(
        self, model: Model, spec: DecoderSpec, options: Mapping[str, Any], stored_slots: int
    ) -> None:
        """`stored_slots` may be fewer than the file's cache has. No step may end beyond them."""
        self._model, self._spec, self.stored_slots = model, spec, stored_slots
        compiled = paths_of(options.get("compiled"))
        self._session = Session(model, Options(**{**options, "compiled": compiled}))
        self.cache_arrays: dict[str, np.ndarray] = {}  # with their axes as the graph has them
        self._feedback = {forward: self._add_cache(forward) for forward in spec.forwards}
        self._planners = {
            f: Replanner(self._session, self.request(f, stored_slots)) for f in spec.forwards
        }
        self._live: dict[Forward, Program | None] = {}

    @property
    def are_native(self) -> bool:
        bundles = self._session.bundles
        return bundles.has_jit or bool(bundles.precompiled.bundles)

    def request(self, forward: Forward, stored_slots: int) -> Request:
        signature = self._model.signatures[forward.key]
        shapes = _shapes(forward, Varying(0, stored_slots))
        outputs = (signature.outputs[LOGITS],) if forward is self._spec.decode else ()
        request = self._session.request(signature.graph, shapes, outputs, self._feedback[forward])
        return request._replace(key_axis=self._key_axis(forward, stored_slots))

    def run(self, step: Step, inputs_of: InputsOf) -> np.ndarray:
        """The logits, which are empty unless it decodes."""
        forward = step.forward
        try:
            program, slots = self._program(step)
            given = inputs_of(step, slots)
            inputs = [as_input(given[name], tensor) for name, tensor in forward.inputs.items()]
            results = program.run([*inputs, np.zeros(slots, bool)])
        except MemoryError as error:
            raise out_of_memory(error) from error
        return to_real(results[0], self._spec.logits) if results else np.zeros(0)

    def _program(self, step: Step) -> tuple[Program, int]:
        """With the number of slots that it must be given."""
        forward, planner = step.forward, self._planners[step.forward]
        if forward not in self._live:
            program = None
            with contextlib.suppress(LimitError, UnsupportedError):
                program = planner.plan_bucket(self.request(forward, self.stored_slots).shapes)
            self._live[forward] = program
        if program := self._live[forward]:
            return program, step.end
        slots = min(slots_for(step.end, _FEWEST_SLOTS), self.stored_slots)
        return planner.get(largest(_shapes(forward, slots)), exact=True), slots

    def _key_axis(self, forward: Forward, stored_slots: int) -> KeyAxis:
        spec, signature = self._spec, self._model.signatures[forward.key]
        return KeyAxis(
            spec.capacity,
            stored_slots,
            tuple((signature.outputs[name], spec.slot_axes[name]) for name in spec.slice_updates),
            tuple(signature.inputs[name] for name in forward.slot_masks),
            signature.inputs[forward.positions],
        )

    def _add_cache(self, forward: Forward) -> tuple[Feedback, ...]:
        """Feed each of its tensors back, through the variable that all forward passes share."""
        session, signature = self._session, self._model.signatures[forward.key]
        session.bundles.require_supported(signature.graph, widened=True)
        tensors = [*map(widened, self._model.graphs[signature.graph].tensors)]
        keys = self._key_axis(forward, self.stored_slots)

        def ends(indices: Mapping[str, int]) -> Ends:
            return [
                (
                    indices[x],
                    keys.stored(signature.outputs[x], replace(tensors[indices[x]], name=x)),
                )
                for x in forward.cache
            ]

        names = {name: name for name in forward.cache}
        pairs = feedback_pairs(
            names, ends(signature.inputs), ends(signature.outputs), session.state
        )
        arrays = {pair.input: session.arrays[pair.variable] for pair in pairs}
        for name in forward.cache:
            array = arrays[signature.inputs[name]]
            order = keys.stored_order(signature.outputs[name], array.ndim)
            self.cache_arrays[name] = array.transpose(order)
        return pairs


def slots_for(used: int, fewest: int) -> int:
    """A power of two, so that a context that grows needs few plans."""
    return max(1 << (used - 1).bit_length(), fewest)


def _shapes(forward: Forward, slots: int | Varying) -> Bucket:
    """Of the inputs of the trimmed graph."""
    own = (
        (*tensor.shape[:-1], slots) if name in forward.slot_masks else tensor.shape
        for name, tensor in forward.inputs.items()
    )
    return (*own, (slots,))

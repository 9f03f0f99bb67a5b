"""Whether a graph takes its inputs whole, or sample by sample."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from qrt.bundle.request import Request, Shapes
from qrt.errors import InputError, ModelError
from qrt.graph import Model, Tensor
from qrt.graph.batches import Batch, find_batch
from qrt.graph.calls import has_state
from qrt.graph.variables import Feedback
from qrt.runtime.misfits import blaming_inputs
from qrt.runtime.program import Program, SampleBySample
from qrt.runtime.replanning import Replanner
from qrt.runtime.session import Session


class Dispatcher:
    """Finds the program that gives some tensors of one graph. Each is made on first use."""

    def __init__(
        self,
        session: Session,
        index: int,
        outputs: tuple[int, ...],
        feedback: tuple[Feedback, ...] = (),
    ) -> None:
        self.model, self.request = session.model, session.request(index, (), outputs, feedback)
        self.graph, self.inputs = self.model.graphs[index], self.request.inputs(self.model)
        self._whole = Replanner(session, self.request)
        self._takes_batches: bool | None = None  # whole, once a plan has shown whether it does

    def get(self, shapes: Shapes, *, exact: bool = False) -> Program:
        if program := self._whole.known_exact(shapes):
            return program
        if not exact and (bucket := self._whole.known_bucket(shapes)):
            return self._whole.provisional(bucket, shapes)
        if batch := find_batch(shapes, self.inputs):
            if program := self._at_once(batch, shapes, exact) or self._in_turn(
                batch, shapes, exact
            ):
                return program
            exact = True
        with blaming_inputs(self.inputs, shapes):
            return self._whole.get(shapes, exact=exact)

    def _at_once(self, batch: Batch, shapes: Shapes, exact: bool) -> Program | None:
        is_resized_for_one = any(x.graph == self.request.graph for x in self.request.resized)
        if self._takes_batches is False or not (is_resized_for_one or is_free(batch, self.inputs)):
            return None
        # Converters also mark the batch free in graphs that have a 1 built in. An exact plan
        # shows that, where a bucket's would only guard against it.
        is_proved = self._takes_batches or self._whole.is_precompiled(shapes)
        with contextlib.suppress(ModelError):
            program = self._whole.get(shapes, exact=exact or not is_proved)
            self._takes_batches = True
            return program
        return None

    def _in_turn(self, batch: Batch, shapes: Shapes, exact: bool) -> Program | None:
        require_no_state(self.model, self.request, batch)
        with contextlib.suppress(ModelError):
            one = self._whole.get(batch.sample_shapes(shapes), exact=exact)
            self._takes_batches = self._takes_batches or False
            return SampleBySample(one, batch, self.graph.tensors)
        return None


def require_no_state(model: Model, request: Request, batch: Batch) -> None:
    """For a batch that would go sample by sample."""
    if request.feedback or has_state(model, request.graph):
        raise InputError(
            f"the model keeps state for one sample, so a batch of {batch.size} has no clear "
            "meaning: run the steps of a stream in turn, and give each stream its own executor"
        )


def is_free(batch: Batch, inputs: Sequence[Tensor]) -> bool:
    """Whether the file says that the batch may have any size."""
    return all((inputs[at].shape_signature or ())[:1] == (-1,) for at in batch.positions)

"""The steps lowered so far, with their scopes, their faults and the operator that they are for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from qrt.bundle.image import OVER_CAPACITY, WRONG_GUESS, FaultRecord
from qrt.bundle.spaces import Space
from qrt.bundle.table import STATUS_WORDS
from qrt.cker.arithmetic.half import Half
from qrt.compiler.ir.values import I64
from qrt.compiler.kernels.checks import Counting, Fault, Guard, StoreExtents
from qrt.compiler.kernels.elementwise import Writer
from qrt.compiler.lowering.reusable import Reusable
from qrt.compiler.lowering.rules import Declined, require
from qrt.compiler.memory.views import Buffer, View
from qrt.compiler.steps import Label, Step
from qrt.compiler.targets import Isa
from qrt.errors import Error
from qrt.graph import Tensor
from qrt.graph.extents import Condition, Size, Undecided
from qrt.graph.state import StateArray


class Loop(NamedTuple):
    """A WHILE, as the runtime needs it to enforce the `loop_seconds` limit."""

    subject: str
    top: Label
    end: Label
    counters: Buffer
    free_iterations: int


class Recorder:
    def __init__(
        self,
        isa: Isa,
        add_graph: Callable[[Any, Sequence[View | None]], list[View | None]],
    ) -> None:
        self.isa = isa
        self.add_graph = add_graph
        """Adds the steps of a called graph's `Body`, and gives its outputs."""
        self.steps: list[Step] = []
        self.reusable = Reusable()
        self.faults: dict[FaultRecord, int] = {}  # with the number of each
        self.loops: list[Loop] = []
        self.status = View.named(Space.EXTERNAL, "status", I64, (STATUS_WORDS,))
        self.extents = Buffer(I64, 0, Space.EXTERNAL, name="extents")
        self.read_at_live_offsets: set[Buffer] = set()
        """Those with a View such as x[i], which needs the extents though its shape is fixed."""
        self._state: dict[str, View] = {}
        self._callers: list[str] = []
        # Of the operator that is being lowered:
        self.operator = 0  # its index, or that of the main graph's operator that calls it
        self.outputs: Sequence[Tensor] = ()
        self.is_live = False
        self.half: Half | None = None  # what its float products may round their factors to
        self._describe: Callable[[], str] = str

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def subject(self) -> str:
        """How an error names the operator."""
        return ": ".join([*self._callers, self._describe()])

    def begin(self, index: int, describe: Callable[[], str], *, is_live: bool) -> None:
        self.operator = self.operator if self._callers else index
        self._describe, self.is_live = describe, is_live

    def add(self, step: Step) -> None:
        if self.is_live and isinstance(step, Writer):
            require(all(view.fits for view in step.views()))
        step.operators = [self.operator]
        step.uses_extents = self.is_live or not self.read_at_live_offsets.isdisjoint(step.reads())
        self.steps.append(step)

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        """For steps that a run may skip or repeat, so that later ones cannot build on them."""
        mark = self.reusable.mark()
        try:
            yield
        finally:
            self.reusable.forget_since(mark)

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """For the operators of a called graph. Afterwards, the caller is being lowered again."""
        caller = self.outputs, self.is_live, self._describe
        self._callers.append(self._describe())
        try:
            with self.block():
                yield
        finally:
            self._callers.pop()
            self.outputs, self.is_live, self._describe = caller

    @contextlib.contextmanager
    def making(self, output: Tensor) -> Iterator[None]:
        """For a rule that is applied to make something else than the operator's own output."""
        outputs, self.outputs = self.outputs, [output]
        try:
            yield
        finally:
            self.outputs = outputs

    @contextlib.contextmanager
    def apart(self) -> Iterator[list[Step]]:
        """Collect steps, and what they make reusable, apart from the others."""
        outer = self.steps, self.reusable
        self.steps, self.reusable = [], Reusable()
        try:
            yield self.steps
        finally:
            self.steps, self.reusable = outer

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """A rule that declines leaves nothing behind."""
        count, mark = len(self.steps), self.reusable.mark()
        try:
            yield
        except (Declined, Undecided):
            del self.steps[count:]
            self.reusable.forget_since(mark)

    def once(self, key: object, make: Callable[[], Any]) -> Any:
        """Common subexpression elimination: call `make` only for a key that is new."""
        if key not in self.reusable.results:
            self.reusable.results[key] = make()
        return self.reusable.results[key]

    def fault(self, error: type[Error], problem: str) -> Fault:
        """What a kernel can report. `problem` has a {} for each detail."""
        return self._fault(FaultRecord(error.__name__, self.subject, problem))

    def _fault(self, record: FaultRecord) -> Fault:
        return Fault(self.faults.setdefault(record, len(self.faults) + 1), self.status)

    def guard(self, conditions: Sequence[Condition]) -> None:
        """Check during the run what planning assumed about live extents."""
        if conditions:
            kinds = (OVER_CAPACITY if x.is_capacity else WRONG_GUESS for x in conditions)
            faults = [self._fault(FaultRecord(kind, "", "")) for kind in kinds]
            self.add(Guard(list(zip(conditions, faults))))

    def store_extents(self, values: Mapping[Any, View | Size]) -> None:
        if values:
            self.add(StoreExtents(values, self.extents))
            self.reusable.variables.update(dict.fromkeys(values))

    def counting(self, body: Callable[..., None], inputs: list[View], outputs: list[View]) -> None:
        """A Routine that finds a live extent of its outputs, and stores it with `Kernel.define`."""
        self.add(Counting(body, inputs, outputs, self.extents))

    def state(self, array: StateArray) -> View:
        if array.name not in self._state:
            self._state[array.name] = View.named(Space.STATE, array.name, array.dtype, array.shape)
        return self._state[array.name]

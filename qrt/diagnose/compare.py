"""Hold qrt's results against a peer's: at the outputs, and layer by layer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from qrt.diagnose.layers import Layers, quantizes_its_own_results, same_top_class
from qrt.diagnose.micro import file_faults, shape_faults
from qrt.diagnose.peer import Peer, PeerVersion
from qrt.diagnose.peer.faults import explain_refusal, known_faults
from qrt.diagnose.peer.process import PeerCrashError, PeerError
from qrt.diagnose.samples import Case
from qrt.errors import naming
from qrt.predict.loaded import LoadedModel

TOLERANCE = 1e-4
_ROUNDING = 1e-6
_INT8_STEP = 1 / 127
_MOST_DRIFT = 0.1  # between two of qrt's plans for one model, as a share of an output's magnitude


@dataclass
class Difference:
    """Summed over the runs. Integers differ by steps, and must be equal."""

    values: int = 0
    differing: int = 0
    largest: float = 0.0  # infinite if shapes differ, or if only one side is finite

    def add(self, ours: np.ndarray, theirs: np.ndarray, tolerance: float, noise: float = 0) -> bool:
        """Whether they differ. Floats may by `noise`, or by `tolerance` of the peer's largest."""
        allowed = 0.0
        if ours.shape != theirs.shape:
            gaps = np.full(max(ours.size, theirs.size, 1), np.inf)
        elif ours.dtype.kind in "fc":
            with np.errstate(invalid="ignore"):
                wide = theirs.astype(np.result_type(theirs, np.float64))
                gaps = np.nan_to_num(abs(ours - wide), nan=np.inf, posinf=np.inf)
            gaps = np.where((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)), 0, gaps)
            allowed = max(tolerance * _magnitude(theirs), noise)
        elif ours.dtype.kind in "iu":
            # The difference of two 64-bit integers only fits an unsigned one.
            high, low = np.maximum(ours, theirs), np.minimum(ours, theirs)
            gaps = np.subtract(high, low, dtype=np.uint64, casting="unsafe")
        else:
            gaps = np.asarray(ours != theirs)
        differing = int(np.count_nonzero(gaps > allowed))
        self.values += gaps.size
        self.differing += differing
        self.largest = max(self.largest, float(gaps.max(initial=0)))
        return differing > 0


@dataclass
class OutputReport:
    name: str
    type: str
    difference: Difference = field(default_factory=Difference)
    same_top_class: int | None = None  # in how many runs, if the output is one vector


@dataclass
class LayerReport:
    index: int
    operator: str
    tensor: str  # the name of its first output
    total: Difference = field(default_factory=Difference)
    own: Difference = field(default_factory=Difference)  # when it is given the peer's inputs
    known_faults: list[str] = field(default_factory=list)  # that can explain its own difference
    mismatches: bool = False  # it differs by more than the roundings before it explain


@dataclass
class Comparison:
    peer: PeerVersion
    kernels: str  # that really ran
    numerics: str
    outputs: list[OutputReport]
    layers: list[LayerReport] = field(default_factory=list)
    runs: int = 0
    differing_inputs: list[str] = field(default_factory=list)
    peer_failure: str | None = None  # which ended the comparison
    known_faults: list[str] = field(default_factory=list)  # of the peer, that may be the cause
    drifting_inputs: list[str] = field(default_factory=list)  # where only roundings have added up
    other_kernels: list[str] = field(default_factory=list)  # that run what `kernels` refused

    @property
    def first_layer(self) -> LayerReport | None:
        """The first that mismatches."""
        return next((layer for layer in self.layers if layer.mismatches), None)

    @property
    def matches(self) -> bool:
        return not (self.differing_inputs or self.peer_failure or self.first_layer)


def compare(
    model: LoadedModel,
    peer: Peer,
    cases: Iterable[Case],
    *,
    kernels: str = "reference",
    layers: bool = False,
    tolerance: float | None = None,
) -> Comparison:
    """Both sides start each case from a fresh state.

    A `tolerance` is strict. Without one, floats may drift past the default, as long as each layer
    agrees when it is given the peer's inputs.
    """
    comparer = _Comparer(model, peer, kernels, tolerance)
    report, crashed = comparer.report, False
    for case in cases:
        try:
            with naming(case.name):
                comparer.add(case, layers)
        except PeerError as error:
            report.peer_failure, crashed = str(error), isinstance(error, PeerCrashError)
            if not crashed and not report.runs:
                report.other_kernels = _kernels_that_run(model, peer, case, refused=kernels)
            break
    _explain(report, model, crashed)
    return report


class _Comparer:
    def __init__(
        self, model: LoadedModel, peer: Peer, kernels: str, tolerance: float | None
    ) -> None:
        self._model, self._peer = model, peer
        self._tolerance = TOLERANCE if tolerance is None else tolerance
        has_floats = any(tensor.dtype.kind in "fc" for tensor in model.graph.tensors)
        self._may_drift = tolerance is None and has_floats
        self._layers: Layers | None = None
        self._rows: dict[int, LayerReport] = {}
        outputs = [OutputReport(tensor.name, tensor.type) for tensor in model.outputs]
        self.report = Comparison(peer.version, kernels, model.options.numerics, outputs)

    def add(self, case: Case, layers: bool) -> None:
        self._model.executor.reset_state()
        results = list(self._model.executor.run(*case.arrays))
        differs, drifts = self._outputs_differ(case, results), False
        try:
            if layers or (differs and self._may_drift):
                drifts = self._compare_layers(case, results, differs)
        finally:  # the peer may fail on its layers
            if drifts:
                self.report.drifting_inputs.append(case.name)
            elif differs:
                self.report.differing_inputs.append(case.name)

    def _outputs_differ(self, case: Case, results: Sequence[np.ndarray]) -> bool:
        report, differs = self.report, False
        expected = self._peer.run(self._model, case.arrays, report.kernels)
        report.kernels = self._peer.kernels_used(self._model, report.kernels)
        for output, ours, theirs in zip(report.outputs, results, expected):
            differs |= output.difference.add(ours, theirs, self._tolerance)
            if (same := same_top_class(ours, theirs)) is not None:
                output.same_top_class = (output.same_top_class or 0) + same
        report.runs += 1
        return differs

    def _compare_layers(
        self, case: Case, results: Sequence[np.ndarray], outputs_differ: bool
    ) -> bool:
        """Whether something differs, and only because roundings of floats have added up."""
        layers = self._layers = self._layers or Layers(self._model, case.arrays)
        graph, makers, tolerance = layers.graph, layers.makers, self._tolerance
        inner = self._peer.run(self._model, case.arrays, self.report.kernels, list(makers))
        ours, theirs = layers.run(case.arrays), dict(zip(makers, inner))
        # TFLite Micro keeps a file's stale shapes, which the next operator may not take.
        feeds = {
            (index, at): theirs[at]
            for index, operator in enumerate(graph.operators)
            for at in operator.inputs
            if at in theirs and theirs[at].shape == ours[at].shape
        }
        apart = layers.run_apart(case.arrays, feeds)
        in_total, alone, rounded = [], [], False
        for at, index in makers.items():
            operator = graph.operators[index]
            new = LayerReport(index, operator.name, graph.tensors[at].name)
            row = self._rows.setdefault(index, new)
            # Where inputs cancel, as in the mean of normalized values, only their rounding is left.
            inputs = [ours[source] for source in operator.inputs if source in ours]
            noise = min(tolerance, _ROUNDING) * max(map(_magnitude, inputs), default=0)
            if row.total.add(ours[at], theirs[at], tolerance, noise):
                in_total.append(row)
            if self._may_drift and quantizes_its_own_results(self._model.model, graph, operator):
                noise = max(noise, _INT8_STEP * _magnitude(theirs[at]))
            if row.own.add(apart[at], theirs[at], tolerance, noise):
                alone.append(row)
            rounded |= ours[at].dtype.kind in "fc" and not np.array_equal(ours[at], theirs[at])
        self.report.layers = list(self._rows.values())

        # The ordinary run fuses layers, so a fault there would show in no layer alone.
        fusion_differs = any(
            Difference().add(result, ours[at], _MOST_DRIFT)
            for at, result in zip(self._model.output_indices, results)
            if at in ours
        )
        excused = self._may_drift and rounded and not fusion_differs
        for row in alone if excused else alone + in_total:
            row.mismatches = True
        return excused and not alone and bool(outputs_differ or in_total)


def _kernels_that_run(model: LoadedModel, peer: Peer, case: Case, refused: str) -> list[str]:
    found = []
    for kernels in peer.kernels:
        if kernels != refused:
            with contextlib.suppress(PeerError):
                peer.run(model, case.arrays, kernels)
                found.append(peer.kernels_used(model, kernels))
    return list(dict.fromkeys(found))


def _magnitude(array: np.ndarray) -> float:
    """The largest that is finite, among floats."""
    return float(abs(array[np.isfinite(array)]).max(initial=0)) if array.dtype.kind in "fc" else 0


def _explain(report: Comparison, model: LoadedModel, crashed: bool) -> None:
    def faults(index: int, crashes: bool = False) -> list[str]:
        operator, peer = model.graph.operators[index], report.peer.numerics
        return known_faults(model.graph, operator, peer, report.kernels, crashes=crashes)

    everywhere, found = range(len(model.graph.operators)), []
    if report.peer.numerics == "micro" and not report.matches:
        found += file_faults(model.model) + shape_faults(model.model)
    for row in report.layers:
        row.known_faults = faults(row.index) if row.own.differing else []
        found += row.known_faults
    # What gives wrong values in TFLite Micro can also overrun its arena, or never end.
    micro_crashed = crashed and report.peer.numerics == "micro"
    if micro_crashed or (report.differing_inputs and not report.layers):
        found += [fault for index in everywhere for fault in faults(index)]
    if crashed:
        found += [fault for index in everywhere for fault in faults(index, crashes=True)]
    elif report.peer_failure:
        found += explain_refusal(report.peer_failure)
    report.known_faults = list(dict.fromkeys(found))

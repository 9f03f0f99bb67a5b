"""Hold qrt's results against a peer's: at the outputs, and layer by layer."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from qrt.diagnose.layers import Layers, same_top_class
from qrt.diagnose.peer import Peer, PeerCrashError, PeerError, PeerVersion
from qrt.diagnose.peer.faults import explain_refusal, known_faults
from qrt.diagnose.samples import Case
from qrt.errors import naming
from qrt.predict.loaded import LoadedModel

TOLERANCE = 1e-4
_ROUNDING = 1e-6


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

    @property
    def first_layer(self) -> LayerReport | None:
        """The first that differs."""
        return next((x for x in self.layers if x.total.differing or x.own.differing), None)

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
    tolerance: float = TOLERANCE,
) -> Comparison:
    """Both sides start each case from a fresh state."""
    outputs = [OutputReport(tensor.name, tensor.type) for tensor in model.outputs]
    report = Comparison(peer.version, kernels, model.options.numerics, outputs)
    inner, crashed = None, False
    for case in cases:
        try:
            with naming(case.name):
                _compare_outputs(report, model, peer, case, tolerance)
                if layers:
                    inner = inner or Layers(model, case.arrays)
                    _compare_layers(report, inner, peer, case, tolerance)
        except PeerError as error:
            report.peer_failure, crashed = str(error), isinstance(error, PeerCrashError)
            break
    _explain(report, model, crashed)
    return report


def _compare_outputs(
    report: Comparison, model: LoadedModel, peer: Peer, case: Case, tolerance: float
) -> None:
    model.executor.reset_state()
    results = model.executor.run(*case.arrays)
    expected = peer.run(model, case.arrays, report.kernels)
    report.kernels, differs = peer.kernels_used(model, report.kernels), False
    for output, ours, theirs in zip(report.outputs, results, expected):
        differs |= output.difference.add(ours, theirs, tolerance)
        if (same := same_top_class(ours, theirs)) is not None:
            output.same_top_class = (output.same_top_class or 0) + same
    report.runs += 1
    report.differing_inputs += [case.name] * differs


def _compare_layers(
    report: Comparison, layers: Layers, peer: Peer, case: Case, tolerance: float
) -> None:
    graph, makers = layers.graph, layers.makers
    theirs = dict(zip(makers, peer.run(layers.model, case.arrays, report.kernels, list(makers))))
    feeds = {
        (index, at): theirs[at]
        for index, operator in enumerate(graph.operators)
        for at in operator.inputs
        if at in theirs
    }
    ours, apart = layers.run(case.arrays), layers.run_apart(case.arrays, feeds)
    rows = {row.index: row for row in report.layers}
    for at, index in makers.items():
        new = LayerReport(index, graph.operators[index].name, graph.tensors[at].name)
        row = rows.setdefault(index, new)
        # Where inputs cancel, as in the mean of normalized values, only their rounding is left.
        inputs = [ours[source] for source in graph.operators[index].inputs if source in ours]
        noise = min(tolerance, _ROUNDING) * max(map(_magnitude, inputs), default=0)
        row.total.add(ours[at], theirs[at], tolerance, noise)
        row.own.add(apart[at], theirs[at], tolerance, noise)
    report.layers = list(rows.values())


def _magnitude(array: np.ndarray) -> float:
    """The largest that is finite, among floats."""
    return float(abs(array[np.isfinite(array)]).max(initial=0)) if array.dtype.kind in "fc" else 0


def _explain(report: Comparison, model: LoadedModel, crashed: bool) -> None:
    def faults(index: int, crashes: bool = False) -> list[str]:
        operator, peer = model.graph.operators[index], report.peer.numerics
        return known_faults(model.graph, operator, peer, report.kernels, crashes=crashes)

    everywhere, found = range(len(model.graph.operators)), []
    for row in report.layers:
        row.known_faults = faults(row.index) if row.own.differing else []
        found += row.known_faults
    if report.differing_inputs and not report.layers:
        found += [fault for index in everywhere for fault in faults(index)]
    if crashed:
        found += [fault for index in everywhere for fault in faults(index, crashes=True)]
    elif report.peer_failure:
        found += explain_refusal(report.peer_failure, report.kernels)
    report.known_faults = list(dict.fromkeys(found))

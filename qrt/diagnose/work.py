"""What layers have to do, however they are run: multiply-adds, and bytes to read and write."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from qrt.backend_cpu.control import flow
from qrt.backend_cpu.layer import Role
from qrt.backend_cpu.nn.narrow import weights_position
from qrt.cker.arithmetic.products import FloatArithmetic
from qrt.cker.nn import embedding, narrow
from qrt.cker.tensor import gather, scatter
from qrt.graph import OMITTED, Tensor
from qrt.graph.extents import is_live
from qrt.planning.configure import Call, ConfiguredGraph

_LOOKUPS = (gather.gather, gather.gather_nd, embedding.dequantized_rows)
_HOLDING_WEIGHTS = (narrow.narrow_product, embedding.dequantized_rows)  # in their Params
_VALUES_PER_BYTE = {"int4": 2, "uint4": 2, "int2": 4}


class Traffic(NamedTuple):
    constant_bytes: int
    other_bytes: int


def multiply_adds(
    call: Call, iterations: Mapping[str, int], caller: str = "", times: int = 1
) -> Counter[np.dtype]:
    """By the type of the operands, with those of the graphs that it calls natively.

    `iterations` has each native loop's in all, by its subject. A branch counts as its least.
    """
    if call.layer is None or is_live([call.layer.multiply_adds]):
        return Counter()
    if not isinstance(call.layer.params, flow.Callees):
        count = times * call.layer.multiply_adds
        return Counter({_product_type(call): count} if count else {})
    subject = caller + call.subject()
    times = iterations.get(subject, 0) if call.layer.kernel is flow.loop else times
    bodies = [
        sum((multiply_adds(x, iterations, f"{subject}: ", times) for x in body.calls), Counter())
        for body in cast("list[ConfiguredGraph]", call.layer.params.bodies)
    ]
    if call.layer.kernel is flow.loop:
        return sum(bodies, Counter())
    return min(bodies, key=Counter.total, default=Counter())


def _product_type(call: Call) -> np.dtype:
    """A dynamic-range product counts as int8, and one of int16 by int8 as int16."""
    if call.layer and isinstance(params := call.layer.params, narrow.NarrowProductParams):
        return np.dtype(np.float32 if isinstance(params.arithmetic, FloatArithmetic) else np.int8)
    sizes = {call.tensors[at].dtype.itemsize for at in call.operands[:2] if at != OMITTED}
    return np.dtype(np.int16 if 2 in sizes else np.int8 if 1 in sizes else np.float32)


def traffic(
    graph: ConfiguredGraph, groups: Mapping[int, int], halved: Container[int]
) -> dict[int, Traffic]:
    """For each group of fused operators, the tensors that enter and leave it, each once.

    `groups` has the group of each operator that takes time. The others only change strides.
    The `halved` groups may read and write each float32 in 16 bits.
    """
    tensors = graph.tensors
    sources: dict[int, tuple[int, int]] = {}  # of a view: the tensor behind it, and the bytes seen
    makers: dict[int, int] = {}  # the group that makes each tensor
    moved: dict[int, dict[int, int]] = defaultdict(dict)  # by group, then by tensor
    written: dict[int, int] = {}

    def behind(at: int) -> tuple[int, int]:
        return sources.get(at, (at, _stored_bytes(graph, at)))

    def leaves_its_group(at: int) -> None:
        if at in makers:
            moved[makers[at]][at] = written[at]

    for call in graph.calls:
        reads = [behind(at) for at in _read_tensors(call) if at != OMITTED]
        results = {at: _stored_bytes(graph, at) for at in call.results}
        kernel = call.layer and call.layer.kernel
        if call.layer and call.layer.role is Role.VIEW and call.index not in groups:
            source, seen = reads[0]
            sources.update({at: (source, min(seen, size)) for at, size in results.items()})
            continue
        if kernel in _LOOKUPS:
            (table, whole), taken = reads[0], _size(graph, call.results[0])
            reads[0] = table, min(whole * taken // max(_size(graph, table), 1), whole)
        elif kernel is scatter.update_slice:  # in place
            reads, results = reads[1:], dict.fromkeys(results, reads[1][1])
        group = groups.get(call.index, call.index)
        for at, nbytes in reads:
            if makers.get(at) != group:
                moved[group][at] = max(nbytes, moved[group].get(at, 0))
                leaves_its_group(at)
        makers.update(dict.fromkeys(results, group))
        written.update(results)
    for at in graph.graph.outputs:
        leaves_its_group(behind(at)[0])
    return {group: _by_kind(tensors, sizes, group in halved) for group, sizes in moved.items()}


def _read_tensors(call: Call) -> Sequence[int]:
    """A lookup's table comes first."""
    if not (call.layer and call.layer.kernel in _HOLDING_WEIGHTS):
        return call.operands
    return call.operator.inputs[weights_position(call.operator)], *call.operands


def _by_kind(tensors: Sequence[Tensor], sizes: Mapping[int, int], is_halved: bool) -> Traffic:
    if is_halved:
        sizes = {at: n // 2 if tensors[at].type == "float32" else n for at, n in sizes.items()}
    constant = sum(size for at, size in sizes.items() if tensors[at].has_data)
    return Traffic(constant, sum(sizes.values()) - constant)


def _stored_bytes(graph: ConfiguredGraph, at: int) -> int:
    tensor = graph.tensors[at]
    return _size(graph, at) * tensor.dtype.itemsize // _VALUES_PER_BYTE.get(tensor.type, 1)


def _size(graph: ConfiguredGraph, at: int) -> int:
    """Zero for strings, and for a tensor whose size only a run can tell."""
    tensor = graph.tensors[at]
    is_unknown = at in graph.dynamic or is_live(tensor.shape) or tensor.dtype.hasobject
    return 0 if is_unknown else tensor.size

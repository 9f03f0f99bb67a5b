"""Whatever depends on one narrow tensor alone is a table, made by running cker on all its values.

That is exact by construction, and it follows chains through floats: DEQUANTIZE, SIN, QUANTIZE is
one table. The floats on the way are computed only if something else reads them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qrt.backend_cpu.layer import Layer
from qrt.cker.arithmetic import functions, lookup, quantize
from qrt.errors import Error
from qrt.jit.ir.builder import F32, I8, I16, U8
from qrt.jit.ir.expression import look_up, values_of
from qrt.jit.lowering.context import RULES, Lowering, constant, is_constant
from qrt.plan.memory import View

_CONVERSIONS = (quantize.dequantize, functions.cast)  # to floats: exact, and cheaper than a table


class Table(NamedTuple):
    source: View
    results: np.ndarray  # in the order of the source's values


def tabulate(lower: Lowering, layer: Layer, operands: Sequence[View]) -> Table | None:
    """An int16 table is slow to read, so it is made only to keep a chain of floats exact."""
    narrow = (U8, I8, I16) if lower.output.dtype == F32 else (U8, I8)
    sources, arguments = set(), []
    for x in operands:
        if is_constant(x) and x.size == 1:
            arguments.append(constant(x).reshape(()))
            continue
        own = Table(x, values_of(x.dtype)) if x.dtype in narrow else None
        if (table := lower.remembered.get(("table", x), own)) is None:
            return None
        sources.add(table.source)
        arguments.append(table.results)
    if len(sources) != 1:
        return None
    source = sources.pop()
    try:
        (results,) = replace(layer, shapes=[(256**source.dtype.itemsize,)]).run(*arguments)
    except Error:  # Some value is refused, and only a run knows whether it comes.
        return None
    return Table(source, results)


def lower_table(lower: Lowering, layer: Layer, operands: Sequence[View], table: Table) -> View:
    source, results = table
    if results.itemsize == source.dtype.itemsize == 1 and _is_identity(results):
        return replace(source, dtype=results.dtype)
    if results.dtype == F32 and layer.kernel in _CONVERSIONS:
        result = RULES[layer.kernel](lower, layer.params, *operands)
    elif source.dtype == I16:
        params = lookup.LookupParams(np.roll(results, len(results) // 2))
        result = RULES[lookup.lookup](lower, params, source)
    else:
        result = lower.compute(look_up(results, lower.streamable(source)))
    assert isinstance(result, View)
    result = lower.reshape(result, *lower.output.shape)
    if source.dtype != I16 or results.dtype == F32:
        lower.remembered["table", result] = table
    return result


def _is_identity(results: np.ndarray) -> bool:
    """Up to the offset between uint8 and int8, which a View takes care of."""
    return results.dtype in (U8, I8) and np.array_equal(results, values_of(results.dtype))

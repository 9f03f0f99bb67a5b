"""An elementwise function of one 8-bit tensor is a table, made by running cker on all its values.

That is exact by construction. Tables compose, also through floats: DEQUANTIZE, SIN, QUANTIZE is one
table of the first operator's input. The floats between them are computed only if they are read.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qrt.backend_cpu.layer import Layer
from qrt.cker.arithmetic import functions, lookup, quantize
from qrt.compiler.ir.expression import look_up, values_of
from qrt.compiler.ir.values import F32, I8, I16, U8
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.rules import RULES, constant, is_constant
from qrt.compiler.memory.views import View
from qrt.errors import Error

_CONVERSIONS = (quantize.dequantize, functions.cast)  # to floats: exact, and cheaper than a table


class Table(NamedTuple):
    """A tensor as a function of `source`."""

    source: View
    results: np.ndarray  # for each value of the source's type, from the lowest up


def tabulate(lower: Lowering, layer: Layer, operands: Sequence[View]) -> Table | None:
    """The Layer's result as a Table, if its operands are scalar constants and Tables of one source.

    An int16 table is slow to read, so one is started only where the result is float. A chain of
    floats that ends in a QUANTIZE then gives cker's exact integers.
    """
    source_types = (U8, I8, I16) if lower.output.dtype == F32 else (U8, I8)
    sources, arguments = set(), []
    for x in operands:
        if is_constant(x) and x.size == 1:
            arguments.append(constant(x).reshape(()))
            continue
        identity = Table(x, values_of(x.dtype)) if x.dtype in source_types else None
        if (table := lower.reusable.tables.get(x, identity)) is None:
            return None
        sources.add(table.source)
        arguments.append(table.results)
    if len(sources) != 1:
        return None
    source = sources.pop()
    try:
        (results,) = replace(layer, shapes=[(256**source.dtype.itemsize,)]).run(*arguments)
    except Error:  # cker refuses some value, such as a zero divisor, which a run may never meet.
        return None
    return Table(source, results)


def lower_table(lower: Lowering, layer: Layer, operands: Sequence[View], table: Table) -> View:
    """Compute a Table's tensor, and record the Table so that the next operator can extend it."""
    source, results = table
    if results.itemsize == source.dtype.itemsize == 1 and _is_identity(results):
        return replace(source, dtype=results.dtype)
    is_too_large = source.dtype == I16 and lower.isa.prefers_size and layer.kernel in RULES
    if results.dtype == F32 and (layer.kernel in _CONVERSIONS or is_too_large):
        result = RULES[layer.kernel](lower, layer.params, *operands)
    elif source.dtype == I16:
        # cker's table is indexed by the bits read as unsigned, so negative values come last.
        params = lookup.LookupParams(np.roll(results, len(results) // 2))
        result = RULES[lookup.lookup](lower, params, source)
    else:
        result = lower.compute(look_up(results, lower.streamable(source)))
    assert isinstance(result, View)
    result = lower.reshape(result, *lower.output.shape)
    is_worth_extending = source.dtype != I16 or results.dtype == F32
    if is_worth_extending:
        lower.reusable.tables[result] = table
    return result


def _is_identity(results: np.ndarray) -> bool:
    """Whether it changes nothing, or only converts between uint8 and int8, which a View can do."""
    return results.dtype in (U8, I8) and np.array_equal(results, values_of(results.dtype))

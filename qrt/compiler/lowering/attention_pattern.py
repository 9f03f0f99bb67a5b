"""Recognize attention, by following a product's operand back through what has been lowered.

The pattern is a product, a softmax and a second product. Between them may lie any elementwise
operators, and reshapes, transposes and broadcasts, which only change strides.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qrt.backend_cpu.layer import Layer
from qrt.cker.arithmetic import functions, quantize
from qrt.cker.arithmetic.products import FloatArithmetic
from qrt.cker.nn import matmul
from qrt.cker.softmax import fixed_point_softmax, softmax, table_softmax
from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir.expression import Apply, Expression, apply
from qrt.compiler.ir.values import F32, I8
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.reusable import Origin
from qrt.compiler.lowering.rules import Declined, require
from qrt.compiler.memory.composition import NeedsSplit, compose, split
from qrt.compiler.memory.views import Buffer, View
from qrt.graph.extents import capacity, is_live

Kernels = tuple[Callable[..., Any], ...]

_PRODUCTS = (matmul.batch_matmul,)
_SOFTMAXES = (softmax, fixed_point_softmax, table_softmax)
_LONGEST_CHAIN = 12  # of elementwise steps before the softmax, and after it


class Chain(NamedTuple):
    """A tensor as an elementwise function of one Layer's result, and perhaps of other tensors."""

    origin: Origin
    leaf: View  # that result
    expression: Expression

    def others(self) -> list[View]:
        return [view for view in expressions.views(self.expression) if view != self.leaf]

    def of(self, leaf: Expression, other: Callable[[View], View]) -> Expression:
        """The same function of other operands."""
        result = expressions.substitute(
            self.expression, lambda view: leaf if view == self.leaf else other(view)
        )
        assert result is not None
        return result


class Pattern(NamedTuple):
    """result = weights(softmax(logits(queries . keys))) . values, with the same batch axes."""

    queries: View  # [*batch, row, depth]
    keys: View  # [*batch, key, depth]
    scale: float  # of the keys or of the scores, which the queries can take at less cost
    logits: Chain  # from the first product: [*batch, row, key]
    mask: Mask | None
    weights: Chain  # from the softmax, likewise
    values: View  # [*batch, column, key]
    result: View  # [*batch, row, column]
    operators: frozenset[int]  # those before the second product


class Mask(NamedTuple):
    """The last thing that happens to the logits, if that is all that can hide a key."""

    view: View  # floats that are added, or bools that select
    fill: tuple[float, float] | None = None  # what a True and a False amount to, if added

    def as_addend(self) -> Expression:
        if (fill := self.fill) is None:
            return self.view
        return apply(lambda k, x: x.select(k.constant(fill[0], F32), fill[1]), F32, self.view)


def factors(params: matmul.BatchMatMulParams, x: View, y: View) -> tuple[View, View]:
    """A BATCH_MATMUL's operands, as [..., row, depth] and [..., column, depth]."""
    return x.swap_last_axes() if params.adj_x else x, y if params.adj_y else y.swap_last_axes()


def match(lower: Lowering, x: View, values: View, result: View) -> Pattern:
    """Declines unless `x`, which is [*batch, row, key], comes from attention's first half."""
    while True:
        try:
            return _Matcher(lower).match(x, values, result)
        except NeedsSplit as needed:
            axis, inner, row_axis = needed.axis, needed.inner, len(result.shape) - 2
        require(axis <= row_axis)
        x, result = split(x, axis, inner), split(result, axis, inner)
        if axis < row_axis:
            values = split(values, axis, inner)
        else:  # The outer part of the rows becomes a batch axis, as for grouped heads.
            values = _inserted(values, axis, result.shape[axis])


def undequantized(lower: Lowering, matrices: View) -> tuple[View, float]:
    """The int8 that keys or values were dequantized from, and its scale. Else they, and 1."""
    origin = lower.reusable.origins.get(matrices.buffer)
    if origin is None or origin.layer.kernel is not quantize.dequantize:
        return matrices, 1.0
    params, (stored,) = origin.layer.params, origin.operands
    if stored.buffer.dtype != I8 or np.size(params.scale) != 1 or np.any(params.zero_point):
        return matrices, 1.0
    with contextlib.suppress(NeedsSplit):
        source = compose(matrices, origin.result, stored)
        if source and source.dtype == I8 and source.is_contiguous_either_way:
            return source, np.asarray(params.scale).item()
    return matrices, 1.0


def _inserted(view: View, axis: int, size: int) -> View:
    """With a new axis, along which it repeats."""
    shape, strides = list(view.shape), list(view.strides)
    shape.insert(axis, size)
    strides.insert(axis, 0)
    return replace(view, shape=tuple(shape), strides=tuple(strides))


def _composed(view: View, result: View, operand: View) -> View:
    if (composed := compose(view, result, operand)) is None:
        raise Declined
    return composed


class _Matcher:
    def __init__(self, lower: Lowering) -> None:
        self._definitions, self._origins = lower.reusable.definitions, lower.reusable.origins
        self._operators: set[int] = set()
        self._nearest = functools.cache(self._find_nearest)

    def match(self, x: View, values: View, result: View) -> Pattern:
        weights = self._chain(x, _SOFTMAXES)
        inputs = self._softmax_inputs(weights.origin, weights.leaf)
        inputs, score_scale = self._unscaled_scores(inputs, weights)
        logits = self._chain(inputs, _PRODUCTS)
        queries, keys = self._factors(logits.origin, logits.leaf)
        keys, key_scale = self._unscaled(self._source(keys))
        return Pattern(
            self._source(queries),
            keys,
            key_scale * score_scale,
            logits,
            self._mask(inputs, logits),
            weights,
            self._source(values),
            result,
            frozenset(self._operators),
        )

    def _origin(self, buffer: Buffer, *kernels: object) -> Origin | None:
        origin = self._origins.get(buffer)
        return origin if origin and origin.layer.kernel in kernels else None

    def _copy_source(self, view: View) -> View | None:
        """Where the view's elements were copied from."""
        definition = self._definitions.get(view.buffer)
        if definition and isinstance(source := definition.expression, View):
            is_same_value = view.dtype == source.dtype and not source.buffer.is_state
            return compose(view, definition.result, source) if is_same_value else None
        return None

    def _uncopied(self, view: View) -> View:
        while source := self._copy_source(view):
            view = source
        return view

    def _source(self, matrices: View) -> View:
        """As far back through copies as one of the last two axes stays contiguous."""
        best = matrices
        try:
            while source := self._copy_source(matrices):
                matrices = source
                best = source if 1 in source.strides[-2:] else best
        except NeedsSplit as needed:
            if needed.axis < len(matrices.shape) - 2:
                raise
        return best

    def _unscaled(self, scaled: View) -> tuple[View, float]:
        """The other operand and the constant, if the view comes from a MUL by one."""
        origin = self._origin(scaled.buffer, functions.binary)
        if not (origin and scaled.dtype == F32 and _is_plain(origin.layer, "multiply")):
            return scaled, 1.0
        scale, unscaled = sorted(origin.operands, key=lambda x: _scalar(x) is None)
        if (factor := _scalar(scale)) is None:
            return scaled, 1.0
        try:
            source = compose(scaled, origin.result, unscaled.broadcast_to(origin.result.shape))
        except NeedsSplit as needed:
            if needed.axis < len(scaled.shape) - 2:
                raise
            source = None
        if source is None:
            return scaled, 1.0
        self._operators.add(origin.operator)
        return self._source(source), factor

    def _unscaled_scores(self, inputs: View, weights: Chain) -> tuple[View, float]:
        """If a scale is all that lies between the products and the softmax, it is taken out."""
        scores, factor = self._unscaled(inputs)
        is_all = self._origin(scores.buffer, *_PRODUCTS) and isinstance(weights.expression, View)
        return (scores, factor) if is_all else (inputs, 1.0)

    def _softmax_inputs(self, origin: Origin, probabilities: View) -> View:
        """The softmax must run along the keys, and along all of them."""
        (x,), axes = origin.operands, range(len(origin.result.shape))
        axis = axes[origin.layer.params.axis]
        positions = replace(x, strides=tuple(int(at == axis) for at in axes), offset=0)
        seen = _composed(probabilities, origin.result, positions)
        require(seen.strides == (0,) * (len(seen.shape) - 1) + (1,) and seen.offset == 0)
        require(x.shape[axis] == probabilities.shape[-1] and origin.layer.params.beta > 0)
        return _composed(probabilities, origin.result, x)

    def _find_nearest(self, buffer: Buffer, kernels: Kernels, reach: int) -> Origin | None:
        """The first such Layer that a buffer is an elementwise function of, in `reach` steps."""
        if origin := self._origin(buffer, *_PRODUCTS, *_SOFTMAXES):
            return origin if origin.layer.kernel in kernels else None
        if not reach or buffer not in self._definitions:
            return None
        views = expressions.views(self._definitions[buffer].expression)
        return next(
            filter(None, (self._nearest(x.buffer, kernels, reach - 1) for x in views)), None
        )

    def _chain(self, tensor: View, kernels: Kernels) -> Chain:
        """What does not depend on the Layer that it finds stays a view."""
        origin, leaves = self._nearest(tensor.buffer, kernels, _LONGEST_CHAIN), set[View]()
        if origin is None:
            raise Declined
        self._operators.add(origin.operator)

        @functools.cache
        def expand(view: View, reach: int) -> Expression | None:
            require(not view.buffer.is_state)
            if self._nearest(view.buffer, kernels, reach) is not origin:
                return view
            if view.buffer is origin.result.buffer:
                require(view.dtype == origin.result.dtype)
                leaves.add(view)
                return view
            result, expression, operator = self._definitions[view.buffer]
            require(view.dtype == result.dtype)
            self._operators.add(operator)
            return expressions.substitute(
                expression, lambda x: expand(_composed(view, result, x), reach - 1)
            )

        expression = expand(tensor, _LONGEST_CHAIN)
        assert expression is not None
        require(len(leaves) == 1)
        return Chain(origin, leaves.pop(), expression)

    def _factors(self, product: Origin, scores: View) -> tuple[View, View]:
        """The queries and the keys. Either operand of the product may be either."""
        shape = product.result.shape
        x, y = factors(product.layer.params, *product.operands)
        depth = x.shape[-1]
        require(not is_live([depth, y.shape[-1]]))

        def starts(matrices: View, axis: int) -> View:
            """For each score, where its row of `matrices` starts."""
            rows = matrices.first_column()
            repeated = _inserted(rows, len(rows.shape) + axis, 1).broadcast_to(shape)
            return _composed(scores, product.result, repeated)

        def matrices(rows: View, depth_stride: int) -> View:
            return replace(rows, shape=(*rows.shape, depth), strides=(*rows.strides, depth_stride))

        pairs = [(starts(x, 0), x.strides[-1]), (starts(y, -1), y.strides[-1])]
        if pairs[0][0].strides[-1]:  # The product gave [key, row].
            require(isinstance(product.layer.params.arithmetic, FloatArithmetic))
            pairs.reverse()
        (queries, query_stride), (keys, key_stride) = pairs
        require(queries.strides[-1] == 0 and keys.strides[-2] == 0)
        return (
            matrices(queries.first_column(), query_stride),
            matrices(keys.swap_last_axes().first_column(), key_stride),
        )

    def _mask(self, inputs: View, logits: Chain) -> Mask | None:
        origin = self._origin(self._uncopied(inputs).buffer, functions.binary, np.where)
        last = logits.expression
        if not (origin and isinstance(last, Apply) and last.dtype == F32):
            return None
        # Any other tensor could hide the keys that this one leaves.
        tensors = [x for x in logits.others() if _scalar(x) is None]
        if len(tensors) != 1 or tensors[0] not in last.operands:
            return None
        if origin.layer.kernel is functions.binary:
            return Mask(tensors[0]) if _is_plain(origin.layer, "add") else None
        condition, *choices = last.operands
        fills = [_scalar(x) if isinstance(x, View) and x != logits.leaf else 0.0 for x in choices]
        if condition != tensors[0] or fills[0] is None or fills[1] is None:
            return None
        return Mask(tensors[0], (fills[0], fills[1]))


def _scalar(view: View) -> float | None:
    """The value of a constant that is the same everywhere."""
    once = view.without_repeats()
    return once.values().item() if once.is_constant and capacity(once.size) == 1 else None


def _is_plain(layer: Layer, function: str) -> bool:
    """Whether it is this float function, with no fused activation."""
    clamp = layer.params.clamp
    has_activation = clamp is not None and np.abs(clamp).min() < np.finfo(F32).max
    return layer.params.function == function and not has_activation

"""oneDNN's RNN primitive: stacks of cells in one or two directions, forward and backward."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from qrt.cker.arguments import floats, require_choice, require_numbers
from qrt.cker.eltwise import EltwiseParams
from qrt.cker.recurrent import cells
from qrt.cker.recurrent.cells import Arrays, Cell, Dense
from qrt.errors import InputError

_GATES = {"vanilla_rnn": 1, "vanilla_lstm": 4, "vanilla_gru": 3, "lbr_gru": 3}
_STRIDES = {  # along time, for each direction that runs
    "left2right": (1,),
    "right2left": (-1,),
    "bidirectional_concat": (1, -1),
    "bidirectional_sum": (1, -1),
}
_CHOICES: Mapping[str, Iterable[str]] = {
    "cell_kind": _GATES,
    "direction": _STRIDES,
    "prop_kind": ("forward_training", "forward_inference"),
    "activation_kind": ("relu", "tanh", "logistic"),
}
_AXES = {
    "src_layer": ("steps", "batch", "inputs"),
    "weights_layer": ("layers", "directions", "inputs", "gates", "cells"),
    "weights_projection": ("layers", "directions", "cells", "outputs"),
    "weights_iter": ("layers", "directions", "outputs", "gates", "cells"),
    "weights_peephole": ("layers", "directions", "peepholes", "cells"),
    "bias": ("layers", "directions", "biases", "cells"),
    "src_iter": ("layers", "directions", "batch", "outputs"),
    "src_iter_c": ("layers", "directions", "batch", "cells"),
}
_STATES = ("src_iter", "src_iter_c")
_LSTM_ONLY = ("src_iter_c", "weights_peephole", "weights_projection")


@dataclass(frozen=True)
class RNNParams:
    cell_kind: str
    direction: str = "left2right"
    prop_kind: str = "forward_training"
    activation_kind: str = "tanh"  # of vanilla_rnn
    alpha: float = 0.0  # relu's slope below zero

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            require_choice(name, getattr(self, name), choices)
        require_numbers(alpha=self.alpha)

    def _activation(self) -> EltwiseParams:
        return EltwiseParams(self.activation_kind, self.alpha)


@dataclass(frozen=True, eq=False)
class _Pass:
    """One layer in one direction. Its input and trace are in the order in which it ran."""

    input_product: Dense
    cell: Cell
    source: np.ndarray
    trace: list[Arrays]


@dataclass(frozen=True, eq=False)
class _Workspace:
    params: RNNParams
    shapes: Mapping[str, tuple[int, ...]]
    passes: Mapping[tuple[int, int], _Pass]  # by layer and direction


@dataclass(frozen=True, eq=False)
class RNNResult:
    dst_layer: np.ndarray
    dst_iter: np.ndarray
    dst_iter_c: np.ndarray | None  # an LSTM's
    workspace: _Workspace | None = field(repr=False)  # opaque, and None for forward_inference


@dataclass(frozen=True, eq=False)
class RNNGradients:
    """Each is shaped like its input, and is None where the cell has no such input."""

    diff_src_layer: np.ndarray
    diff_src_iter: np.ndarray
    diff_weights_layer: np.ndarray
    diff_weights_iter: np.ndarray
    diff_bias: np.ndarray
    diff_src_iter_c: np.ndarray | None = None
    diff_weights_peephole: np.ndarray | None = None
    diff_weights_projection: np.ndarray | None = None


def rnn(
    params: RNNParams,
    *,
    src_layer: ArrayLike,
    weights_layer: ArrayLike,
    weights_iter: ArrayLike,
    bias: ArrayLike | None = None,
    src_iter: ArrayLike | None = None,
    src_iter_c: ArrayLike | None = None,
    weights_peephole: ArrayLike | None = None,
    weights_projection: ArrayLike | None = None,
) -> RNNResult:
    """Run each direction through its own stack of layers. A missing bias or state is zero."""
    tensors = _checked(
        params,
        src_layer=src_layer,
        weights_layer=weights_layer,
        weights_iter=weights_iter,
        bias=bias,
        src_iter=src_iter,
        src_iter_c=src_iter_c,
        weights_peephole=weights_peephole,
        weights_projection=weights_projection,
    )
    training = params.prop_kind == "forward_training"
    states = [tensors[name].copy() for name in _STATES if name in tensors]
    passes, tops = {}, []
    for direction, stride in enumerate(_STRIDES[params.direction]):
        flow = tensors["src_layer"][::stride]
        for layer in range(len(tensors["weights_layer"])):
            at = layer, direction
            input_product, cell = _layer(params, tensors, at)
            trace: list[Arrays] = []
            if training:
                passes[at] = _Pass(input_product, cell, flow, trace)
            first = tuple(state[at].copy() for state in states)
            flow, last = cells.unroll(cell, input_product(flow), first, trace if training else None)
            for state, value in zip(states, last):
                state[at] = value
        tops.append(flow[::stride])

    summed = params.direction == "bidirectional_sum"
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    return RNNResult(
        dst_layer=tops[0] + tops[1] if summed else np.concatenate(tops, -1),
        dst_iter=states[0],
        dst_iter_c=states[1] if len(states) > 1 else None,
        workspace=_Workspace(params, shapes, passes) if training else None,
    )


def rnn_backward(
    params: RNNParams,
    result: RNNResult,
    *,
    diff_dst_layer: ArrayLike | None = None,
    diff_dst_iter: ArrayLike | None = None,
    diff_dst_iter_c: ArrayLike | None = None,
) -> RNNGradients:
    """The gradient of every input of the call that gave `result`. A missing diff_dst is zero."""
    workspace = result.workspace if isinstance(result, RNNResult) else None
    if workspace is None:
        raise InputError("result has no workspace: get it from rnn with forward_training")
    if replace(params, prop_kind=workspace.params.prop_kind) != workspace.params:
        raise InputError(f"result was computed with other params: pass {workspace.params}")
    diff_top = _gradient_of("dst_layer", result.dst_layer, diff_dst_layer)
    diff_states = [_gradient_of("dst_iter", result.dst_iter, diff_dst_iter)]
    if result.dst_iter_c is not None:
        diff_states.append(_gradient_of("dst_iter_c", result.dst_iter_c, diff_dst_iter_c))
    elif diff_dst_iter_c is not None:
        raise InputError(f"diff_dst_iter_c is for vanilla_lstm, not {params.cell_kind}")

    diffs = {name: np.zeros(shape, diff_top.dtype) for name, shape in workspace.shapes.items()}
    concatenated = params.direction == "bidirectional_concat"
    for direction, stride in enumerate(_STRIDES[params.direction]):
        flow = (np.split(diff_top, 2, -1)[direction] if concatenated else diff_top)[::stride]
        for layer in reversed(range(len(result.dst_iter))):
            at = layer, direction
            done, last = workspace.passes[at], tuple(diff[at] for diff in diff_states)
            diff_rows, first, found = cells.unroll_backward(done.cell, done.trace, flow, last)
            found["weights_layer"] = done.source.reshape(len(diff_rows), -1).T @ diff_rows
            for name, diff in (*found.items(), *zip(_STATES, first)):
                diffs[name][at] = diff.reshape(diffs[name].shape[2:])
            flow = done.input_product.backward(diff_rows).reshape(done.source.shape)
        diffs["src_layer"] += flow[::stride]
    return RNNGradients(**{f"diff_{name}": diff for name, diff in diffs.items()})


def _layer(
    params: RNNParams, tensors: Mapping[str, np.ndarray], at: tuple[int, int]
) -> tuple[Dense, Cell]:
    """The input product and the cell of one layer in one direction."""

    def matrix(name: str) -> np.ndarray:
        weights = tensors[name][at]
        return weights.reshape(len(weights), -1).T

    gates, bias, recurrent = _GATES[params.cell_kind], tensors["bias"][at], matrix("weights_iter")
    input_product = Dense(matrix("weights_layer"), bias[:gates].ravel())
    if params.cell_kind == "vanilla_rnn":
        return input_product, cells.VanillaCell(Dense(recurrent), params._activation())
    if params.cell_kind == "vanilla_lstm":
        peephole = projection = None
        if "weights_peephole" in tensors:
            peephole = np.insert(tensors["weights_peephole"][at], 2, 0, axis=0)
        if "weights_projection" in tensors:
            projection = Dense(matrix("weights_projection"))
        return input_product, cells.LSTMCell(Dense(recurrent), peephole, projection)
    linear_before_reset = params.cell_kind == "lbr_gru"
    to_gates, to_candidate = np.split(recurrent, [2 * bias.shape[1]])
    candidate = Dense(to_candidate, bias[gates] if linear_before_reset else None)
    return input_product, cells.GRUCell(Dense(to_gates), candidate, linear_before_reset)


def _checked(params: RNNParams, **given: ArrayLike | None) -> dict[str, np.ndarray]:
    """The tensors in one float type, with zeros for a missing bias or state."""
    tensors = {name: floats(name, value) for name, value in given.items() if value is not None}
    for name in {"src_layer", "weights_layer", "weights_iter"} - tensors.keys():
        raise InputError(f"{name} is required, with the axes {', '.join(_AXES[name])}")
    is_lstm, gates = params.cell_kind == "vanilla_lstm", _GATES[params.cell_kind]
    sizes = {"directions": len(_STRIDES[params.direction]), "gates": gates, "peepholes": 3}
    sizes["biases"] = gates + (params.cell_kind == "lbr_gru")
    for name, axes in _AXES.items():
        if name not in tensors:
            continue
        if name in _LSTM_ONLY and not is_lstm:
            raise InputError(f"{name} is for vanilla_lstm, not {params.cell_kind}")
        if name == "weights_iter" and "outputs" not in sizes:
            sizes["outputs"] = sizes["cells"]  # there is no projection
        shape = tensors[name].shape
        if len(shape) != len(axes) or any(sizes.get(a, n) != n for a, n in zip(axes, shape)):
            expected = ", ".join(str(sizes.get(axis, axis)) for axis in axes)
            raise InputError(
                f"{name} has shape {shape}, expected ({expected}): its axes are {', '.join(axes)}"
            )
        if 0 in shape:
            raise InputError(f"{name} has shape {shape}, but no axis may be empty")
        sizes.update(zip(axes, shape))
    if sizes["layers"] > 1 and sizes["inputs"] != sizes["outputs"]:
        shape = tensors["src_layer"].shape
        raise InputError(
            f"src_layer has shape {shape}, expected {(*shape[:2], sizes['outputs'])}: layers share "
            "weights_layer's shape, so a stack needs as many inputs as outputs"
        )

    dtype = np.result_type(np.float32, *tensors.values())
    for name in ("bias", *_STATES[: 1 + is_lstm]):
        tensors.setdefault(name, np.zeros([sizes[axis] for axis in _AXES[name]], dtype))
    # A workspace keeps them, and the caller may change its own before the backward pass.
    copy = params.prop_kind == "forward_training"
    return {name: tensor.astype(dtype, copy=copy) for name, tensor in tensors.items()}


def _gradient_of(name: str, output: np.ndarray, diff: ArrayLike | None) -> np.ndarray:
    if diff is None:
        return np.zeros_like(output)
    return floats(f"diff_{name}", diff, output.shape).astype(output.dtype, copy=False)

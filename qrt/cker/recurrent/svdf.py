"""SVDF: a filter over features, whose last few results are remembered and filtered over time."""

from __future__ import annotations

import numpy as np

from qrt.cker.arithmetic.fixed_point import saturate
from qrt.cker.arithmetic.rescale import OutputStage
from qrt.cker.recurrent.cells import Activation, Dense, activate
from qrt.cker.recurrent.integer_lstm import IntegerDense
from qrt.cker.recurrent.sequences import assign
from qrt.on_demand import dataclass


def _remember(state: np.ndarray, features: np.ndarray, time_weights: np.ndarray) -> np.ndarray:
    """Each filter's oldest value makes way for the newest. Gives [batch, units, rank, memory]."""
    memory = state.reshape(len(features), *time_weights.shape)
    newest = features.reshape(*memory.shape[:-1], 1)
    memory = np.concatenate([memory[..., 1:], newest], -1)
    assign(state, memory)
    return memory


@dataclass(frozen=True, eq=False)
class SVDFParams:
    features: Dense
    time_weights: np.ndarray  # [units, rank, memory]
    bias: np.ndarray
    activation: Activation


def svdf(params: SVDFParams, x: np.ndarray, state: np.ndarray) -> np.ndarray:
    memory = _remember(state, params.features(x), params.time_weights)
    return activate(params.activation, (memory * params.time_weights).sum((2, 3)) + params.bias)


@dataclass(frozen=True, eq=False)
class IntegerSVDFParams:
    features: IntegerDense
    state_zero_point: int
    time_weights: np.ndarray  # [units, rank, memory], of the state's type
    bias: np.ndarray  # int32, with the state's zero point folded in
    output: OutputStage


def integer_svdf(params: IntegerSVDFParams, x: np.ndarray, state: np.ndarray) -> np.ndarray:
    features = saturate(params.features(x) + params.state_zero_point, state.dtype)
    memory = _remember(state, features, params.time_weights)
    products = np.multiply(memory, params.time_weights, dtype=np.int64)
    return params.output(products.sum((2, 3)) + params.bias)

"""litert-torch's custom operator for the linear attention of Qwen3.5."""

from __future__ import annotations

import math

from qrt.backend_cpu.checks import moved_input, require_outputs, shaped_input
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import FLOAT, operator
from qrt.cker.recurrent.gated_delta import gated_delta_update

_OPERANDS = range(6)
_PRODUCTS_WITH_THE_STATE = 3  # for each token: recalling, updating and querying


@operator("gated_delta_update", FLOAT)
def configure_gated_delta_update(node: Node) -> Layer:
    """Its option `mode` picks among a GPU's algorithms, and changes no result."""
    require_outputs(node, FLOAT, FLOAT)
    for position in _OPERANDS:
        moved_input(node, position)
    _, key_heads, _, key_size = node.input(0, rank=4).shape
    batch, heads, tokens, value_size = values = node.input(2, rank=4).shape
    node.require(key_heads > 0, "its keys need a head")
    node.require(heads % key_heads == 0, f"{heads} heads cannot share {key_heads} heads' keys")
    keys, gates = (batch, key_heads, tokens, key_size), (batch, heads, tokens)
    state = (batch, heads, key_size, value_size)
    for position, shape in enumerate((keys, keys, values, gates, gates, state)):
        shaped_input(node, position, shape)
    multiply_adds = _PRODUCTS_WITH_THE_STATE * tokens * math.prod(state)
    return Layer(gated_delta_update, [values, state], None, _OPERANDS, multiply_adds=multiply_adds)

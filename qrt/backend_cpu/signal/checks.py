"""The checks that the `Signal*` operators have in common."""

from __future__ import annotations

from qrt.backend_cpu.checks import count_option
from qrt.backend_cpu.layer import Node
from qrt.graph import Shape, Tensor

_TYPES = {0: "float32", 2: "int32", 7: "int16"}  # by the format's numbers


def signal_shape(node: Node, least_rank: int = 1) -> Shape:
    """Of the first input, whose last axis is time."""
    shape = node.input().shape
    node.require(len(shape) >= least_rank, f"input 0 must have at least rank {least_rank}")
    node.require(shape[-1] > 0, "input 0 has no samples")
    return shape


def typed_input(node: Node, position: int, type: str, rank: int = 1) -> Tensor:
    tensor = node.input(position, rank=rank)
    node.require(tensor.type == type, f"input {position} must be {type}, but is {tensor}")
    return tensor


def bounded_option(node: Node, name: str, least: int, most: int) -> int:
    value = count_option(node, name, least)
    node.require(value <= most, f"option {name} must be from {least} to {most}, not {value}")
    return value


def flag_option(node: Node, name: str) -> bool:
    return bool(bounded_option(node, name, 0, 1))


def channels_option(node: Node) -> int:
    (length,), channels = node.input(rank=1).shape, count_option(node, "num_channels", 1)
    node.require(length == channels, f"num_channels is {channels}, but input 0 has {length}")
    return channels


def require_stated_type(node: Node) -> None:
    """Micro chooses its kernel by option T."""
    stated, type = _TYPES.get(count_option(node, "T", 0)), node.input().type
    node.require(stated == type, f"option T says {stated or 'another type'}, but input 0 is {type}")

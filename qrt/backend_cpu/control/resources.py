"""Resource variables and hash tables, which all the graphs of a model share.

A handle is a constant that holds its resource's name. A variable that the model reads in one
shape is fixed, and is updated in place. The value of any other is replaced, never written to, so a
shallow copy of the resources keeps its values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from qrt.backend_cpu.layer import Environment, Layer, Node, Role
from qrt.backend_cpu.registry import operator
from qrt.errors import ModelError
from qrt.graph import Shape
from qrt.graph.state import FixedVariable
from qrt.graph.variables import fixed_shape, variable_name

_TABLE_TYPES = ("int64", "string")


class ReadParams(NamedTuple):
    shape: Shape | None


UNASSIGNED = "{!r} is read before it is assigned"


def read_fixed_variable(variable: FixedVariable, *, environment: Environment) -> np.ndarray:
    if not (variable.starts_assigned or environment.arrays[variable.is_assigned.name][0]):
        raise ModelError(UNASSIGNED.format(variable.value.name))
    return environment.arrays[variable.value.name]


def assign_fixed_variable(
    variable: FixedVariable, value: np.ndarray, *, environment: Environment
) -> list[Any]:
    environment.arrays[variable.value.name][...] = value
    environment.arrays[variable.is_assigned.name][0] = True
    return []


def read_variable(
    params: ReadParams, handle: np.ndarray, *, environment: Environment
) -> np.ndarray:
    value = environment.resources.get(_name(handle))
    if value is None:
        raise ModelError(UNASSIGNED.format(_name(handle)))
    if params.shape is None:
        return value
    if value.size < math.prod(params.shape):
        raise ModelError(
            f"{_name(handle)!r} holds shape {list(value.shape)}, "
            f"but the model fixes it at {list(params.shape)}"
        )
    # As in the peers, a variable that has outgrown the read's shape gives its first values.
    return value.ravel()[: math.prod(params.shape)]


def assign_variable(
    handle: np.ndarray, value: np.ndarray, *, environment: Environment
) -> list[Any]:
    environment.resources[_name(handle)] = value.copy()
    return []


def import_table(
    handle: np.ndarray, keys: np.ndarray, values: np.ndarray, *, environment: Environment
) -> list[Any]:
    """A table is filled once, and keeps the first value of a repeated key."""
    if _table(handle) not in environment.resources:
        entries = dict(zip(keys.ravel()[::-1].tolist(), values.ravel()[::-1].tolist()))
        environment.resources[_table(handle)] = entries, (keys.dtype, values.dtype)
    return []


def find_in_table(
    handle: np.ndarray, keys: np.ndarray, default: np.ndarray, *, environment: Environment
) -> np.ndarray:
    if _table(handle) not in environment.resources:
        raise ModelError("the table is searched before it is filled")
    entries, dtypes = environment.resources[_table(handle)]
    if dtypes != (keys.dtype, default.dtype):
        raise ModelError("the table was filled with other types")
    fallback = default.item(0)
    return np.array([entries.get(key, fallback) for key in keys.ravel().tolist()], default.dtype)


def table_size(handle: np.ndarray, *, environment: Environment) -> np.ndarray:
    entries, _ = environment.resources.get(_table(handle), ({}, None))
    return np.array([len(entries)], np.int64)


def _name(handle: np.ndarray) -> str:
    """Older models number their variables."""
    held = handle.item()
    return held if isinstance(held, str) else f"variable/{held}"


def _table(handle: np.ndarray) -> tuple[str, Any]:
    return "table", handle.item()


@operator("VAR_HANDLE")
def configure_variable_handle(node: Node) -> Layer:
    return _handle(node, variable_name(node.options), ())


@operator("HASHTABLE")
def configure_table_handle(node: Node) -> Layer:
    return _handle(node, node.options["table_id"], (1,))


@operator("READ_VARIABLE", ["resource", "int32"])
def configure_read(node: Node) -> Layer:
    _require_handle(node, inputs=1)
    if fixed := _fixed(node):
        held = fixed.value
        node.require(node.output.dtype == held.dtype, f"{held.name!r} holds {held.dtype}")
        return _stateful(read_fixed_variable, [held.shape], fixed, ())
    shape = fixed_shape(node.output) or None  # Here a scalar may stand for any shape.
    return _stateful(read_variable, [shape] if shape else None, ReadParams(shape), (0,))


@operator("ASSIGN_VARIABLE", data_input=1)
def configure_assign(node: Node) -> Layer:
    _require_handle(node, inputs=2)
    if not (fixed := _fixed(node)):
        return _access(node, assign_variable, [], inputs=2)
    held, value = fixed.value, node.input(1)
    problem = f"the model fixes {held.name!r} at {held.dtype}{list(held.shape)}"
    node.require(value.dtype == held.dtype and len(value.shape) == len(held.shape), problem)
    for size, own in zip(value.shape, held.shape):
        node.require(size == own, problem)
    return _stateful(assign_fixed_variable, [], fixed, (1,))


def _fixed(node: Node) -> FixedVariable | None:
    return node.context.state.variables.get(_name(node.value(0)))


@operator("HASHTABLE_IMPORT", _TABLE_TYPES, data_input=1)
def configure_import(node: Node) -> Layer:
    keys, values = node.input(1), node.input(2)
    node.require(keys.shape == values.shape, "it needs as many values as keys")
    node.require(values.type in _TABLE_TYPES, "its values must be int64 or strings")
    return _access(node, import_table, [], inputs=3)


@operator("HASHTABLE_FIND", _TABLE_TYPES, data_input=1)
def configure_find(node: Node) -> Layer:
    default = node.input(2)
    node.require(default.size and default.type == node.output.type, "it needs a default value")
    return _access(node, find_in_table, [node.input(1).shape], inputs=3)


@operator("HASHTABLE_SIZE", ["resource"])
def configure_size(node: Node) -> Layer:
    return _access(node, table_size, [(1,)], inputs=1)


def _handle(node: Node, name: str | int, shape: Shape) -> Layer:
    node.require(node.output.type == "resource", "its output must be a resource")
    return Layer(np.copy, [shape], np.full(shape, name, object), operands=())


def _require_handle(node: Node, inputs: int) -> None:
    handle, *_ = (node.input(position) for position in range(inputs))
    is_handle = handle.type in ("resource", "int32") and handle.size == 1
    node.require(is_handle, "input 0 must be one handle")


def _access(node: Node, kernel: Callable[..., Any], shapes: Sequence[Shape], inputs: int) -> Layer:
    _require_handle(node, inputs)
    return _stateful(kernel, shapes, None, range(inputs))


def _stateful(
    kernel: Callable[..., Any], shapes: Sequence[Shape] | None, params: Any, operands: Sequence[int]
) -> Layer:
    return Layer(kernel, shapes, params, operands, Role.STATEFUL, takes_environment=True)

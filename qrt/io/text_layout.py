"""What each input of a model of text takes, by its names and by what the graph does with it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from qrt.backend_cpu.registry import Trait, data_input, has_trait
from qrt.errors import OptionError
from qrt.graph import OMITTED, Graph, Tensor, is_quantized
from qrt.io.sources import listed

Role = Literal["ids", "mask", "padding", "segments", "positions", "length"]

# The first that a name has decides: token_type_ids are no ids.
_ROLE_NAMES: Mapping[Role, re.Pattern[str]] = {
    "padding": re.compile(r"key_padding|paddings"),  # PyTorch's and Praxis's inverse of a mask
    "mask": re.compile(r"mask"),
    "segments": re.compile(r"segment|type"),
    "positions": re.compile(r"position|(\b|_)pos(\b|_)"),
    "length": re.compile(r"length|(\b|_)lens?(\b|_)"),
    "ids": re.compile(r"ids(\b|_)|token|word|text"),
}
_MOST_SEGMENTS = 16  # A table with more rows is of tokens or of positions.
_COUNTING = ("SHAPE", "CUMSUM", "SUM")  # whose results are no longer their inputs' values
_SLICING = ("SLICE", "STRIDED_SLICE")


@dataclass(frozen=True)
class TextLayout:
    roles: Mapping[int, Role]  # by an input's position. Any other input needs a file.
    ids: int  # the position of that input
    length: int | None  # of the inputs, if it is fixed
    most_tokens: int | None  # None if nothing limits them
    vocabulary: int | None  # the rows of the table of tokens, if the graph shows it


def find_layout(
    graph: Graph, inputs: Mapping[int, int], names: Sequence[Sequence[str]], pad: int
) -> TextLayout:
    """`inputs` has the tensor's index at each position that is to be fed, and `names` its names."""
    tensors = {at: graph.tensors[index] for at, index in inputs.items()}
    if any("kv_cache" in name for at in tensors for name in names[at]):
        raise OptionError(
            "the model is a decoder with a cache, and has no one result for a text: "
            "ask it with `qrt generate`"
        )
    tables = {at: _table_indexed_by(graph, index) for at, index in inputs.items()}
    roles: dict[int, Role] = {}
    for at, tensor in tensors.items():
        named = filter(None, map(_role_by_name, names[at]))
        if (role := next(named, None)) and _can_take(tensor, role):
            roles[at] = role
    unnamed = [at for at in tensors if at not in roles and _is_row(tensors[at])]
    ids = _ids_position(tensors, roles, unnamed, tables)
    roles = {at: role for at, role in roles.items() if role != "ids"} | {ids: "ids"}
    beside = [at for at in unnamed if at != ids and tensors[at].shape == tensors[ids].shape]
    by_use = {at: _role_by_use(tables[at]) for at in beside}
    claims = [*roles.values(), *by_use.values()]  # Of two that look alike, neither is guessed at.
    roles |= {at: role for at, role in by_use.items() if claims.count(role) == 1}
    words, declared = tables[ids], tensors[ids].shape_signature or tensors[ids].shape
    length = None if declared[-1] == -1 else declared[-1]
    most = length or (_most_positions(graph, words, pad) if words else None)
    return TextLayout(roles, ids, length, most, words.shape[0] if words else None)


def _ids_position(
    tensors: Mapping[int, Tensor],
    roles: Mapping[int, Role],
    unnamed: Sequence[int],
    tables: Mapping[int, Tensor | None],
) -> int:
    found = [at for at in roles if roles[at] == "ids"]
    if not found:
        sizes = {at: table.shape[0] for at in unnamed if (table := tables[at])}
        found = [at for at in sizes if sizes[at] == max(sizes.values())]
        found = found or [at for at in unnamed if _is_integer(tensors[at])]
    if len(found) != 1:
        raise OptionError(
            "a text needs one input for a row of token ids, such as int32[1, 128], "
            f"but the model takes {listed(list(tensors.values()))}"
        )
    return found[0]


def _role_by_name(name: str) -> Role | None:
    return next((role for role, sign in _ROLE_NAMES.items() if sign.search(name.lower())), None)


def _role_by_use(table: Tensor | None) -> Role:
    if table is None:
        return "mask"
    return "segments" if table.shape[0] <= _MOST_SEGMENTS else "positions"


def _can_take(tensor: Tensor, role: Role) -> bool:
    return tensor.size == 1 if role == "length" else _is_row(tensor)


def _is_row(tensor: Tensor) -> bool:
    return len(tensor.shape) in (1, 2) and tensor.shape[:-1] in ((), (1,))


def _is_integer(tensor: Tensor) -> bool:
    return tensor.dtype.kind in "iu" and not is_quantized(tensor)


def _table_indexed_by(graph: Graph, index: int) -> Tensor | None:
    """The largest whose rows the input's values select, perhaps reshaped, cast or clamped."""
    carriers, tables = {index}, []
    for operator in graph.operators:
        if carriers.isdisjoint(operator.inputs) or operator.name in _COUNTING:
            continue
        data = operator.inputs[data_input(operator)] if has_trait(operator, Trait.LOOKUP) else None
        if data is None or data in carriers:
            carriers.update(at for at in operator.outputs if _is_integer(graph.tensors[at]))
        else:
            tables.append(graph.tensors[data])
    return max((x for x in tables if len(x.shape) > 1), key=lambda x: x.shape[0], default=None)


def _most_positions(graph: Graph, words: Tensor, pad: int) -> int | None:
    """A model of any length still has a row for each position, in a table as wide as its words'."""
    constants = {at for at, tensor in enumerate(graph.tensors) if tensor.has_data} | {OMITTED}
    counts = []
    for operator in graph.operators:
        if constants.issuperset(operator.inputs):  # as a DEQUANTIZE of weights is
            constants.update(operator.outputs)
        elif has_trait(operator, Trait.LOOKUP) or operator.name in _SLICING:
            table = graph.tensors[at := operator.inputs[data_input(operator)]]
            is_alike = len(table.shape) > 1 and table.shape[-1] == words.shape[-1]
            if at in constants and is_alike and table is not words:
                counts.append(table.shape[-2])
    # RoBERTa counts its tokens up from the padding's id.
    unused = pad + 1 if any(operator.name == "CUMSUM" for operator in graph.operators) else 0
    return min((count - unused for count in counts if count > _MOST_SEGMENTS), default=None)

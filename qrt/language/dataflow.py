"""What the operators of a forward pass show of its cache, and of how it takes padding."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from qrt.graph import OMITTED, Model, Operator
from qrt.graph.passes.inlining import inline_composites

_REARRANGING = ("RESHAPE", "SLICE", "STRIDED_SLICE")


class Padding(NamedTuple):
    """What fills a prefill that has too few tokens."""

    token: int = 0
    is_told_by_id: bool = False  # so that a real token with that id would pass for padding
    is_told_by_position: bool = False  # which then must not rise


class Dataflow:
    """Of one signature, with its composites inlined. It knows inputs and outputs by name."""

    def __init__(self, model: Model, key: str) -> None:
        self._signature = model.signatures[key]
        self._graph = inline_composites(model, model.graphs[self._signature.graph])
        self._makers = {at: op for op in self._graph.operators for at in op.outputs}

    def _writer(self, name: str) -> Operator | None:
        """The operator that makes a cache's output straight from its input."""
        maker = self._makers.get(self._signature.outputs[name])
        return maker if maker and self._signature.inputs[name] in maker.inputs else None

    def is_slice_update(self, name: str) -> bool:
        """Whether a DYNAMIC_UPDATE_SLICE puts a part into that cache."""
        writer, old = self._writer(name), self._signature.inputs[name]
        if not (writer and writer.name == "DYNAMIC_UPDATE_SLICE" and len(writer.inputs) == 3):
            return False
        whole, part, new = (
            self._graph.tensors[at].shape for at in (*writer.inputs[:2], writer.outputs[0])
        )
        return writer.inputs[0] == old and len(part) == len(whole) and new == whole

    def slot_axis(self, name: str) -> int | None:
        """Of decode: the axis along which it writes one slot of a cache, if it does.

        The writer also takes the token's slice, which has the same shape but for a 1. A recurrent
        layer's custom operator may take such an operand too, but rewrites all of its state.
        """
        tensors, writer = self._graph.tensors, self._writer(name)
        whole = tensors[self._signature.inputs[name]].shape
        for at in writer.inputs if writer and not writer.is_custom else ():
            part = tensors[at].shape if at != OMITTED else ()
            axes = [axis for axis, (a, b) in enumerate(zip(whole, part)) if a != b]
            if len(part) == len(whole) and [part[axis] for axis in axes] == [1]:
                return axes[0]
        return None

    def padding(
        self, rolling: Collection[str], tokens: str | None, positions: str, span: str | None
    ) -> Padding | None:
        """None unless all the rolling state depends on something that tells padding from tokens.

        Exporters compare the tokens with an id, or each position with the last, or read the span.
        """
        inputs = self._signature.inputs
        ids = self._id_comparisons(inputs[tokens]) if tokens else {}
        rises = self._neighbour_comparisons(inputs[positions])
        informed = {*ids, *rises, *([inputs[span]] if span else [])}
        for operator in self._graph.operators:
            if not informed.isdisjoint(operator.inputs):
                informed.update(operator.outputs)
        if len(set(ids.values())) > 1 or any(
            self._signature.outputs[name] not in informed for name in rolling
        ):
            return None
        return Padding(next(iter(ids.values()), 0), bool(ids), bool(rises))

    def _id_comparisons(self, tokens: int) -> dict[int, int]:
        """The results of `tokens != id`, with that id."""
        found = {}
        for operator in self._binary("NOT_EQUAL"):
            id = self._graph.tensors[operator.inputs[1]].data
            if self._source(operator.inputs[0]) == tokens and id is not None and id.size == 1:
                found[operator.outputs[0]] = int(id.item())
        return found

    def _neighbour_comparisons(self, positions: int) -> set[int]:
        """The results of `positions[1:] > positions[:-1]`."""
        return {
            operator.outputs[0]
            for operator in self._binary("GREATER")
            if all(self._source(at) == positions for at in operator.inputs)
        }

    def _binary(self, name: str) -> list[Operator]:
        return [
            op
            for op in self._graph.operators
            if op.name == name and (len(op.inputs), len(op.outputs)) == (2, 1)
        ]

    def _source(self, at: int) -> int:
        while (maker := self._makers.get(at)) and maker.name in _REARRANGING and maker.inputs:
            at = maker.inputs[0]
        return at

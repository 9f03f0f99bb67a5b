"""Errors that blame an input whose shape is not the one that the model is built for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from qrt.bundle.request import Shapes
from qrt.errors import InputError, ModelError
from qrt.graph import Graph, Shape, Tensor
from qrt.graph.batches import is_for_one_sample
from qrt.runtime.program import Program


@contextlib.contextmanager
def blaming_inputs(inputs: Sequence[Tensor], shapes: Shapes) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        changed = [_misfit(x, shape) for x, shape in zip(inputs, shapes) if shape != x.shape]
        if not changed:
            raise
        raise InputError(f"{'; '.join(changed)}: {error}") from error


class SampleSizes:
    """The sizes of one sample that a file does not leave free."""

    def __init__(self, graph: Graph, inputs: Sequence[Tensor]) -> None:
        self._inputs = inputs
        self._batched_outputs = [at for at in graph.outputs if is_for_one_sample(graph.tensors[at])]
        self._fixed = [
            (position, axis, size)
            for position, x in enumerate(inputs)
            for axis, size in enumerate((x.shape_signature or x.shape)[: len(x.shape)])
            if is_for_one_sample(x) and axis > 0 and size != -1
        ]

    def require_a_result_per_sample(self, program: Program, shapes: Shapes) -> None:
        """Refuse a sample of the wrong size that a RESHAPE to [-1, n] would pass off as several."""
        for position, axis, size in self._fixed:
            shape = shapes[position]
            if shape[axis] == size:
                continue
            batches = self._output_batches(program.shape)
            if -1 in batches:
                batches = self._output_batches(program.exact_shape)
            if batches - {-1} and shape[0] not in batches:
                misfit = _misfit(self._inputs[position], shape)
                raise InputError(f"{misfit}: it would not give one result per sample")

    def _output_batches(self, shape_of: Callable[[int], Shape | None]) -> set[int | None]:
        shapes = map(shape_of, self._batched_outputs)
        return {shape[0] if shape else None for shape in shapes if shape is not None}


def _misfit(tensor: Tensor, shape: Shape) -> str:
    built = list(tensor.shape_signature or tensor.shape)
    return f"input {tensor.name!r} is built for shape {built} and cannot take {list(shape)}"

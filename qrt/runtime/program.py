"""How a graph runs on inputs of given shapes: whole, or one sample of a batch at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import numpy as np

from qrt.errors import InputError, ModelError
from qrt.graph import Shape, Tensor
from qrt.runtime.plan import Plan
from qrt.runtime.recent import Recent
from qrt.runtime.session import Session
from qrt.runtime.support import has_state, require_supported


class Program:
    """A plan, which is looped over `samples` slices of the inputs at the `batched` positions."""

    def __init__(self, plan: Plan, batched: Sequence[int] = (), samples: int = 1) -> None:
        self.plan, self._batched, self._samples = plan, batched, samples

    @property
    def run(self) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
        return self._run_samples if self._batched else self.plan.run

    def sample(self, inputs: Sequence[np.ndarray], n: int) -> list[np.ndarray]:
        """What the plan takes for the n-th sample."""
        return [x[n : n + 1] if at in self._batched else x for at, x in enumerate(inputs)]

    def shape(self, index: int) -> Shape:
        """A tensor's shape, as far as it is known before a run."""
        tensor = self.plan.configured.tensors[index]
        computed = self.plan.configured.graph.tensors[index].data is None
        return self._joined(tensor.shape) if self._batched and computed else tensor.shape

    def _joined(self, shape: Shape) -> Shape:
        return (self._samples, *(shape[1:] if shape[:1] == (1,) else shape))

    def _run_samples(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs: list[np.ndarray] = []
        for n in range(self._samples):
            results = self.plan.run(self.sample(inputs, n))
            outputs = outputs or [np.empty(self._joined(x.shape), x.dtype) for x in results]
            for output, result in zip(outputs, results):
                if self._joined(result.shape) != output.shape:
                    raise InputError("these samples give results of unlike shapes: run each alone")
                output[n : n + 1] = result
        return outputs


class Programs:
    """The programs of one graph, each made on first use."""

    def __init__(self, session: Session, index: int) -> None:
        require_supported(session.model, index)
        self._session, self._index = session, index
        graph = session.model.graphs[index]
        self._inputs = [graph.tensors[at] for at in graph.inputs]
        self._recent: Recent[Program] = Recent()

    def get(self, shapes: tuple[Shape, ...], outputs: tuple[int, ...], jit: bool = True) -> Program:
        def plan(shapes: tuple[Shape, ...]) -> Plan:
            return self._session.plan(self._index, shapes, outputs, jit)

        return self._recent.get((shapes, outputs, jit), lambda: self._make(shapes, plan))

    def _make(self, shapes: tuple[Shape, ...], plan: Callable[..., Plan]) -> Program:
        batched = [at for at, shape in enumerate(shapes) if _is_batch(shape, self._inputs[at])]
        sizes = {shapes[at][0] for at in batched}
        # A lone dimension of 1 is as often a placeholder for a length as it is a batch.
        if len(sizes) != 1 or all(len(shapes[at]) == 1 for at in batched):
            return self._whole(shapes, plan)
        if all(_has_free_batch(self._inputs[at]) for at in batched):
            # Converters also mark the batch free in graphs that have a 1 built in.
            with contextlib.suppress(ModelError):
                return Program(plan(shapes))
        if has_state(self._session.model, self._index):
            raise InputError(
                f"the model keeps state for one sample, so a batch of {sizes.pop()} has no clear "
                "meaning: run the steps of a stream in turn, and give each stream its own executor"
            )
        sample = tuple((1, *s[1:]) if at in batched else s for at, s in enumerate(shapes))
        with contextlib.suppress(ModelError):
            return Program(plan(sample), batched, sizes.pop())
        return self._whole(shapes, plan)

    def _whole(self, shapes: tuple[Shape, ...], plan: Callable[..., Plan]) -> Program:
        try:
            return Program(plan(shapes))
        except ModelError as error:
            pairs = zip(self._inputs, shapes)
            changed = [_misfit(tensor, shape) for tensor, shape in pairs if shape != tensor.shape]
            if not changed:
                raise
            raise InputError(f"{'; '.join(changed)}: {error}") from error


def require_a_result_per_sample(program: Program) -> None:
    """Refuse a sample of the wrong size that a RESHAPE to [-1, n] would pass off as several."""
    configured = program.plan.configured
    graph, planned = configured.graph, configured.tensors
    results = {
        planned[at].shape[:1]
        for at in graph.outputs
        if graph.tensors[at].shape[:1] == (1,) and at not in configured.dynamic
    }
    for at in graph.inputs:
        tensor, shape = graph.tensors[at], planned[at].shape
        allowed = tensor.shape_signature or tensor.shape
        resized = any(size not in (given, -1) for size, given in zip(allowed[1:], shape[1:]))
        if resized and tensor.shape[0] == 1 and results and shape[:1] not in results:
            raise InputError(f"{_misfit(tensor, shape)}: it would not give one result per sample")


def _misfit(tensor: Tensor, shape: Shape) -> str:
    built = list(tensor.shape_signature or tensor.shape)
    return f"input {tensor.name!r} is built for shape {built} and cannot take {list(shape)}"


def _is_batch(shape: Shape, tensor: Tensor) -> bool:
    return len(shape) == len(tensor.shape) and tensor.shape[:1] == (1,) and shape[0] > 1


def _has_free_batch(tensor: Tensor) -> bool:
    return (tensor.shape_signature or ())[:1] == (-1,)

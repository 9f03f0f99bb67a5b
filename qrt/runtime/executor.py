"""The Executor: a model that is ready to run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from qrt.bundle.request import Shapes
from qrt.errors import InputError
from qrt.format import Source, load
from qrt.graph import Graph, Model, Signature, Tensor
from qrt.graph.calls import readable_tensors
from qrt.graph.variables import Feedback
from qrt.limits import out_of_memory
from qrt.runtime import copying
from qrt.runtime.dispatch import Dispatcher
from qrt.runtime.feedback import feedback_pairs
from qrt.runtime.instance import Instance, Results
from qrt.runtime.misfits import SampleSizes
from qrt.runtime.precompiled import Paths, paths_of
from qrt.runtime.program import Program, Shortcut, no_shortcut
from qrt.runtime.session import Options, Session
from qrt.runtime.values import CONVERTED_TYPES, Outputs, as_input

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_MOST_INPUTS_LISTED = 8


class Executor:
    """Runs a model, given as a path or as bytes.

    Threads may share an Executor, and take turns in it. It survives a fork and can be pickled.

    Args:
        threads: how many cores one run may use. None uses as many as pay off.
        numerics: whose arithmetic to match: "tflite", "litert", "micro" or "onert". The default
            has the integers of "tflite", and runs dynamic-range models as accurately as XNNPACK.
        precision: "half" lets float products round their factors to 16 bits, where that is faster.
        jit: False runs the NumPy kernels, which give the same integers.
        signature: the entry point to run. Without it, the model's first graph runs.
        outputs: the names or indices of tensors to return in place of the model's outputs.
        feedback: for each output that the next run should get as an input, that input's name.
            Each pair becomes state that starts at zero and is updated in place.
        compiled: a file that `qrt compile` made from this model, to run in place of the JIT.
    """

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    def __init__(
        self,
        model: Source | Model,
        *,
        threads: int | None = None,
        numerics: str = "default",
        precision: str = "float32",
        jit: bool = True,
        signature: str | None = None,
        outputs: Sequence[str | int] | None = None,
        feedback: Mapping[str, str] | None = None,
        compiled: Paths | None = None,
    ) -> None:
        loaded = model if isinstance(model, Model) else load(model)
        options = Options(numerics, jit, threads, paths_of(compiled), precision)
        self._bind(Session(loaded, options), signature, outputs, feedback)

    def run(self, /, *inputs: ArrayLike, **named: ArrayLike) -> Outputs:
        """Run on arrays given in the order of `self.inputs`, or by name.

        Floats are quantized for a quantized input. The first run on each shape makes its plan.
        """
        if named:
            inputs = self._in_order(inputs, named)
        copies = []
        try:
            with self._session.lock:
                if (results := self._shortcut(inputs)) is None:
                    results = self._compute(inputs)
                for result in results:  # Before Python 3.12, a comprehension costs a call.
                    copies.append(copying.copy(result))
        except MemoryError as error:
            raise out_of_memory(error) from error
        return Outputs(copies, self.outputs)

    def with_signature(
        self, signature: str, *, feedback: Mapping[str, str] | None = None
    ) -> Executor:
        """An Executor for another entry point of the model, which shares this one's state.

        Fed-back inputs of the same name are the same state.
        """
        return _bound(self._session, signature, None, feedback)

    def reset_state(self) -> None:
        """Forget all earlier runs."""
        with self._session.lock:
            self._session.reset()

    def save_state(self) -> dict[str, np.ndarray]:
        """A copy of the state as named arrays. It is empty if the model keeps none."""
        with self._session.lock:
            self._session.initialize()
            return self._session.state.save()

    def load_state(self, state: Mapping[str, ArrayLike]) -> None:
        """Go on from what `save_state` returned, here or in another Executor of this model."""
        with self._session.lock:
            self._session.initialize()
            self._session.state.load(state)

    def __reduce__(self) -> tuple[Any, ...]:
        return _bound, (self._session, *self._choices)

    def _bind(
        self,
        session: Session,
        key: str | None,
        outputs: Sequence[str | int] | None,
        feedback: Mapping[str, str] | None,
    ) -> None:
        signature = session.model.signature(key)
        graph = session.model.graphs[signature.graph]
        if outputs is not None:
            if isinstance(outputs, str) or not isinstance(outputs, Iterable):
                raise InputError(f"outputs must be a list, such as [{outputs!r}]")
            outputs = tuple(outputs)
        session.bundles.require_supported(signature.graph)
        names = {at: name for name, at in signature.inputs.items()}
        inputs = [(at, _renamed(graph, at, names.get(at))) for at in graph.inputs]
        returned = [(at, _renamed(graph, at, name)) for name, at in _outputs(graph, signature)]
        pairs: tuple[Feedback, ...] = ()
        if feedback is not None:
            with session.lock:
                pairs = feedback_pairs(feedback, inputs, returned, session.state)
            inputs = [(at, x) for at, x in inputs if x.name not in feedback.values()]
            returned = [(at, x) for at, x in returned if x.name not in feedback]
        if outputs is not None:
            chosen = chosen_tensors(graph, signature, outputs)
            returned = [(at, _renamed(graph, at, name)) for name, at in chosen]
        self._session, self._choices = session, (key, outputs, feedback and dict(feedback))
        self.inputs, self.outputs = (tuple(x for _, x in ends) for ends in (inputs, returned))
        indices = tuple(at for at, _ in returned)
        self._dispatcher = Dispatcher(session, signature.graph, indices, pairs)
        self._sample_sizes = SampleSizes(graph, self._dispatcher.inputs)
        self._always_converts = any(tensor.type in CONVERTED_TYPES for tensor in self.inputs)
        self._names = [tensor.name for tensor in self.inputs]
        self._name_set = frozenset(self._names)
        # The last run's program, which the next is likely to need.
        self._last: tuple[Shapes, Program] | None = None
        self._shortcut: Shortcut = no_shortcut

    def _compute(self, inputs: Sequence[Any]) -> Results:
        """With every check and conversion."""
        arrays = self._arrays(inputs)
        shapes = tuple([array.shape for array in arrays])
        last, self._last, self._shortcut = self._last, None, no_shortcut  # in case of an error
        if last and last[0] == shapes:
            program = last[1]
        else:
            program = last[1] if last and last[1].move_to(shapes) else self._dispatcher.get(shapes)
            self._sample_sizes.require_a_result_per_sample(program, shapes)
        self._last = shapes, program
        results = program.compute(arrays)
        if not self._always_converts:
            self._shortcut = program.shortcut
        return results

    def _arrays(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        if len(inputs) != len(self.inputs) or _is_a_mapping(inputs):
            inputs = self._in_order(inputs, {})
        return [*map(as_input, inputs, self.inputs)]

    def _in_order(self, positional: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
        """A value for each input."""
        if not positional and named.keys() == self._name_set:
            return tuple(map(named.__getitem__, self._names))
        if _is_a_mapping(positional):
            return self._in_order((), {**positional[0], **named})
        rest = self._names[len(positional) :]
        if len(positional) > len(self.inputs) or set(named) != set(rest):
            raise InputError(self._what_is_wrong(len(positional), list(named), rest))
        return (*positional, *map(named.__getitem__, rest))

    def _what_is_wrong(self, count: int, named: Sequence[str], needed: Sequence[str]) -> str:
        if len(self.inputs) <= _MOST_INPUTS_LISTED:
            takes = ", ".join(f"{tensor.name!r} ({tensor})" for tensor in self.inputs)
            by_name = f" and {list(named)} by name" if named else ""
            return f"the model takes {takes or 'no inputs'}, but got {count} by position{by_name}"
        problems = [f"the model takes {len(self.inputs)} inputs, and got {count + len(named)}"]
        for what, names in (
            ("missing", [name for name in needed if name not in named]),
            ("unknown or given twice", [name for name in named if name not in needed]),
        ):
            listed = ", ".join(map(repr, names[:_MOST_INPUTS_LISTED]))
            if len(names) > _MOST_INPUTS_LISTED:
                listed += f" and {len(names) - _MOST_INPUTS_LISTED} more"
            problems += [f"{what}: {listed}"] if names else []
        return "; ".join(problems)


def uses_jit(executor: Executor) -> bool:
    """Whether it compiles here, and no precompiled file is meant to spare it that."""
    bundles = executor._session.bundles
    return bundles.has_jit and not bundles.precompiled.bundles


def dispatcher_of(executor: Executor) -> Dispatcher:
    return executor._dispatcher


def initial_state(executor: Executor) -> Mapping[str, np.ndarray]:
    """The arrays that plans name, as the first run finds them. There must have been none."""
    executor._session.initialize(executor._dispatcher.request.graph)
    return executor._session.arrays


def plan_for(
    executor: Executor, inputs: Sequence[ArrayLike], *, exact: bool = True
) -> tuple[Instance, list[np.ndarray]]:
    """The plan behind `executor.run(*inputs)`, and the arrays it takes: a batch's first sample."""
    arrays = executor._arrays(inputs)
    shapes = tuple(array.shape for array in arrays)
    with executor._session.lock:
        program = executor._dispatcher.get(shapes, exact=exact)
        executor._sample_sizes.require_a_result_per_sample(program, shapes)
    return program.instance, program.sample(arrays, 0)


def _bound(
    session: Session,
    key: str | None,
    outputs: Sequence[str | int] | None,
    feedback: Mapping[str, str] | None = None,
) -> Executor:
    """Pickles name this function, so it keeps its name and its parameters."""
    executor = Executor.__new__(Executor)
    executor._bind(session, key, outputs, feedback)
    return executor


def _is_a_mapping(inputs: Sequence[Any]) -> bool:
    """Whether they were given as one dict."""
    return len(inputs) == 1 and type(inputs[0]) is not np.ndarray and isinstance(inputs[0], Mapping)


def _renamed(graph: Graph, index: int, name: str | None) -> Tensor:
    return graph.tensors[index] if name is None else replace(graph.tensors[index], name=name)


def _outputs(graph: Graph, signature: Signature) -> list[tuple[str | None, int]]:
    """In the graph's order, under the signature's names."""
    if not signature.outputs:
        return [(None, at) for at in graph.outputs]
    order = {at: position for position, at in enumerate(graph.outputs)}
    return sorted(signature.outputs.items(), key=lambda item: order.get(item[1], len(order)))


def chosen_tensors(
    graph: Graph, signature: Signature, keys: Sequence[str | int]
) -> list[tuple[str | None, int]]:
    readable = readable_tensors(graph)
    indices = {graph.tensors[at].name: at for at in sorted(readable)} | dict(signature.outputs)
    chosen: list[tuple[str | None, int]] = []
    for key in keys:
        name, at = (key, indices.get(key)) if isinstance(key, str) else (None, key)
        if not isinstance(at, (int, np.integer)) or at not in readable:
            raise InputError(f"the graph has no tensor {key!r} that holds a value")
        chosen.append((name, int(at)))
    return chosen

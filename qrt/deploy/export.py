"""`qrt export` as a function: a model as an object file and its C header."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from qrt.bundle.request import Shapes
from qrt.bundle.target import Target
from qrt.compiler.standalone import ObjectFile, compile_object, no_native_code
from qrt.compiler.targets import INSTRUCTION_SETS
from qrt.deploy import shapes as declaring
from qrt.deploy.entries import Entry, entry_of
from qrt.deploy.header import header
from qrt.deploy.shapes import Declared
from qrt.errors import InputError, UnsupportedError
from qrt.format import Source, load
from qrt.graph import Model, Tensor
from qrt.graph.builder import needed_operators
from qrt.planning.configure import configure
from qrt.planning.support import accelerator_advice, unsupported_operators
from qrt.runtime.executor import Executor, chosen_tensors, initial_state
from qrt.runtime.misfits import blaming_inputs


@dataclass(frozen=True)
class Choices:
    """Those of an Executor, and the sizes that it would learn from its runs."""

    numerics: str | None = None  # by default TFLite Micro's on a microcontroller
    signature: str | None = None
    outputs: Sequence[str | int] = ()
    feedback: Mapping[str, str] = field(default_factory=dict)
    shapes: Sequence[Declared] = ()
    capacity_scale: int = 1


class Export(NamedTuple):
    code: ObjectFile
    header: str
    numerics: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    notes: Sequence[str]


def export(source: Source | Model, target: Target, name: str, choices: Choices) -> Export:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise InputError(
            f"the name {name!r} cannot start a C identifier: use letters, digits and _, as in net"
        )
    is_microcontroller = INSTRUCTION_SETS[target.isa].prefers_size
    numerics = choices.numerics or ("micro" if is_microcontroller else "default")
    model = source if isinstance(source, Model) else load(source)
    model = _part_before_outputs(model, choices) if choices.outputs else model
    _require_known_operators(model, choices.signature)
    executor = Executor(
        model,
        jit=False,
        numerics=numerics,
        signature=choices.signature,
        outputs=choices.outputs or None,
        feedback=choices.feedback or None,
    )
    entry = entry_of(executor)
    shapes = _shapes(entry, choices.shapes)
    with declaring.suggesting_a_shape(), blaming_inputs(entry.inputs, shapes):
        request = entry.request._replace(shapes=shapes, capacity_scale=choices.capacity_scale)
        configuration = configure(entry.model, request, is_microcontroller)
    unshaped = (x for x, shape in zip(entry.inputs, shapes) if x.shape == shape)
    notes = declaring.placeholder_notes(unshaped)
    try:
        code = compile_object(configuration, initial_state(executor), target, name)
    except UnsupportedError as error:  # A placeholder's size may leave tensors empty.
        raise UnsupportedError(". Note that ".join([str(error), *notes])) from error
    about = f"A model for {target.name}, from qrt export with {numerics} numerics."
    text = header(name, about, code, executor.inputs, executor.outputs)
    if choices.signature is None and len(model.signatures) > 1:
        keys = ", ".join(model.signatures)
        notes.append(f"only the first graph is exported: --signature chooses one of {keys}")
    return Export(code, text, numerics, executor.inputs, executor.outputs, notes)


def _part_before_outputs(model: Model, choices: Choices) -> Model:
    """An Executor runs the rest too, which may have no native code."""
    signature = model.signature(choices.signature)
    graphs, graph = list(model.graphs), model.graphs[signature.graph]
    wanted = [
        at for _, at in chosen_tensors(graph, signature, [*choices.outputs, *choices.feedback])
    ]
    graphs[signature.graph] = replace(
        graph,
        operators=needed_operators(graph.operators, wanted),
        outputs=tuple(at for at in graph.outputs if at in wanted),
    )
    return replace(model, graphs=tuple(graphs))


def _require_known_operators(model: Model, signature: str | None) -> None:
    """The Executor's way out, an operator in Python, is none here."""
    graph = model.signature(signature).graph
    if lacking := unsupported_operators(model, graph):
        advice = accelerator_advice(model, graph)
        raise UnsupportedError(advice) if advice else no_native_code(lacking)


def _shapes(entry: Entry, declared: Sequence[Declared]) -> Shapes:
    for shape in declared:
        if any(span.low != span.high for span in shape.spans):
            raise InputError(f"--shape {shape} has a range, and an export takes fixed shapes")
    found = [*declaring.combined(declared, entry.inputs, entry.names)]
    if len(found) > 1:
        raise InputError("an export takes one --shape for each input: make an export for each")
    spans, used = found[0] if found else (None, [])
    if unused := [x for x in declared if x not in used]:
        raise InputError(f"--shape {unused[0]}: {declaring.no_such_input(entry.inputs)}")
    return declaring.highest(spans) if spans else tuple(x.shape for x in entry.inputs)

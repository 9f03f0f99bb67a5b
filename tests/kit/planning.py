"""Plan and compile a model without running it. By default, for its own shapes."""

from qrt.backend_cpu.layer import Context
from qrt.bundle.request import Request
from qrt.bundle.target import BEST_FIRST, EXPORTED, WITH_BFLOAT16, runnable
from qrt.compiler.pipeline import compile
from qrt.compiler.schedule import schedule
from qrt.compiler.steps import NumpyStep
from qrt.compiler.targets import INSTRUCTION_SETS, Portable
from qrt.format import load
from qrt.graph import Model
from qrt.planning.configure import configure, configure_graph
from qrt.runtime.jit import jit_target

AVAILABLE = [INSTRUCTION_SETS[target.isa] for target in runnable()] if jit_target() else []
"""The instruction sets that the JIT can run here, best first."""

UNDER_PYTHON = [INSTRUCTION_SETS[name] for name in dict.fromkeys(x.isa for x in BEST_FIRST)]
"""Those that the JIT or a precompiled file can run somewhere. The others are only exported."""


def distinct(isas):
    """Without those whose code another of them has too, but for half precision."""
    repeated = {WITH_BFLOAT16.get(isa.name) for isa in isas}
    return [isa for isa in isas if isa.name not in repeated]


def target_of(isa):
    return next(x for x in (*runnable(), *EXPORTED) if x.isa == isa.name)._replace(threads=1)


def _request(model, shapes=None, numerics="tflite", capacity_scale=1):
    model = model if isinstance(model, Model) else load(model)
    graph = model.graphs[0]
    shapes = shapes or tuple(graph.tensors[at].shape for at in graph.inputs)
    return model, Request(0, shapes, graph.outputs, numerics, capacity_scale=capacity_scale)


def configured(model):
    model, request = _request(model)
    return configure_graph(Context.of(model), model.graphs[0], request.shapes)


def configuration_of(model, numerics="tflite"):
    return configure(*_request(model, None, numerics))


def is_native(model, numerics="tflite"):
    """Whether no step runs in NumPy. Nothing is compiled."""
    steps = schedule(configuration_of(model, numerics), Portable()).lowering.steps
    return not any(isinstance(step, NumpyStep) for step in steps)


def compiled(model, isa, shapes=None, numerics="tflite", capacity_scale=1, precision="float32"):
    """The model's Image. This processor need not be able to run it."""
    model, request = _request(model, shapes, numerics, capacity_scale)
    request = request._replace(precision=precision)
    return compile(model, [request], target_of(isa)).images[request]

"""Instance a model for any instruction set, without running it. By default, for its own shapes."""

from qrt.bundle.request import Request
from qrt.compiler.assemble import assemble
from qrt.compiler.pool import Pool
from qrt.compiler.schedule import Schedule
from qrt.compiler.steps import NumpyStep
from qrt.compiler.targets import Portable
from qrt.format import load
from qrt.graph import Model
from qrt.planning.configure import Configuration
from qrt.runtime.session import Session


def _configured(model, shapes=None, numerics="tflite", room=1):
    session = Session(
        model if isinstance(model, Model) else load(model), numerics, jit=True, threads=1
    )
    graph = session.model.graphs[0]
    shapes = shapes or tuple(graph.tensors[at].shape for at in graph.inputs)
    return Configuration(session, Request(0, shapes, graph.outputs, room=room)), graph.outputs


def is_native(model, numerics="tflite"):
    """Whether no step runs in NumPy. Nothing is compiled."""
    steps = Schedule(*_configured(model, None, numerics), Portable()).steps
    return not any(isinstance(step, NumpyStep) for step in steps)


def compiled(model, isa, shapes=None, numerics="tflite", room=1):
    """The model's Image. This processor need not be able to run it."""
    image, _ = assemble(*_configured(model, shapes, numerics, room), isa, 1, Pool(None))
    return image

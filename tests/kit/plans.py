"""What the planner makes of a model."""

from qrt.format import load
from qrt.planning.configure import configure_graph
from qrt.runtime.session import Session


def configured(model):
    model = load(model)
    return configure_graph(model.graphs[0], {}, Session(model, "tflite", False, 1))

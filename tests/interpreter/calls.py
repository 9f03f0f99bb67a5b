"""A small classifier, and the usual calls on an Interpreter, whether qrt's or a peer's."""

from tests.kit import (
    random_array,
)
from tests.runtime.models import (
    classifier,
)

X, BATCH = random_array((1, 6), "int8"), random_array((4, 6), "int8", seed=1)
INPUT, WEIGHTS, HIDDEN, FLAT, SCORES = 0, 1, 2, 4, 5
FREE = classifier(free=True, built_in_batch=False)


def ready(it):
    it.allocate_tensors()
    return it


def resized(it, shape, strict=False):
    it.resize_tensor_input(INPUT, shape, strict)
    return it


def ran(it, *values):
    for detail, value in zip(it.get_input_details(), values):
        it.set_tensor(detail["index"], value)
    it.invoke()
    return it


def run(it, *values):
    return ran(it, *values).get_tensor(it.get_output_details()[0]["index"])

"""Which tool trained a classifier, where its graph shows that, and so how it takes pictures."""

from __future__ import annotations

from qrt.graph import OMITTED, Graph
from qrt.io.picture_layout import Normalization, PictureLayout
from qrt.predict.heads import KEEP_MEANING

TEACHABLE_MACHINE_SCALE = Normalization((127.5,), (127.5,), "Teachable Machine's convention")

_TEACHABLE_HEAD = ["MEAN", "FULLY_CONNECTED", "FULLY_CONNECTED", "SOFTMAX"]
_TEACHABLE_WEIGHTS = (100, 1280), (100, 256)  # on MobileNetV2, and on V1 for microcontrollers
_CROPPING_LIBRARIES = "torchvision.models.", "timm.models."
_IMAGENET_CLASSES = 1000


def is_from_teachable_machine(graph: Graph) -> bool:
    """It puts 100 hidden units on a MobileNet, and then a layer without a bias."""
    head = [op for op in graph.operators if op.name not in KEEP_MEANING][-len(_TEACHABLE_HEAD) :]
    if [op.name for op in head] != _TEACHABLE_HEAD:
        return False
    _, hidden, last, _ = head
    # Older converters write zeros for a missing bias.
    biases = [graph.tensors[at].data for at in last.inputs[2:] if at != OMITTED]
    has_bias = any(bias is None or bias.any() for bias in biases)
    return not has_bias and graph.tensors[hidden.inputs[1]].shape in _TEACHABLE_WEIGHTS


def is_from_torchvision(graph: Graph, layout: PictureLayout) -> bool:
    """Or from timm, which crops alike.

    Only their ImageNet classifiers are known to: one that was tuned for other classes may as well
    have seen stretched pictures. PyTorch's converter names each tensor after its module's class.
    Without those names, PyTorch's order of axes tells.
    """
    shapes = [graph.tensors[at].shape for at in graph.outputs]
    if len(shapes) != 1 or shapes[0][1:] != (_IMAGENET_CLASSES,) or layout.channels != 3:
        return False
    is_named = any(name in x.name for x in graph.tensors for name in _CROPPING_LIBRARIES)
    return is_named or layout.channels_first

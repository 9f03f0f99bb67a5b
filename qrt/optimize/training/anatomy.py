"""Which parts of a model a run trains. A checkpoint records it, as its weights fit no others."""

from __future__ import annotations

from dataclasses import dataclass, replace

from qrt.errors import InputError
from qrt.graph import Model
from qrt.optimize.training.checkpoint import Checkpoint
from qrt.optimize.training.head import Attachment


@dataclass(frozen=True)
class Anatomy:
    output: int  # the position of the one that the loss is taken from
    new_head: Attachment | None
    trains_front_end: bool = False  # of a sound model, such as its filter bank
    trains_scaling: bool = True  # the constants before the first layer

    @classmethod
    def recorded(cls, checkpoint: Checkpoint, model: Model) -> Anatomy:
        graph = model.graphs[0]
        try:
            anatomy = cls(**checkpoint.header["anatomy"])
            head = checkpoint.header["anatomy"]["new_head"]
            head = head and Attachment(head["features"], tuple(head["averaged"]), head["depth"])
            fits = anatomy.output in range(len(graph.outputs))
            fits &= not head or (head.features in range(len(graph.tensors)) and head.depth > 0)
        except (KeyError, TypeError):
            fits = False
        if not fits:
            raise InputError("it is damaged: what it trained does not fit the model")
        return replace(anatomy, new_head=head)

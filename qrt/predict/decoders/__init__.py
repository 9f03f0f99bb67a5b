"""From a run's outputs to predictions.

A decoder is a module here with `decode(run: Run) -> list[Prediction] | None`. It gives a
prediction for each sample, or None if the outputs are not of its kind.
"""

from __future__ import annotations

from qrt.errors import OptionError
from qrt.predict.decoders import classes, fomo, mask, movenet, ssd, values, yolo
from qrt.predict.decoders.base import Run
from qrt.predict.predictions import Prediction

# They are tried in this order, from the most particular.
DECODERS = {
    "values": values.decode,
    "ssd": ssd.decode,
    "yolo": yolo.decode,
    "movenet": movenet.decode,
    "fomo": fomo.decode,
    "mask": mask.decode,
    "classes": classes.decode,
    "none": lambda run: [],
}


def decode(run: Run) -> list[Prediction]:
    for name in [run.decoder] if run.decoder else DECODERS:
        if (predictions := DECODERS[name](run)) is not None:
            return predictions
    shapes = ", ".join(str(list(real.shape)) for real in run.outputs)
    raise OptionError(f"--decoder {run.decoder} cannot read outputs of shape {shapes}")

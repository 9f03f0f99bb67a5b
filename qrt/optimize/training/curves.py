"""The chart of a run's loss and score. It needs matplotlib."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qrt.io.charts import save_chart
from qrt.optimize.training.fitting import Epoch

_TRAINING, _VALIDATION = "#3182bd", "#e6550d"


def save_curves(
    path: Path, epochs: Sequence[Epoch], best: Epoch, title: str, score_name: str
) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure((9, 3.6), dpi=120, layout="constrained")
    figure.suptitle(title, parse_math=False, x=0.01, ha="left")
    left, right = figure.subplots(1, 2)
    numbers = [epoch.epoch for epoch in epochs]
    accuracies = [x.accuracy for x in epochs], [x.validation_accuracy for x in epochs]
    losses = "loss", [x.loss for x in epochs], [x.validation_loss for x in epochs]
    scores = score_name, None, [x.validation_score for x in epochs]
    charts = losses, scores if best.accuracy is None else ("accuracy", *accuracies)
    for axes, (name, training, validation) in zip((left, right), charts):
        if training:
            axes.plot(numbers, np.array(training, float), ".-", color=_TRAINING, label="training")
        if best.validation_loss is not None:
            values = np.array(validation, float)
            axes.plot(numbers, values, ".-", color=_VALIDATION, label="validation")
        axes.axvline(best.epoch, color="grey", linestyle=":", label="the saved epoch")
        axes.set(xlabel="epoch", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    left.set_ylim(bottom=0)
    left.legend(frameon=False)
    right.yaxis.set_major_formatter(PercentFormatter(1))
    save_chart(path, figure)

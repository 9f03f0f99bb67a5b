"""The chart of a run's loss and accuracy. It needs matplotlib."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from qrt.io.charts import save_chart
from qrt.optimize.training.fitting import Epoch

_TRAINING, _VALIDATION = "#3182bd", "#e6550d"


def save_curves(path: Path, epochs: Sequence[Epoch], best: Epoch, title: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure((9, 3.6), dpi=120, layout="constrained")
    figure.suptitle(title, parse_math=False, x=0.01, ha="left")
    left, right = figure.subplots(1, 2)
    numbers = [epoch.epoch for epoch in epochs]
    for axes, name in (left, "loss"), (right, "accuracy"):
        values = [getattr(epoch, name) for epoch in epochs]
        axes.plot(numbers, values, ".-", color=_TRAINING, label="training")
        if best.validation_loss is not None:
            values = [getattr(epoch, f"validation_{name}") for epoch in epochs]
            axes.plot(numbers, values, ".-", color=_VALIDATION, label="validation")
        axes.axvline(best.epoch, color="grey", linestyle=":", label="the saved epoch")
        axes.set(xlabel="epoch", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    left.set_ylim(bottom=0)
    left.legend(frameon=False)
    right.yaxis.set_major_formatter(PercentFormatter(1))
    save_chart(path, figure)

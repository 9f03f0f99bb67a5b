"""The confusion matrix as a chart. It needs matplotlib."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qrt.io.charts import save_chart
from qrt.predict.scoring import Score

_MOST_CLASSES = 30
_LONGEST_NAME = 24


def save_confusion_plot(path: Path, scores: Sequence[Score]) -> None:
    """A matrix for each model. Of many classes, those that are confused most are drawn."""
    shown = [_shown_classes(score) for score in scores]
    inches = 2.5 + 0.3 * max(map(len, shown))
    figure = Figure((inches * len(scores), inches), dpi=120, layout="constrained")
    for axes, score, names in zip(figure.subplots(1, len(scores), squeeze=False)[0], scores, shown):
        _draw(axes, score, names)
    save_chart(path, figure, bbox_inches="tight")


def _shown_classes(score: Score) -> list[str]:
    errors = Counter(dict.fromkeys(score.classes, 0))
    for confusion in score.confusions:
        errors.update(dict.fromkeys((confusion.actual, confusion.predicted), confusion.count))
    kept = dict(errors.most_common(_MOST_CLASSES))
    return [name for name in errors if name in kept]


def _draw(axes: Axes, score: Score, names: list[str]) -> None:
    pairs = {(x.actual, x.predicted): x.count for x in score.confusions}
    pairs |= {(name, name): found.correct for name, found in score.classes.items()}
    rows = [name for name in names if name in score.classes]
    counts = np.array([[pairs.get((row, name), 0) for name in names] for row in rows], int)
    counts = counts.reshape(len(rows), len(names))
    shares = counts / np.reshape([score.classes[row].count for row in rows], (-1, 1))
    axes.imshow(np.sqrt(shares), cmap="Blues", vmin=0, vmax=1)  # the root lets rare errors show
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.4 else "black"
        count = str(counts[row, column])
        axes.text(column, row, count, ha="center", va="center", color=colour, size=8)
    across, down = ([name[:_LONGEST_NAME] for name in side] for side in (names, rows))
    axes.set_xticks(range(len(names)), across, rotation=90, parse_math=False)
    axes.set_yticks(range(len(rows)), down, parse_math=False)
    axes.set(xlabel="predicted", ylabel="actual")
    part = f"\nthe {len(rows)} most confused classes" if len(rows) < len(score.classes) else ""
    title = f"{Path(score.model).name}: {score.top1.accuracy:.1%}{part}"
    axes.set_title(title, parse_math=False, size=10)

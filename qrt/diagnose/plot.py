"""The chart of where quantization loses accuracy. It needs matplotlib."""

from __future__ import annotations

import math
from pathlib import Path

from qrt.diagnose.quantization import QuantizationReport
from qrt.io.charts import save_chart

_MOST_LABELS = 60
_OWN, _WORST, _TOTAL = "#9ecae1", "#e6550d", "#08306b"


def save_plot(path: Path, report: QuantizationReport, title: str) -> None:
    from matplotlib.figure import Figure

    layers, worst = report.layers, report.ranked()[0]
    places, shares = range(len(layers)), [layer.saturation for layer in layers]
    figure = Figure((min(max(8, 0.22 * len(layers)), 16), 5), dpi=120, layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1 if any(shares) else 0.5))
    top.set_title(title, parse_math=False, loc="left")

    own = [_drawable(layer.own_snr) for layer in layers]
    top.bar(places, own, color=_OWN, label="the layer alone")
    top.bar(layers.index(worst), _drawable(worst.own_snr), color=_WORST, label="the noisiest")
    total = [_drawable(layer.total_snr) for layer in layers]
    top.plot(places, total, ".-", color=_TOTAL, label="with all layers before it")
    for place, layer in enumerate(layers):
        if layer.own_snr == math.inf and len(layers) <= _MOST_LABELS:
            top.text(place, 1, "exact", rotation=90, ha="center", va="bottom", color="grey")
    top.set_ylabel("signal to noise (dB)")
    top.margins(y=0.18)
    top.legend(loc="upper right", ncols=3, frameon=False)

    bottom.bar(places, shares, color=_WORST)
    bottom.set(ylabel="saturated", ylim=(0, max(1.1 * max(shares), 1e-4)))
    if not any(shares):
        bottom.set_yticks([0])
        bottom.text(0.5, 0.4, "nothing saturates", ha="center", transform=bottom.transAxes)
    bottom.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    names = [x.operator if x.index is None else f"{x.index} {x.operator}" for x in layers]
    every = math.ceil(len(layers) / _MOST_LABELS)
    rotation = 90 if len(layers) > 6 else 0
    bottom.set_xticks(places[::every], names[::every], rotation=rotation, size=8, parse_math=False)
    for axes in (top, bottom):
        axes.spines[["top", "right"]].set_visible(False)
    save_chart(path, figure)


def _drawable(decibels: float) -> float:
    return decibels if math.isfinite(decibels) else math.nan

"""How `qrt run` prints a result as text."""

from __future__ import annotations

import math
from collections.abc import Sequence

from qrt.cli import terminal
from qrt.io.samples import TextStep, TimeStep
from qrt.predict.predictions import Box, Class, Keypoint, Prediction, Summary, Value, name_of
from qrt.predict.run import Result

Found = Sequence[Class | Box | Keypoint]
Columns = dict[str, list[str]]  # the cells under each title

_SHOWN_VALUES = 4
_SHOWN_CHARACTERS = 32


def show(result: Result, *, in_pixels: bool) -> None:
    if result.sample.step:
        _show_step(result.sample.step, result)
        return
    if not result.predictions:
        header = ("output", "type", "min", "max", "mean", "values")
        terminal.show_table(header, map(_summary_row, result.summaries), right=header[2:5])
    elif result.predictions[0].values:
        _show_values([prediction.values or [] for prediction in result.predictions])
        return
    for number, prediction in enumerate(result.predictions):
        if len(result.predictions) > 1:
            terminal.show(f"sample {number}")
        _show_prediction(prediction, result.threshold, in_pixels)


def _show_prediction(prediction: Prediction, threshold: float, in_pixels: bool) -> None:
    if prediction.boxes == []:
        terminal.show(f"no box has a score of {threshold:g} or more (see --threshold)")
    elif prediction.boxes:
        _show_boxes(prediction.boxes, in_pixels)
    elif prediction.poses:
        pose = prediction.poses[0]
        _show_labelled(pose, _decimals(pose, "score", "x", "y"), "keypoint")
    elif prediction.segments:
        segments = prediction.segments
        _show_labelled(segments, {"area": [f"{segment.score:.3f}" for segment in segments]})
    elif prediction.rankings:
        for ranking in prediction.rankings:
            terminal.show(f"output {ranking.output}")
            _show_labelled(ranking.classes, _decimals(ranking.classes, "score"))
    elif prediction.classes:
        _show_labelled(prediction.classes, _decimals(prediction.classes, "score"))


def _show_values(samples: Sequence[Sequence[Value]]) -> None:
    header = ["sample", *(one.label or f"value {one.index}" for one in samples[0])]
    rows = ([at, *(f"{one.value:.6g}" for one in own)] for at, own in enumerate(samples))
    terminal.show_table(header, rows, right=header)


def _show_boxes(boxes: Sequence[Box], in_pixels: bool) -> None:
    columns = _decimals(boxes, "score", "left", "top", "right", "bottom")
    pixels = [box.pixels for box in boxes if box.pixels]
    if in_pixels and pixels:
        columns["in pixels"] = [" ".join(f"{edge:4.0f}" for edge in edges) for edges in pixels]
    _show_labelled(boxes, columns)


def _decimals(found: Found, *fields: str) -> Columns:
    return {field: [f"{getattr(one, field):.3f}" for one in found] for field in fields}


def _show_labelled(found: Found, numbers: Columns, index_title: str = "class") -> None:
    """A table of the numbers, followed by each one's index and label."""
    numbers = numbers | {index_title: [str(one.index) for one in found]}
    labels = [one.label or "" for one in found]
    header = [*numbers, "label" if any(labels) else ""]
    terminal.show_table(header, zip(*numbers.values(), labels), right=numbers)


def _show_step(step: TimeStep, result: Result) -> None:
    """One line, printed as it comes, so its columns have fixed widths."""
    found = result.predictions[0] if result.predictions else Prediction()
    kind, cells = _in_a_line(found, result.threshold)
    if isinstance(step, TextStep):
        shown = " ".join(step.text[:_SHOWN_CHARACTERS].split())
        title = f"{'line':>6}  {'text':{_SHOWN_CHARACTERS}}"
        place = f"{step.line:6}  {shown:{_SHOWN_CHARACTERS}}"
    elif step.start is None:
        title, place = f"{'frame':>6}", f"{step.step:6}"
    else:
        title, place = f"{'start':>9}  {'end':>9}", f"{step.start:9.3f}  {step.end:9.3f}"
    if step.step == 0:
        terminal.show(f"{title}  {kind or 'values'}")
    if not kind:
        cells = [_first_values(summary) for summary in result.summaries]
    terminal.show(f"{place}  {' | '.join(cells)}".rstrip())


def _in_a_line(found: Prediction, threshold: float) -> tuple[str | None, list[str]]:
    """A title for what was found, and a cell for each."""
    named: dict[str, Sequence[Class | Box] | None]
    named = {"boxes": found.boxes, "areas": found.segments, "top classes": found.classes}
    for kind, each in named.items():
        if each is not None:
            return kind, [f"{one.score:.3f} {name_of(one)}" for one in each]
    if found.values:
        return "values", [f"{one.value:.6g} {one.label or ''}".strip() for one in found.values]
    if found.poses:
        seen = (point for point in found.poses[0] if point.score >= threshold)
        return "keypoints", [f"{p.label or p.index} {p.x:.3f} {p.y:.3f}" for p in seen]
    return None, []


def _summary_row(summary: Summary) -> list[str]:
    statistics = (summary.min, summary.max, summary.mean)
    return [
        terminal.shortened(summary.name),
        f"{summary.type}{list(summary.shape)}",
        *("" if x is None else f"{x:.4g}" for x in statistics),
        _first_values(summary),
    ]


def _first_values(summary: Summary) -> str:
    first = summary.values.flat[:_SHOWN_VALUES].tolist()
    values = [f"{x:.4g}" if isinstance(x, (float, complex)) else f"{x!r:.40}" for x in first]
    return " ".join(values + ["..."] * (math.prod(summary.shape) > len(first)))

"""A job's file of results: JSON lines, written as they come, so that an interruption loses none."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from qrt.errors import InputError
from qrt.graph.dynamic_range import has_dynamic_range
from qrt.io.files import to_json
from qrt.io.pixels import formulas_of, noted_fits, noted_scales
from qrt.io.samples import Port
from qrt.io.sources import Source
from qrt.numerics import FLOAT32
from qrt.predict.decoders.base import DEFAULT_THRESHOLD, DEFAULT_TOP
from qrt.predict.job import Record
from qrt.predict.loaded import LoadedModel
from qrt.predict.run import ReportOptions, box_threshold
from qrt.writing import appending, writing

_DIGEST_DIGITS = 12


def fingerprint(model: LoadedModel, report: ReportOptions) -> str:
    """Of the model and the options that change results. Stored files hold it: keep its text."""
    given, top = model.input_options, report.top or DEFAULT_TOP
    threshold = DEFAULT_THRESHOLD if report.threshold is None else report.threshold
    settings = (
        f"({_numerics(model)!r}, {model.options.signature!r}, "
        f"InputOptions(mean={given.mean}, std={given.std}, sample_rate={given.sample_rate}, "
        f"stored={given.stored}), ReportOptions(labels={report.labels}, top={top}, "
        f"threshold={threshold}, all_values={report.all_values}))"
    )
    if given.window or given.hop or given.decoder:
        settings += f"{given.window} {given.hop} {given.decoder}"
    if model.options.precision != FLOAT32:
        settings += model.options.precision
    if model.is_fomo and given.decoder != "none":  # It has another threshold, and gave no boxes.
        settings += f" FOMO {box_threshold(model, report)}"
    if given.fps:
        settings += f" {given.fps} fps"
    digest = hashlib.sha256(model.model.content)
    for weights in model.model.weights.values():
        digest.update(weights)
    if given.tokenizer:
        digest.update(given.tokenizer.content)
    if given.front_end:
        digest.update(given.front_end.model.content)
        settings += f" {given.frame_hop}"
    digest.update(settings.encode())
    return digest.hexdigest()[:_DIGEST_DIGITS]


def _numerics(model: LoadedModel) -> str:
    """The default gives the results of "tflite", unless the model has a dynamic-range product."""
    name = model.options.numerics
    return "tflite" if name == "default" and not has_dynamic_range(model.model) else name


def resized_as_in(path: Path, model: LoadedModel) -> LoadedModel:
    """A job goes on resizing as its results were made, unless the user says otherwise."""
    if model.input_options.fit:
        return model
    # What cannot be read is for the Journal to report.
    with (
        contextlib.suppress(OSError, ValueError, TypeError, AttributeError),
        path.open("rb") as lines,
    ):
        noted = (noted_fits(json.loads(line).get("notes", ())) for line in lines if line.strip())
        fits = next(filter(None, noted), set())
        if len(fits) == 1:
            return model.with_input_options(replace(model.input_options, fit=fits.pop()))
    return model


class Journal:
    """Each line has three fields beside its record:

    "job" is the fingerprint. "path" says where the input is from the results file, whatever the
    command called it. "named" is a digest of the files that NAME=FILE feeds to every run.
    """

    def __init__(
        self,
        path: Path,
        job: str,
        sources: Sequence[Source],
        ports: Sequence[Port],
        *,
        resume: bool,
    ) -> None:
        self._path, self._job, self._resume = path, job, resume
        self._scales = {formula for port in ports if port.scales for formula in formulas_of(port)}
        self._fits = {port.fit for port in ports if port.scales}
        self._folder = path.resolve().parent
        self._named = _digest(sources[0].shared)
        self._done: set[str] = set()
        self._done_by_name: set[str] = set()  # lines without a "path"

    def __enter__(self) -> Journal:
        path = self._path
        if path.exists() and path.stat().st_size:
            if not self._resume:
                raise InputError(f"{path} has results already: add --resume, or remove it")
            with writing(path) as kept, path.open("rb") as lines:
                self._copy_successes(lines, kept)
        self._file = appending(path)
        return self

    def has(self, source: Source) -> bool:
        return self._place(source) in self._done or source.name in self._done_by_name

    def append(self, source: Source, records: Iterable[Record]) -> None:
        """The records of one input: one, or one for each step."""
        added = {"path": self._place(source)} | ({"named": self._named} if self._named else {})
        for record in records:
            self._file.write(to_json({"job": self._job, **record, **added}).encode() + b"\n")
        self._file.flush()

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def _place(self, source: Source) -> str:
        return " ".join(self._relative(path) for path in source.own)

    def _relative(self, path: Path) -> str:
        # Two links to one file are two inputs, so only the folder is resolved.
        whole = path.parent.resolve() / path.name
        same_drive = whole.drive == self._folder.drive
        return Path(os.path.relpath(whole, self._folder) if same_drive else whole).as_posix()

    def _copy_successes(self, lines: Iterable[bytes], kept: BinaryIO) -> None:
        """Failures are dropped, to be tried again. So is a last input that was cut short."""
        end_of_finished = 0
        for number, line in enumerate(lines, 1):
            record = self._parse(line, number) if line.strip() else None
            if record is None or "error" in record:
                continue
            kept.write(line.rstrip() + b"\n")
            if record.get("last", True):
                end_of_finished = kept.tell()
                self._done.add(record.get("path") or self._relative(Path(record["input"])))
                if "path" not in record:
                    self._done_by_name.add(record["input"])
        kept.truncate(end_of_finished)

    def _parse(self, line: bytes, number: int) -> Record | None:
        """None for a last line that was cut short."""
        try:
            record = json.loads(line)
            is_ours = isinstance(record["input"], str) and record["job"] == self._job
        except (ValueError, KeyError, TypeError):
            start = to_json({"job": self._job}).encode()[:-1]
            if not line.endswith(b"\n") and start.startswith(line[: len(start)]):
                return None
            is_ours = False
        where = f"{self._path}, line {number}"
        advice = "repeat the command as it was, or write to another file"
        if not is_ours:
            raise InputError(f"{where} is no result of this model with these options: {advice}")
        if "path" in record and record.get("named") != self._named:
            raise InputError(f"{where} was made with other content for NAME=FILE: {advice}")
        # The fingerprint has the options, but not a scale that was inferred.
        if others := noted_scales(record.get("notes", ())) - self._scales:
            raise InputError(
                f"{where} was made with pictures scaled as {min(others)}, which is not the scale "
                "that the model shows: write to another file, so that all results are alike"
            )
        if fits := noted_fits(record.get("notes", ())) - self._fits:
            raise InputError(
                f"{where} was made with --resize {min(fits)}: add that, or write to another file"
            )
        return record


def _digest(files: Iterable[tuple[int, Path]]) -> str | None:
    parts = [f"{at}:{hashlib.sha256(path.read_bytes()).hexdigest()}" for at, path in sorted(files)]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:_DIGEST_DIGITS] if parts else None

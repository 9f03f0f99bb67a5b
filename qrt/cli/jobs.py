"""What a command prints while a job runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from qrt.cli import terminal
from qrt.predict.job import AnyInput, Job, Record, run_job

_MOST_TOLD = 5  # of assumptions, and of warnings


class Monitor:
    """Shows progress and every failure. An assumption or a warning is told once."""

    def __init__(self, prefix: str = "") -> None:
        self.done = self.failed = self.warned = 0
        self.assumptions: list[str] = []
        self.warnings: list[str] = []
        self._prefix = prefix

    @contextlib.contextmanager
    def running(
        self, job: Job, inputs: Sequence[AnyInput], scheduler: str | None
    ) -> Iterator[Iterator[tuple[AnyInput, Record]]]:
        with (
            contextlib.closing(run_job(job, inputs, scheduler)) as results,
            terminal.progress(results, len(inputs), "running") as tracked,
        ):
            yield ((one, self._told(record)) for one, record in tracked)

    def _told(self, record: Record) -> Record:
        if "error" in record:
            self.failed += 1
            terminal.tell(f"{self._prefix}skipped {record['input']}: {record['error']}")
            return record
        self.done += 1
        self.warned += bool(record["warnings"])
        for assumption in _add_new(self.assumptions, record.pop("assumptions")):
            terminal.tell(f"{self._prefix}{assumption}")
        for warning in _add_new(self.warnings, record["warnings"]):
            terminal.warn(f"{self._prefix}{record['input']}: {warning}")
        return record


@dataclass
class Remarks:
    """What is said about several models and their jobs, under the names that --json gives it."""

    failed: list[Record] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add(self, notes: Sequence[str], warnings: Sequence[str], model: str = "") -> None:
        """Tells them too."""
        terminal.tell_all(*self._keep(notes, warnings, model))

    def run(
        self, model: str, job: Job, inputs: Sequence[AnyInput], scheduler: str | None, alone: bool
    ) -> dict[AnyInput, Record]:
        """The records of the inputs that did not fail."""
        monitor, records = Monitor("" if alone else f"{model}: "), {}
        with monitor.running(job, inputs, scheduler) as results:
            for one, record in results:
                if "error" in record:
                    self.failed.append({"model": model, **record})
                else:
                    records[one] = record
        self._keep(monitor.assumptions, monitor.warnings, model)
        return records

    def _keep(
        self, notes: Sequence[str], warnings: Sequence[str], model: str
    ) -> tuple[list[str], list[str]]:
        prefix = f"{model}: " if model else ""
        notes, warnings = [prefix + x for x in notes], [prefix + x for x in warnings]
        self.notes += notes
        self.warnings += warnings
        return notes, warnings


def _add_new(told: list[str], messages: Sequence[str]) -> list[str]:
    new = [message for message in dict.fromkeys(messages) if message not in told]
    del new[_MOST_TOLD - len(told) :]
    told += new
    return new

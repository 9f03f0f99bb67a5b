"""What a command prints while a job runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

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


def _add_new(told: list[str], messages: Sequence[str]) -> list[str]:
    new = [message for message in dict.fromkeys(messages) if message not in told]
    del new[_MOST_TOLD - len(told) :]
    told += new
    return new

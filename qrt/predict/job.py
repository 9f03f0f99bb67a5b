"""One model over many inputs, on this machine's cores or on a Dask cluster."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from qrt.errors import Error, InputError
from qrt.image.driver import usable_cores
from qrt.io.files import File, describe, to_json, writing
from qrt.io.sources import Source
from qrt.predict.loaded import LoadedModel
from qrt.predict.run import ReportOptions, run_files

Record = dict[str, Any]
Submit = Callable[[str, list[tuple[int, File]]], "Future[Record]"]

_QUEUED_PER_WORKER = 2


class Job:
    """All that a worker needs, so that it need not see any file."""

    def __init__(self, model: LoadedModel, report: ReportOptions) -> None:
        # The cores are busy with inputs already.
        options = replace(model.options, threads=model.options.threads or 1)
        self._model = bytes(model.model.content), options, model.input_options
        self._report = report
        self._per_thread: dict[int, LoadedModel] = {}
        self.threads = options.threads or 1
        settings = options.numerics, options.signature, model.input_options, report
        digest = hashlib.sha256(model.model.content)
        digest.update(repr(settings).encode())
        self.fingerprint = digest.hexdigest()[:12]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_per_thread": {}}

    def process(self, name: str, files: list[tuple[int, File]]) -> Record:
        """Threads would take turns in one Executor, so each has its own."""
        thread = threading.get_ident()
        if thread not in self._per_thread:
            self._per_thread[thread] = LoadedModel(*self._model)
        try:
            record = run_files(self._per_thread[thread], files, self._report).record()
        except Error as error:
            return _failure(name, error)
        return {"input": name, **record}


def run_job(
    job: Job, sources: Iterable[Source], scheduler: str | None = None
) -> Generator[Record, None, None]:
    """A record for each source, as it finishes. One that failed has an "error"."""
    with _cluster(job, scheduler) if scheduler else _threads(job) as (submit, workers):
        waiting, running = iter(sources), set[Future[Record]]()
        while True:
            # Only a few inputs are in memory at a time.
            for source in itertools.islice(waiting, _QUEUED_PER_WORKER * workers - len(running)):
                running.add(_start(source, submit))
            if not running:
                return
            finished, running = wait(running, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in finished)


def _start(source: Source, submit: Submit) -> Future[Record]:
    try:
        return submit(source.name, source.read())
    except (Error, OSError) as error:
        failed: Future[Record] = Future()
        failed.set_result(_failure(source.name, error))
        return failed


def _failure(name: str, error: Exception) -> Record:
    return {"input": name, "error": describe(error).removeprefix(f"{name}: ")}


@contextlib.contextmanager
def _threads(job: Job) -> Iterator[tuple[Submit, int]]:
    """Decoding pictures and running native code both release the interpreter's lock."""
    workers = max(1, usable_cores() // job.threads)
    pool = ThreadPoolExecutor(workers)
    try:
        yield lambda name, files: pool.submit(job.process, name, files), workers
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@contextlib.contextmanager
def _cluster(job: Job, address: str) -> Iterator[tuple[Submit, int]]:
    try:
        import distributed
    except ImportError:
        raise Error("a cluster needs Dask: install qrt with its `dask` extra") from None
    try:
        distributed.comm.get_address_host(address)  # a Client would hang on a malformed one
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Error(f"cannot reach a Dask scheduler at {address}: {error}") from error
    with client:
        shared = client.submit(_same, job, pure=False)  # so that each worker gets the model once
        submit = partial(client.get_executor(pure=False).submit, Job.process, shared)
        try:
            yield submit, max(1, sum(client.nthreads().values()))
        except (distributed.KilledWorker, CancelledError) as error:
            raise Error(f"the cluster lost the job: {error}") from error


def _same(job: Job) -> Job:
    return job


class Journal(contextlib.AbstractContextManager["Journal"]):
    """A job's records as JSON lines, written as they come, so that an interruption loses none."""

    def __init__(self, path: Path, job: Job, *, resume: bool) -> None:
        self._path, self._fingerprint = path, job.fingerprint
        self.done: set[str] = set()
        if path.exists() and path.stat().st_size:
            if not resume:
                raise InputError(f"{path} has results already: add --resume, or remove it")
            with writing(path) as kept, path.open("rb") as lines:
                kept.writelines(self._successes(lines))
        self._file = path.open("ab")

    def append(self, record: Record) -> None:
        self._file.write(to_json({"job": self._fingerprint, **record}).encode() + b"\n")
        self._file.flush()

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def _successes(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """Failures are dropped, to be tried again. So is a last line that was cut short."""
        start = to_json({"job": self._fingerprint}).encode()[:-1]
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
                name, is_ours = record["input"], record["job"] == self._fingerprint
            except (ValueError, KeyError, TypeError):
                if not line.endswith(b"\n") and start.startswith(line[: len(start)]):
                    return
                is_ours = False
            if not is_ours:
                raise InputError(
                    f"{self._path}, line {number} is no result of this model with these options: "
                    "repeat the command as it was, or write to another file"
                )
            if "error" not in record:
                self.done.add(name)
                yield line.rstrip() + b"\n"

"""One model over many inputs, on this machine's cores or on a Dask cluster."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from qrt.errors import Error, OptionError
from qrt.format import file_of
from qrt.graph import Model
from qrt.host import usable_cores
from qrt.io.files import File, describe
from qrt.io.inputs import Files
from qrt.predict.loaded import LoadedModel

Record = dict[str, Any]
Task = Callable[[LoadedModel, Files], Record]  # a cluster has to be able to pickle it
Submit = Callable[[str, Files], "Future[Record]"]

_QUEUED_PER_WORKER = 2


class Input(Protocol):
    """A Source or an Example."""

    @property
    def name(self) -> str: ...
    def read(self) -> Files: ...


AnyInput = TypeVar("AnyInput", bound=Input)


class Job:
    """All that a worker needs, so that it need not see any file."""

    def __init__(self, model: LoadedModel, task: Task) -> None:
        # The cores are busy with inputs already.
        options = replace(model.options, threads=model.options.threads or 1)
        self._model: Model | bytes = model.model
        self._options = options, replace(model.input_options, tokenizer=model.tokenizer)
        self._task = task
        self._per_thread: dict[int, LoadedModel] = {}
        self.threads = options.threads or 1

    def __getstate__(self) -> dict[str, Any]:
        content = file_of(self._model) if isinstance(self._model, Model) else self._model
        return {**vars(self), "_model": content, "_per_thread": {}}

    def process(self, name: str, files: Files) -> Record:
        """Threads would take turns in one Executor, so each has its own."""
        thread = threading.get_ident()
        if thread not in self._per_thread:
            self._per_thread[thread] = LoadedModel(self._model, *self._options)
        try:
            return {"input": name, **self._task(self._per_thread[thread], files)}
        except OptionError:
            raise
        except Exception as error:  # whatever one file raises, the others still run
            return _failure(name, error)


def run_job(
    job: Job, inputs: Iterable[AnyInput], scheduler: str | None = None
) -> Generator[tuple[AnyInput, Record], None, None]:
    """Each input with its record, as it finishes. The record of one that failed has an "error".

    An OptionError ends the job.
    """
    with _cluster(job, scheduler) if scheduler else _threads(job) as (submit, workers):
        waiting, running = iter(inputs), dict[Future[Record], AnyInput]()
        while True:
            # Only a few inputs are in memory at a time.
            for one in itertools.islice(waiting, _QUEUED_PER_WORKER * workers - len(running)):
                running[_start(one, submit)] = one
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future.result()


def _start(one: Input, submit: Submit) -> Future[Record]:
    try:
        return submit(one.name, one.read())
    except Exception as error:  # as in `Job.process`
        failed: Future[Record] = Future()
        failed.set_result(_failure(one.name, error))
        return failed


def _failure(name: str, error: Exception) -> Record:
    is_expected = isinstance(error, (Error, OSError))
    message = describe(error) if is_expected else f"{type(error).__name__}: {error}"
    return {"input": name, "error": message.removeprefix(f"{name}: ")}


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
        raise Error("a cluster needs Dask: pip install distributed") from None
    try:
        distributed.comm.get_address_host(address)  # a Client would hang on a malformed one
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Error(f"cannot reach a Dask scheduler at {address}: {error}") from error
    with client:
        shared = client.submit(_same, job, pure=False)  # so that each worker gets the model once
        executor = client.get_executor(pure=False)

        def submit(name: str, files: Files) -> Future[Record]:
            sent = [(at, File(x.path, x.data) if isinstance(x, File) else x) for at, x in files]
            return executor.submit(Job.process, shared, name, sent)

        try:
            yield submit, max(1, sum(client.nthreads().values()))
        except (distributed.KilledWorker, CancelledError) as error:
            raise Error(f"the cluster lost the job: {error}") from error


def _same(job: Job) -> Job:
    return job

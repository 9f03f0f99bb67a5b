"""A data set as training takes it: each example's features, and which examples are held out."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qrt.errors import InputError, naming
from qrt.format.metadata import Preprocessing
from qrt.io.examples import Dataset, Example
from qrt.io.inputs import Files, read_steps
from qrt.io.spool import Spool
from qrt.optimize.training.augmenting import Augmentation
from qrt.optimize.training.classes import Classes
from qrt.optimize.training.learner import Features, Learner
from qrt.optimize.training.network import TrainablePart
from qrt.predict.job import Record
from qrt.predict.loaded import LoadedModel


class UnlikeShapes(InputError):
    """The layers that train are compiled for one shape, and samples give them several."""


def read_example(
    model: LoadedModel, files: Files, augmentation: Augmentation | None = None
) -> Record:
    """A job's task. A long sound, or a sequence for a model with state, takes several runs."""
    runs, digest = Spool[list[np.ndarray]](), hashlib.sha256()
    for sample in read_steps(model.ports, files):
        runs.append(sample.arrays)
        digest.update(b"".join(map(_content, sample.arrays)))
    # By its content, a picture has the same views in a run that resumes.
    views = (
        augmentation.views(sample, model.ports, int(digest.hexdigest(), 16)) if augmentation else ()
    )
    return {
        "runs": runs,
        "views": list(views),
        "digest": digest.hexdigest(),
        "preprocessing": sample.preprocessing,
        "assumptions": sample.assumptions,
        "warnings": sample.warnings,
    }


def _content(array: np.ndarray) -> bytes:
    return b"\0".join(array.flat) if array.dtype == object else array.tobytes()


@dataclass(frozen=True, eq=False)
class Stored:
    """An example that was read."""

    target: int | np.ndarray  # its class, or what the output should be
    rows: range  # of the spool
    views: int  # how many rows follow its one row, with other views of the same picture
    digest: str  # of its inputs' values


class Examples:
    """`add` each that could be read, in any order, and then `split` them."""

    def __init__(self, learner: Learner, dataset: Dataset, classes: Classes, folder: Path) -> None:
        self._learner, self._dataset, self._classes = learner, dataset, classes
        self._folder = folder  # The system's own for temporary files is often in memory.
        self.clear()
        self.has_validation_split = bool(dataset.validation)
        self.training: list[Stored] = []
        self.validation: list[Stored] = []

    def clear(self) -> None:
        self._stored: dict[Example, Stored] = {}
        self.preprocessing: dict[int, Preprocessing] = {}  # by an input's position
        # The features of each run of the model, as bytes: those load twice as fast as arrays.
        self._spool = Spool[bytes](folder=self._folder)
        self._part: TrainablePart | None = None
        self._record = np.dtype([])

    def add(self, example: Example, record: Record) -> None:
        """From a record of `read_example`. After a BadSample, others can be added."""
        start, views = len(self._spool), record["views"]
        for runs in record["runs"], *([view] for view in views):
            for features in self._learner.checked_features(runs):
                with naming(example.name):
                    self._append(features)
        for position, used in record["preprocessing"].items():
            rates = used.sample_rate, self.preprocessing.setdefault(position, used).sample_rate
            if rates[0] != rates[1]:
                raise InputError(
                    f"{example.name} is at {rates[0]} Hz and other sounds at {rates[1]} Hz, and "
                    "the model states no rate: give the one that it was trained on as --sample-rate"
                )
        rows, target = range(start, len(self._spool) - len(views)), self._classes.target_of(example)
        self._stored[example] = Stored(target, rows, len(views), record["digest"])

    @property
    def digest(self) -> str:
        """Of all the examples, with their places in the data and their classes."""
        total = 0
        for place, example in enumerate((*self._dataset.examples, *self._dataset.validation)):
            if one := self._stored.get(example):
                text = f"{place} {example.values or one.target} {one.digest}"
                total ^= int(hashlib.sha256(text.encode()).hexdigest(), 16)
        return f"{total:064x}"

    def split(self, share: float, seed: int) -> None:
        """Unless the data has a validation split, each class gives that share of its examples.

        No example is held out that has a copy among those that train.
        """
        given = self._read(self._dataset.examples)
        held = self._read(self._dataset.validation) if share else []
        strata, rng, chosen = self._strata(given), np.random.default_rng(seed), set[str]()
        for own in [] if held else strata:
            count = min(int(share * len(own) + 0.5), len(own) - 1)
            chosen |= _drawn(own, count, rng)
        # Equal values under two labels must not cost a class all its examples.
        for own in strata:
            if all(one.digest in chosen for one in own):
                chosen.discard(own[0].digest)
        self.training = [one for one in given if one.digest not in chosen]
        trained_on = {one.digest for one in self.training}
        self.validation = [one for one in held or given if one.digest not in trained_on]

    def features(self, rows: Iterable[int]) -> Features:
        assert self._part and self._record.names
        records = np.frombuffer(b"".join(self._spool[row] for row in rows), self._record)
        return Features(self._part, [records[name] for name in self._record.names])

    def _strata(self, examples: Sequence[Stored]) -> list[list[Stored]]:
        """By class. An example with several labels goes by its rarest."""
        if not examples and self._classes.task != "classification":
            raise InputError("no training sample could be read")
        keys = np.array([one.target for one in examples])
        if self._classes.task == "regression":
            keys = np.zeros(len(examples), int)
        elif self._classes.task == "multilabel":
            keys = np.where(keys.any(1), np.where(keys, keys.sum(0), np.inf).argmin(1), -1)
        strata = defaultdict(list)
        for key, one in zip(keys.tolist(), examples):
            strata[key].append(one)
        if self._classes.task != "classification":
            return list(strata.values())
        for label, number in self._classes.numbers.items():
            if number not in strata:
                raise InputError(f"no training sample of the class {label!r} could be read")
        return [strata[number] for number in self._classes.numbers.values()]

    def _append(self, run: Features) -> None:
        if self._part is None:
            self._part = run.part
            self._record = np.dtype([("", x.dtype, x.shape[1:]) for x in run.arrays])
        if run.part is not self._part:
            raise UnlikeShapes(
                "its size differs from that of other samples, and the layers that train take one "
                "size: make them alike, or train a new head alone"
            )
        self._spool.append(b"".join(array.tobytes() for array in run.arrays))

    def _read(self, examples: Iterable[Example]) -> list[Stored]:
        return [self._stored[example] for example in examples if example in self._stored]


def _drawn(examples: Sequence[Stored], count: int, rng: np.random.Generator) -> set[str]:
    """The digests of up to that many examples, counting each copy."""
    copies = list(Counter(one.digest for one in examples).items())
    drawn = set()
    for at in rng.permutation(len(copies)):
        digest, times = copies[at]
        if times <= count:
            drawn.add(digest)
            count -= times
    return drawn

"""Which of a detector's classes each category of its data means."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from qrt.errors import InputError
from qrt.io.detection.annotations import DetectionData, plain_name
from qrt.io.labels import is_background
from qrt.io.sources import some_of
from qrt.io.tables import whole_number
from qrt.predict.predictions import ClassNames
from qrt.predict.scoring import mcnemar

Numbering = dict[int, int]  # from a category to the model's class
Answers = Counter[tuple[int, int]]  # how many objects of a category got a box of a class

# By their ids, from 1. Models have the 80 that are in use, or a class for each id.
_COCO = """person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light,
fire hydrant, -, stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear,
zebra, giraffe, -, backpack, umbrella, -, -, handbag, tie, suitcase, frisbee, skis, snowboard,
sports ball, kite, baseball bat, baseball glove, skateboard, surfboard, tennis racket, bottle, -,
wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange, broccoli, carrot,
hot dog, pizza, donut, cake, chair, couch, potted plant, bed, -, dining table, -, -, toilet, -, tv,
laptop, mouse, remote, keyboard, cell phone, microwave, oven, toaster, sink, refrigerator, -, book,
clock, vase, scissors, teddy bear, hair drier, toothbrush"""
_COCO_IDS = {name: at for at, name in enumerate(map(plain_name, _COCO.split(",")), 1) if name}
_COCO_CLASSES = {  # by a model's number of classes, its class for each id
    80: {coco_id: at for at, coco_id in enumerate(_COCO_IDS.values())},
    90: {coco_id: coco_id - 1 for coco_id in _COCO_IDS.values()},
    91: {coco_id: coco_id for coco_id in _COCO_IDS.values()},
}
# Pascal VOC's and Darknet's words for COCO's classes.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
_PLACEHOLDER = re.compile(r"(?i)(class|category|label)?[ _]?\d+")
_BY_CHANCE = 0.02
_NEAR_ZERO = 0.02  # an mAP that stray boxes can reach
_CLEAR_LEAD = 4  # of one numbering's mAP over another's, as a factor
_SHOWN = 12


class Matching:
    """Names settle it where both sides have them. Otherwise the numbers may allow several
    numberings, and the model's answers have to bear out one of them.
    """

    def __init__(self, data: DetectionData, classes: ClassNames | None) -> None:
        self._data, self._count = data, len(classes) if classes else None
        self.notes: list[str] = []
        self.warnings: list[str] = []
        labels = {at: name for at, name in enumerate(classes or ()) if name}
        names = {x: name for x in data.used if (name := data.names.get(x))}
        by_name = _by_name(names, labels)
        self._coco_ids = {x: _COCO_IDS.get(_key(names.get(x, "")), 0) for x in data.used}
        self._is_by_name = len(by_name) == len(data.used) or all(map(_has_words, (names, labels)))
        if self._is_by_name:
            self._check_unmatched(by_name, labels)
            self._choices = [by_name]
        else:
            self._choices = _distinct(list(self._numberings()))
        if not self._choices:
            raise InputError(
                f"the model's classes go from 0 to {(self._count or 0) - 1}, which does not fit "
                f"the data's, {self._listed(data.used)}: {self._advice}"
            )

    def settle(self, answers: Answers, map_of: Callable[[Numbering], float]) -> Numbering:
        """A category that the model has no class for is left out."""
        if self._is_by_name:
            return self._choices[0]
        best = max(self._choices, key=lambda x: _right(x, answers))
        left = [x for x in self._choices if not _clearly_beats(best, x, answers)]
        best = self._by_figures(left, map_of) if len(left) > 1 else best
        if moved := _other_order(best, answers, self._may_be_any_class):
            raise InputError(
                "no names tie its classes to the data's, and they are numbered differently: "
                f"it answers {self._described(moved)}. To score it, {self._advice}"
            )
        self.notes.append(f"without names to match, it is taken to have {self._described(best)}")
        return best

    def _by_figures(
        self, numberings: Sequence[Numbering], map_of: Callable[[Numbering], float]
    ) -> Numbering:
        """A model that finds nothing under any of them gets the most usual one."""
        ranked = sorted(((map_of(x), x) for x in numberings), key=lambda pair: -pair[0])
        (highest, best), (second, rival) = ranked[:2]
        if highest < _NEAR_ZERO:
            return numberings[0]
        if highest < _CLEAR_LEAD * second:
            raise InputError(
                f"no names tie its classes to the data's, and its answers do not show whether it "
                f"has {self._described(best)}, or {self._described(rival)}: {self._advice}"
            )
        return best

    @property
    def _may_be_any_class(self) -> bool:
        """Whether the data has just one of the model's classes, and nothing says which."""
        is_cocos = self._count in _COCO_CLASSES and all(self._coco_ids.values())
        return len(self._data.used) == 1 and len(self._data.names) != self._count and not is_cocos

    def _check_unmatched(self, by_name: Numbering, labels: Mapping[int, str]) -> None:
        """A name that is missing on each side may be one class, under two spellings."""
        unknown = [category for category in self._data.used if category not in by_name]
        declared = {_key(name) for name in self._data.names.values() if name}
        spare = [x for x in labels.values() if _key(x) not in declared and not is_background(x)]
        if unknown and (spare or not by_name):
            raise InputError(
                "the data's classes do not match its labels. Rename them, or give --labels\n"
                f"  in the data only:  {self._listed(unknown)}\n"
                f"  in the model only: {some_of(list(map(repr, spare)), _SHOWN) or 'none'}"
            )
        if unknown:
            self.warnings.append(f"it has no class for {self._listed(unknown)}, where it scores 0")

    def _numberings(self) -> Iterator[Numbering]:
        used, count = self._data.used, self._count
        for numbering in self._conventions():
            classes = [numbering.get(category, -1) for category in used]
            fits = min(classes) >= 0 and (count is None or max(classes) < count)
            if fits and len(set(classes)) == len(used):
                yield dict(zip(used, classes))

    def _conventions(self) -> Iterator[Numbering]:
        """The most usual first."""
        data, count, ids = self._data, self._count, self._coco_ids
        names = {category: name or "" for category, name in data.names.items()}
        coco = [each for size, each in _COCO_CLASSES.items() if count in (size, None)]
        if coco and all(ids.values()):
            yield from ({x: classes[ids[x]] for x in ids} for classes in coco)
            if count:
                return
        in_order = {category: at for at, category in enumerate(sorted(names))}
        if data.counts_from_zero:
            yield {category: category for category in names}
            yield from (dict(enumerate(classes.values())) for classes in coco if count)
            return
        yield {x: number for x in names if (number := whole_number(names[x])) is not None}
        yield in_order
        if len(names) != count:
            yield from ({category: category - first for category in names} for first in (0, 1))
            yield from coco

    @property
    def _advice(self) -> str:
        if _has_words(self._data.names):
            return "give --labels with its classes' names in its order"
        return "name the data's classes, and give --labels with those names in the model's order"

    def _listed(self, categories: Sequence[int]) -> str:
        return some_of([repr(self._data.name_of(x)) for x in categories], _SHOWN)

    def _described(self, numbering: Numbering) -> str:
        return some_of([f"{at} for {self._data.name_of(x)!r}" for x, at in numbering.items()])


def _key(name: str) -> str:
    return _SYNONYMS.get(plain_name(name), plain_name(name))


def _has_words(names: Mapping[int, str | None]) -> bool:
    return any(name and not _PLACEHOLDER.fullmatch(name) for name in names.values())


def _by_name(names: Mapping[int, str], labels: Mapping[int, str]) -> Numbering:
    """A name matches exactly, or else loosely."""
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for at, label in labels.items():
        exact.setdefault(label, []).append(at)
        loose.setdefault(_key(label), []).append(at)
    found: Numbering = {}
    for category, name in names.items():
        classes = exact.get(name) or loose.get(_key(name), [])
        if len(classes) > 1:
            raise InputError(
                f"{name!r} could be the model's class {' or '.join(map(str, classes))}: "
                "give --labels that tell them apart"
            )
        if classes and classes[0] in found.values():
            raise InputError(
                f"two of the data's classes are the model's {labels[classes[0]]!r}: "
                "make them one class"
            )
        if classes:
            found[category] = classes[0]
    return found


def _distinct(numberings: Sequence[Numbering]) -> list[Numbering]:
    return [x for at, x in enumerate(numberings) if x not in numberings[:at]]


def _right(numbering: Numbering, answers: Answers) -> int:
    return sum(answers[pair] for pair in numbering.items())


def _clearly_beats(a: Numbering, b: Numbering, answers: Answers) -> bool:
    """On the categories of `a` where the two differ."""
    differing = [category for category in a if a[category] != b[category]]
    won, lost = (_right({x: each[x] for x in differing}, answers) for each in (a, b))
    return won > lost and mcnemar(won, lost) < _BY_CHANCE


def _other_order(numbering: Numbering, answers: Answers, may_be_any_class: bool) -> Numbering:
    """The categories that mostly get another class of their own, if that explains many objects."""
    objects: Counter[int] = Counter()
    for (category, _), count in answers.items():
        objects[category] += count
    owners: dict[int, int] = {}  # of each class, the commonest category that mostly gets it
    for (category, answer), count in answers.most_common():
        if 2 * count > objects[category]:
            owners.setdefault(answer, category)
    moved = {x: answer for answer, x in owners.items() if answer != numbering[x]}
    # A poor model gives most objects one class, so the commonest category proves nothing alone.
    # Nor does a category's first answer, which fits some order whatever it is.
    telling = dict(list(moved.items())[0 if may_be_any_class else 1 :])
    repeats = answers - Counter(moved.items())
    is_common = 4 * _right(moved, answers) > answers.total()
    is_order = is_common and _clearly_beats(telling, numbering, repeats)
    return dict(sorted(moved.items())) if is_order else {}

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from qrt import InputError
from qrt.io.detection.annotations import Annotation, DetectionData, Picture
from qrt.predict.categories import Matching

GAPS = {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}
COCO_IDS = [at for at in range(1, 91) if at not in GAPS]


def settled(names, classes, answers=(), *, used=None, is_yolo=False, maps=lambda _: 0.3):
    """`classes` are the model's labels, or their number. A dict's answers are ten objects each."""
    objects = [Annotation(category, 0, 0, 1, 1) for category in used or names]
    data = DetectionData([Picture(Path("a.png"), objects)], names, is_yolo)
    classes = (None,) * classes if isinstance(classes, int) else classes
    counts = dict.fromkeys(answers.items(), 10) if isinstance(answers, dict) else answers
    return Matching(data, classes).settle(Counter(counts), maps)


@pytest.mark.parametrize(
    ("count", "expected"), [(80, [0, 11, 79]), (90, [0, 12, 89]), (91, [1, 13, 90])]
)
def test_cocos_classes_by_a_models_count(count, expected):
    names = {7: "person", 8: "stop_sign", 9: "toothbrush"}
    assert list(settled(names, count).values()) == expected
    answers = dict(zip([1, 13, 90], expected))
    assert settled(dict.fromkeys(COCO_IDS), count, answers, used=answers) == answers
    answers = dict(zip([0, 11, 79], expected))
    assert settled(dict.fromkeys(answers), count, answers, is_yolo=True) == answers


@pytest.mark.parametrize("count", [5, None])
def test_answers_choose_among_offsets(count):
    names = {1: "a", 3: "b"}
    for answers in {1: 1, 3: 3}, {1: 0, 3: 2}, {1: 0, 3: 1}:
        assert settled(names, count, answers) == answers
    with pytest.raises(InputError, match="do not show whether"):
        settled(names, count)


def test_another_order_is_refused_but_a_model_with_one_answer_is_scored():
    names = {1: "a", 2: "b", 3: "c"}
    assert settled(names, 3, {1: 2, 2: 2, 3: 2}) == {1: 0, 2: 1, 3: 2}
    with pytest.raises(InputError, match="it answers 1 for 'a', 0 for 'b'"):
        settled(names, 3, {1: 1, 2: 0, 3: 2})
    with pytest.raises(InputError, match="it answers 1 for '0'"):
        settled({0: None}, ("cat", "dog"), {0: 1}, is_yolo=True)


def test_figures_choose_where_there_are_too_few_answers():
    names = {1: "a", 2: "b"}
    assert settled(names, 3, maps=lambda x: 0.6 if x[1] == 1 else 0.1) == {1: 1, 2: 2}
    assert settled(names, 3, maps=lambda x: 0.01 if x[1] == 1 else 0) == {1: 0, 2: 1}


@pytest.mark.parametrize(("count", "objects"), [(2, 200), (3, 200), (80, 40), (80, 400)])
@pytest.mark.parametrize("bias", [0, 0.9])
def test_a_model_that_guesses_is_scored(count, objects, bias):
    rng, names = np.random.default_rng(0), dict.fromkeys(range(count))
    for _ in range(20):
        truths, guesses = rng.integers(count, size=(2, objects))
        truths[rng.random(objects) < bias / 2], guesses[rng.random(objects) < bias] = 0, 1
        answers = list(zip(truths.tolist(), guesses.tolist()))
        assert settled(names, count, answers, is_yolo=True) == {x: x for x in names}


def test_one_class_that_is_mistaken_for_another_is_scored():
    assert settled({1: "truck"}, 80, {1: 2}) == {1: 7}
    assert settled({1: "a", 2: "b"}, 2, {1: 1}, used=[1]) == {1: 0}


def test_names_are_matched_across_spellings():
    names = {1: "potted plant", 2: "couch"}
    assert settled(names, ("???", "sofa", "???", "pottedplant")) == {1: 3, 2: 1}
    assert settled(names, ("class0", "class1")) == {1: 0, 2: 1}
    assert settled({1: "7", 2: "3"}, ("3", "7")) == {1: 1, 2: 0}
    with pytest.raises(InputError, match="class 0 or 2"):
        settled(names, ("couch", "potted plant", "couch"))
    with pytest.raises(InputError, match="make them one class"):
        settled({1: "dog", 2: "Dog"}, ("dog",))

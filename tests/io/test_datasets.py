import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from qrt import InputError
from qrt.io.classes import class_numbers
from qrt.io.datasets import read_dataset
from qrt.io.examples import Dataset, Example

X = np.arange(6.0).reshape(3, 2)


@pytest.fixture
def listed(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.png").touch()

    def read(text, encoding="utf-8"):
        (tmp_path / "list.csv").write_bytes(text.encode(encoding))
        examples = read_dataset(tmp_path / "list.csv").examples
        return [(x.content.relative_to(tmp_path).as_posix(), x.label) for x in examples]

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "in/a.png,é\nb.png,7",
        'file,label\r\n"in/a.png", é\r\n\r\nb.png,7\r\n,\r\n',
        "My photos, 2024\n\nKlasse;Datei\né;in\\a.png\n7;b.png\n",
        ",path,kind\n0,in/a.png,é\n1,b.png,7",
        "in/a.png,12,é\nb.png,12,7",
        "name\tsize\tLabel\nin/a.png\t1\té\nb.png\t2\t7",
        "# a comment\nin/a.png é\nb.png 7",
    ],
)
def test_tables_as_people_save_them(listed, text, encoding):
    assert listed(text, encoding) == [("in/a.png", "é"), ("b.png", "7")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("in/a.png,1,2\nb.png,3,4", "could be column 2 or 3"),
        ("in/a.png,1\nb.png,2\nc.png", "line 3 has no label"),
        ("b.png,1", "none of its files, such as b.png"),
        ("1,2\n3,4", "a file's name"),
        ("in/a.png,", "no labels"),
        ("in/a.png,\nb.png,1\nc.png,2", "line 1 has no label"),
        ("file,split\nin/a.png,train\nb.png,test", "no labels"),
        ("file,label\nin/a.png,tabby, cat\nb.png,dog\nc.png,dog", "line 2 has 3 cells"),
        ("in/a.png,1\nb.png,#N/A", "line 2 has no label"),
        ("in/a.png,1\nb.png,2\nTotal,3", "line 3 has no file"),
        ("file,label,split\nin/a.png,1,train\nb.png,2,", "line 3: the split '' must be"),
    ],
)
def test_an_unclear_table_is_refused(listed, text, message):
    with pytest.raises(InputError, match=message):
        listed(text)


@pytest.mark.parametrize(
    ("arrays", "labels"),
    [
        ({"x": X, "y": [2, 0, 1]}, [2, 0, 1]),
        ({"labels": [[2.0], [0], [1]], "images": X}, [2, 0, 1]),
        ({"arr_0": X, "arr_1": np.eye(3)[[2, 0, 1]]}, [2, 0, 1]),
        ({"x_train": X[:1], "y_train": [0], "x_test": X, "y_test": [2, 0, 1]}, [2, 0, 1]),
        ({"x": X, "y": [b"c", b"a", b"b"]}, ["c", "a", "b"]),
        ({"x": X, "y": [2, 0, 1], "classes": ["a", "b", "c"]}, ["c", "a", "b"]),
    ],
)
def test_archives(tmp_path, arrays, labels):
    np.savez(tmp_path / "data.npz", **arrays)
    examples = read_dataset(tmp_path / "data.npz").examples
    assert [example.label for example in examples] == labels
    assert [row.tolist() for x in examples for row in x.content().arrays.values()] == X.tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": X, "b": X}, "the labels as y"),
        ({"x": X, "y": [0, 1]}, "it has 2 labels, but 'x' has shape"),
        ({"x": np.array([{}] * 3), "y": [0, 1, 2]}, "pickled objects"),
        ({"x": X, "y": [np.nan, 1, 2]}, "a finite number"),
    ],
)
def test_an_unclear_archive_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read_dataset(tmp_path / "data.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_is_read_a_sample_at_a_time(tmp_path, save):
    save(
        tmp_path / "data.npz", x=np.arange(64, dtype="u1").repeat(2**17).reshape(64, -1), y=[0] * 64
    )
    tracemalloc.start()
    examples = read_dataset(tmp_path / "data.npz").examples
    firsts = [x.content().arrays["x"][0] for x in [*examples, examples[3]]]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert firsts == [*range(64), 3] and peak < 2**21


def test_a_damaged_archive_is_refused_before_any_sample_is_used(tmp_path):
    np.savez(path := tmp_path / "data.npz", x=np.full((3, 2**13), 7, "u1"), y=[0, 1, 2])
    content = path.read_bytes()
    for damaged, message in [
        (content.replace(b"\7\7", b"\7\6", 1), "CRC"),
        (content[:-30], "cannot read"),
        (b"", "not a NumPy file"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=message):
            read_dataset(path)


def test_folders_and_what_they_leave_out(tmp_path):
    for name in ("cat/a.png", "cat/deep/b.png", "cat/c.doc", "dog/a.png", ".git/a.png", "x.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    dataset = read_dataset(tmp_path)
    assert [example.label for example in dataset.examples] == ["cat", "cat", "dog"]
    assert "1 .doc, 1 .png" in dataset.warnings[0]


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
def test_linked_folders_are_followed_unless_they_loop(tmp_path):
    touch(tmp_path, "data/cat/a.png more/b.png more/c.m4a")
    (tmp_path / "data/cat/more").symlink_to(tmp_path / "more")
    (tmp_path / "more/back").symlink_to(tmp_path / "data")
    assert [x.content.stem for x in read_dataset(tmp_path / "data").examples] == ["a", "b", "c"]


def numbers(classes, labels, count=3):
    dataset = Dataset(Path(), [Example("", label, Path()) for label in classes])
    found = class_numbers(dataset, dict(enumerate(labels)), count, [])
    return [found[label] for label in classes]


@pytest.mark.parametrize(
    ("classes", "labels", "expected"),
    [
        (["Tabby", "sea_lion"], ["sea lion", "x", "tabby, tabby cat"], [2, 0]),
        (["3", "1"], ["1", "2", "3"], [2, 0]),
        ([2, 1], ["1", "2", "3"], [1, 0]),
        ([2, 1], ["0", "2", "1"], [2, 1]),
        (["n01", "n01234567"], ["n01234567 cat", "n01"], [1, 0]),
        (["2", "0"], ["a", "b", "c"], [2, 0]),
        (["dog", "cat"], ["0 cat", "1 dog"], [1, 0]),
        (["b", "c", "a"], [], [1, 2, 0]),
    ],
)
def test_class_numbers(classes, labels, expected):
    assert numbers(classes, labels) == expected


@pytest.mark.parametrize(
    ("classes", "labels", "message"),
    [
        ([1, 2, 3], [], "go from 1 to 3, but the model's go from 0 to 2"),
        ([0, 1], ["background", "a", "b"], "add 1 to each"),
        (["a", "b"], [], "3 classes without names"),
        (["crane"], ["crane", "b", "crane"], "class 0 or 2"),
    ],
)
def test_classes_that_do_not_match(classes, labels, message):
    with pytest.raises(InputError, match=message):
        numbers(classes, labels)


def touch(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def stems(examples):
    return [(x.label, x.content.stem) for x in examples]


@pytest.mark.parametrize(
    "names",
    [
        "train/cat/a.png val/cat/b.png test/cat/c.png",
        "Training/cat/a.png Validation/cat/b.png Testing/cat/c.png notes/read.txt",
        "seg_train/seg_train/cat/a.png seg_valid/cat/b.png seg_test/seg_test/cat/c.png",
        "trainset/cat/a.png devset/cat/b.png testset/cat/c.png",
        "cat/train/a.png cat/valid/b.png cat/test/c.png",
    ],
)
def test_folders_of_splits(tmp_path, names):
    touch(tmp_path, names)
    training = read_dataset(tmp_path, "train")
    assert stems(training.examples) == [("cat", "a")]
    assert stems(training.validation) == [("cat", "b")]
    assert stems(read_dataset(tmp_path, "test").examples) == [("cat", "c")]
    assert {file.stem for file in training.files[1:]} == {"a", "b", "c"}


@pytest.mark.parametrize(
    "names",
    [
        "car/a.png train/b.png",
        "test/a.wav train/b.wav yes/c.wav",
        "invalid/x/a.png valid/x/b.png",
        "bullet_train/x/a.png test_tube/x/b.png",
    ],
)
def test_classes_that_are_named_like_splits(tmp_path, names):
    touch(tmp_path, names)
    assert read_dataset(tmp_path).classes == [name.split("/")[0] for name in names.split()]


def test_a_test_split_without_labels_gives_way_to_the_validation_split(tmp_path):
    touch(tmp_path, "train/cat/a.png val/cat/b.png test/c.png")
    assert stems(read_dataset(tmp_path).examples) == [("cat", "b")]


@pytest.mark.parametrize(
    ("names", "split", "message"),
    [
        ("val/cat/a.png test/cat/b.png", "train", "no labelled train split"),
        ("train/cat/a.png test/b.png", "test", "no labelled test split"),
        ("train/a.png test/b.png", "train", "its splits have no folder with the files of a class"),
        ("cat/train/a.png cat/test/b.png dog/c.png", "train", "'dog' has none"),
    ],
)
def test_a_missing_split_is_not_made_up_from_another(tmp_path, names, split, message):
    touch(tmp_path, names)
    with pytest.raises(InputError, match=message):
        read_dataset(tmp_path, split)


@pytest.mark.parametrize(
    "text",
    [
        "file,label,split\n{0},cat,train\n{1},cat,val\n{2},cat,test",
        "sep=;\nSet;Path;Class Name\nTraining;{0};cat\nValid;{1};cat\nPublicTest;{2};cat",
        "TRAIN,{0},cat\nVALIDATION,{1},cat\nTEST,{2},cat",
        "Source,all.csv\n\nfile,label,size\n{0},cat,1\n{1},cat,2\n{2},cat,3",
    ],
)
def test_a_table_of_splits(tmp_path, text):
    names = "train/a.png val/b.png test/c.png" if "size" in text else "a.png b.png c.png"
    touch(tmp_path, names)
    (tmp_path / "list.csv").write_text(text.format(*names.split()))
    dataset = read_dataset(tmp_path / "list.csv", "train")
    parts = dataset.examples, dataset.validation, read_dataset(tmp_path / "list.csv").examples
    assert list(map(stems, parts)) == [[("cat", "a")], [("cat", "b")], [("cat", "c")]]


@pytest.mark.parametrize(
    "text",
    [
        "path,label,is_valid\nb.png,dog,False\nin/a.png,cat,True",
        "path,label,split\nb.png,dog,train\nin/a.png,cat,val\nc.png,,test",
    ],
)
def test_a_table_without_test_labels_scores_its_validation_rows(listed, text):
    assert listed(text) == [("in/a.png", "cat")]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("cat/a.png dog/b.mp4", "only such as b.mp4"),
        (
            "train/images/a.png train/labels/a.txt val/images/b.png",
            "images and labels are no class",
        ),
    ],
)
def test_folders_that_are_no_classes_are_refused(tmp_path, names, message):
    touch(tmp_path, names)
    with pytest.raises(InputError, match=message):
        read_dataset(tmp_path, "train")


def test_spellings_of_one_label_are_one_class(listed):
    labels = ["dog", "Dog", "dog.", "dog", "a", "A", "7", "7.0"]
    found = listed("\n".join(f"in/a.png,{label}" for label in labels))
    assert [label for _, label in found] == [*["dog"] * 4, "a", "A", "7", "7"]


def test_other_splits_show_how_the_classes_are_numbered():
    def dataset(labels, others):
        examples, unused = ([Example("", x, Path()) for x in part] for part in (labels, others))
        return Dataset(Path(), examples, unused=unused)

    assert class_numbers(dataset("bc", "a"), {}, 3, []) == {"b": 1, "c": 2}
    with pytest.raises(InputError, match="subtract 1"):
        class_numbers(dataset([1, 2], [3]), {}, 3, [])


def test_an_archive_of_splits(tmp_path):
    labels = {"train": [0, 0, 1], "val": [1, 1, 0], "test": [1, 0, 1]}
    arrays = {f"{k}_{split}": v for split, y in labels.items() for k, v in (("x", X), ("y", y))}
    np.savez(tmp_path / "data.npz", **arrays)
    dataset = read_dataset(tmp_path / "data.npz", "train")
    parts = dataset.examples, dataset.validation, dataset.unused
    assert [[x.label for x in part] for part in parts] == list(labels.values())

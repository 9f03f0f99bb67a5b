"""Tables with a sample in each row, and what their labels are taken for."""

import numpy as np
import pytest

from qrt.errors import InputError
from qrt.graph.builder import activation
from qrt.io.datasets import read_dataset
from qrt.io.files import File
from qrt.io.inputs import read_sample
from qrt.io.samples import Port
from qrt.io.targets import Wanted

INPUT = activation("x", (1, 2))
FEATURES = [[1013.5, 0.25], [998.0, 0.5], [1020.25, 0.75], [1001.0, 0.125]]
NAMES = ["dry", "wet", "wet", "dry"]
RAIN = [0.5, 1.5, 2.25, 3.5]


def rows(pattern, labels=NAMES, header=""):
    cells = enumerate(zip(FEATURES, labels))
    lines = [pattern.format(a=a, b=b, y=y, n=n, m=7 * n % 5) for n, ((a, b), y) in cells]
    return "\n".join([header] * bool(header) + lines) + "\n"


@pytest.fixture
def read(tmp_path):
    def call(text, trained=(), **wanted):
        path = tmp_path / "data.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_dataset(path, "train", None, Wanted(**wanted), [Port(INPUT, columns=trained)])

    return call


def features(dataset):
    return [read_sample([Port(INPUT)], x.read()).arrays[0][0].tolist() for x in dataset.examples]


@pytest.mark.parametrize(
    "text",
    [
        rows("{a},{b},{y}", header="p,h,label"),
        rows("{a};{b};{y}", header="p;h;Weather").replace(".", ",").encode("utf-8-sig"),
        rows("{a}\t{b}\t{y}", header="p\th\tclass").encode("utf-16"),
        rows("{a},{b},{y}", header="t °C,h,label").encode("cp1252"),
        rows('"{a}","{b}","{y}"', header='"p","h","label"').replace(".", ",") + ",,\n,,\n\n",
        rows("{y},{a},{b}"),
        rows("{n},{a},{b},{y}"),
        rows("{m},{a},{b},{y}"),
        rows("{n},{a},{b},{y}", header=",p,h,label"),
        rows("{a},{m},{b},{y}", header="p,Sample ID,h,kind"),
        rows("2024-01-0{m},{a},{b},{y}", header="day,p,h,kind"),
        rows("170000{n}.5,{a},{b},{y}", header="timestamp,p,h,kind"),
        rows("{a},{b},{y}", header="x,y,activity"),
        rows("{y},{a},{b}", header="kind,p,h") + "Total,4032.75,1.625",
        rows("{a},{b},{y}", header="400,410,label"),
        rows("{a},{b},{y}", header="Station 7\n\np,h,label\nhPa,%,"),
    ],
)
def test_a_table_is_read_as_spreadsheets_save_it(read, text):
    dataset = read(text)
    assert features(dataset) == FEATURES
    assert [example.label for example in dataset.examples] == NAMES


@pytest.mark.parametrize("pattern", ["{y},{a},{b}", "{a},{b},{y}", "{n},{a},{b},{y}"])
def test_class_numbers_are_found_at_either_end(read, pattern):
    dataset = read(rows(pattern, [1, 0, 2, 1]))
    assert (dataset.task, features(dataset)) == ("classification", FEATURES)
    assert [example.label for example in dataset.examples] == ["1", "0", "2", "1"]


@pytest.mark.parametrize(
    ("text", "wanted", "message"),
    [
        (rows("{a},{b}", header="p,h"), {}, "it has no labels"),
        (rows("{a},{y}", header="p,label"), {}, "takes 2 values, but it has 1"),
        (rows("{n},{a},{y}", header="id,p,label"), {}, "takes 2 values, but it has 1"),
        (rows("{a},{b},{b},{y}", header="p,h,w,label"), {}, "takes 2 values, but it has 3"),
        (rows("{y},{a},{b}", [0, 1, 1, 0], "sex,p,h"), {}, "could be in column 'sex', 'h'"),
        (rows("{y},{a},{b}", RAIN, "Rain,p,h"), {}, "could be in column 'Rain', 'h'.*--target"),
        (rows("{a},{b},{y}", RAIN), {"task": "regression"}, "could be in column 1, 3"),
        (rows("{m},{a},{b},{y}", header="Price,p,h,City"), {}, "could be in column 'Price'"),
        (rows("{a},{b},{y}", [0, "NA", 1, 0], "p,h,label"), {}, "line 3 has no label"),
        (rows("{a},{b},{y}", ["dry", "NA", "wet", "dry"]), {}, "line 2 has no label"),
        (rows("{n} 250,{b},{y}", header="p,h,kind"), {}, "line 2, column 'p' has '0 250'"),
        (rows("{y},{a},{b},{y}"), {}, "could be column 1 or 4"),
        (rows("{a},{b},{y}", ["a", "", "a", "b"]), {}, "line 2 has no label"),
        (rows("{a},{b},{y}", [0.5, 1.5, "2.5 kg", 3], "p,h,y"), {"task": "regression"}, "2.5 kg"),
        (rows('{a},{b},"{y},500"', [1, 2, 3, 4], "p,h,y"), {}, "decimals or thousands"),
        (rows("{a},{b},{y}", header="p,h,k"), {"columns": ["z"]}, "--target z is none"),
        (rows("{a},{b},{y}é").encode("cp1252"), {}, "not UTF-8"),
    ],
)
def test_an_unclear_table_is_refused(read, text, wanted, message):
    with pytest.raises(InputError, match=message):
        read(text, **wanted)


@pytest.mark.parametrize("cell", ["", "NaN", "#N/A", "n.a."])
def test_a_row_with_a_gap_fails_alone(read, cell):
    first, second, *_ = read(rows("{a},{b},{y}").replace("998.0", cell)).examples
    assert first.read()
    with pytest.raises(InputError, match=r"data\.csv:2: column 1 (is empty|has)"):
        second.read()


def test_a_model_finds_the_columns_that_it_was_trained_on(read):
    columns = read(rows("{a},{b},{y}", header="p,h,label")).columns
    assert features(read(rows("{b},{y},9.5,{a}", header="H,label,wind,P"), columns)) == FEATURES
    with pytest.raises(InputError, match="no column 'h'"):
        read(rows("{a},{b},{y}", header="p,wind,label"), columns)
    text = rows("{y},{a},{b}", [0.5, 1.5, 2.5, 3.5])
    assert features(read(text, read(text, columns=["1"]).columns)) == FEATURES


def test_a_run_leaves_out_labels_but_does_not_guess_at_numbers(tmp_path):
    def run(text):
        file = File(tmp_path / "data.csv", text.encode())
        return read_sample([Port(INPUT)], [(0, file)]).arrays[0].tolist()

    assert run(rows("{n},{a},{b},{y}", [0.5, 1, 2, 3], "id,p,h,target")) == FEATURES
    assert run(rows("{a},{b},{y}", [0, 1, 1, 0])) == FEATURES
    with pytest.raises(InputError, match="its shape is"):
        run(rows("{a},{b},{y}", [0.5, 1, 2, 3]))
    with pytest.raises(InputError, match="could be in column 'Rain', 'h': head them 'target', and"):
        run(rows("{y},{a},{b}", RAIN, "Rain,p,h"))
    with pytest.raises(InputError, match=r"line 3, column 'p' is empty.*Likewise line 5"):
        run(rows("{a},{b},{y}", header="p,h,label").replace("998.0", "").replace("0.125", "NA"))


def labelled(labels, title="y"):
    return f"p,h,{title}\n" + "".join(f'{n}.5,0.5,"{label}"\n' for n, label in enumerate(labels))


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        ([0.5, 1, 2], "regression"),
        (range(1000, 1900, 9), "regression"),
        (["1.0", "2.0", "3.0"] * 2, "classification"),
        ([3, 7, 12] * 2, "classification"),
        ([*range(40)] * 2, "classification"),
        (["EU", "NA"] * 2, "classification"),
        (["TRUE", "FALSE"] * 2, "classification"),
        (["good", "very good", "bad", "very bad", "fair"], "classification"),
        (["Paris, France", "Lyon, France", "Bern"], "classification"),
        (["a;b", "b", ""], "multilabel"),
        (["a|b", "b|c"], "multilabel"),
        (["cat, dog", "cat", "dog"], "multilabel"),
        (["0 2", "0", "2"], "multilabel"),
        (["['a']", "[]", "['b']"], "multilabel"),
    ],
)
def test_the_labels_show_the_task(read, labels, task):
    assert read(labelled(labels)).task == task


def test_whole_numbers_are_never_taken_for_either_in_silence(read):
    ages = labelled([*range(18, 70)] * 4)
    with pytest.raises(InputError, match="classes or a quantity"):
        read(ages)
    assert read(ages, task="regression").examples[1].values == (19,)
    assert read(ages, outputs=1).task == "regression"
    assert read(ages, outputs=70).task == "classification"
    assert "--task regression" in read(labelled([3, 7, 12] * 2)).notes[0]
    assert "--task classification" in read(labelled(range(1000, 1900, 9))).notes[0]


def test_several_columns_of_whole_numbers_are_quantities_unless_one_has_classes(read):
    def table(last):
        return "p,h,u,v\n" + "".join(f"0.5,{n}.5,{9 * n},{last(n)}\n" for n in range(20))

    assert read(table(lambda n: 7 * n), ("p", "h")).targets == ["u", "v"]
    with pytest.raises(InputError, match="--target"):
        read(table(lambda n: n % 3), ("p", "h"))


def test_prices_with_a_currency_do_not_become_classes(read):
    with pytest.raises(InputError, match=r"'\$100', but a quantity is a plain number"):
        read(labelled(f"${price}" for price in range(100, 200, 5)))


@pytest.mark.parametrize(
    ("text", "task", "values"),
    [
        ("file,tags\na.png,cat;dog\nb.png,dog\n", "multilabel", [(1, 1), (0, 1)]),
        ("file,cat,dog\na.png,1,1\nb.png,0,0\n", "multilabel", [(1, 1), (0, 0)]),
        ("file,bus,car,train\na.png,1,0,1\nb.png,0,1,0\n", "multilabel", [(1, 0, 1), (0, 1, 0)]),
        ("file,cat,dog\na.png,1,0\nb.png,0,1\n", "classification", [(), ()]),
        ("file;age\na.png;3,5\nb.png;40\n", "regression", [(3.5,), (40,)]),
        ("id,file,x,y\n7,a.png,0.5,2\n3,b.png,1,3.5\n", "regression", [(0.5, 2), (1, 3.5)]),
    ],
)
def test_a_manifest_has_the_same_targets(read, tmp_path, text, task, values):
    (tmp_path / "a.png").touch()
    dataset = read(text)
    assert (dataset.task, [example.values for example in dataset.examples]) == (task, values)


@pytest.mark.parametrize(
    ("text", "task", "values"),
    [
        ("essay,grade\nso so,0.5\nvery good,2\n", "regression", [(0.5,), (2,)]),
        ("text,joy,anger\nso so,0.5,1\ngood,2,0.5\n", "regression", [(0.5, 1), (2, 0.5)]),
        ("text,rude,spam\nso so,1,1\nvery good,0,0\n", "multilabel", [(1, 1), (0, 0)]),
        (
            "text\ttags\nso so\ta;b\nbad\tb\n" + "good\t\n" * 4,
            "multilabel",
            [(1, 1), (0, 1), *[(0, 0)] * 4],
        ),
    ],
)
def test_a_table_of_texts_has_the_same_targets(tmp_path, text, task, values):
    (tmp_path / "data.csv").write_text(text)
    dataset = read_dataset(tmp_path / "data.csv", is_text=lambda _: True)
    assert (dataset.task, [example.values for example in dataset.examples]) == (task, values)


@pytest.mark.parametrize(
    ("y", "task"), [([0.5, 2], "regression"), ([[1, 1], [0, 1]], "multilabel")]
)
def test_an_archive_has_the_same_targets(tmp_path, y, task):
    np.savez(tmp_path / "data.npz", x=np.zeros((2, 2)), y=y)
    dataset = read_dataset(tmp_path / "data.npz")
    assert dataset.task == task
    np.testing.assert_array_equal([x.values for x in dataset.examples], np.reshape(y, (2, -1)))

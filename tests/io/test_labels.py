import pytest

from qrt import InputError
from qrt.io.labels import embedded_labels, fit_labels, read_labels

NAMES = {0: "café", 1: "dog, wild", 2: "7 up"}


@pytest.fixture
def read(tmp_path):
    def call(text, count, encoding="utf-8"):
        (tmp_path / "names.txt").write_bytes(text.encode(encoding))
        return fit_labels(read_labels(tmp_path / "names.txt"), count)

    return call


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "café\r\ndog, wild\r\n7 up\r\n\r\n",
        'cafe\u0301,\n"dog, wild",\n7 up,\n,\n',
        "café\n\ndog, wild\n\n7 up",
        "My classes\n\ncafé\ndog, wild\n7 up",
        "# from the kitchen\ncafé\ndog, wild\n7 up",
        "café\ndog, wild\n7 up\n\nand 255 is for pixels\nthat are left out.",
        'sep=,\nLabel\ncafé\n"dog, wild"\n7 up',
        "0 café\n1 dog, wild\n2 7 up",
        "Classes\n0  café\n1  dog, wild\n2  7 up",
        "1:dog, wild\n0: café\n2: 7 up",
        "0,café\n1,dog, wild\n2,7 up",
        "0. café\n1. dog, wild\n2. 7 up",
        "dog, wild 1\ncafé 0\n7 up 2",
        'index,mid,display_name\n0,/m/09,café\n1,/m/0y,"dog, wild"\n2,/m/0z,7 up',
        "id;class;count\r\n1;dog, wild;7\r\n0;café;9\r\n2;7 up;8\r\n;;\r\n",
        "Count\tClass Name\tID\n2\tdog, wild\t1.0\n1\tcafé\t0.0\n0\t7 up\t2.0",
        "Name;Drinks\nExported;2024\n\nNr;Klasse;Anzahl\n0;café;90\n1;dog, wild;70\n2;7 up;80",
        "sep=|\nname|label\n7 up|2\ncafé|0\ndog, wild|1",
        'name,count\ncafé,90\n"dog, wild",70\n7 up,80',
        'wnid,name\nn01,café\nn02,"dog, wild"\nn03,7 up',
        ',label\n0,café\n1,"dog, wild"\n2,7 up',
        ',0\n0,café\n1,"dog, wild"\n2,7 up',
        '"dog, wild",1\ncafé,0\n7 up,2',
        "café;dog, wild;7 up",
        '["café", "dog, wild", "7 up"]',
        '{"dog, wild": 1, "café": 0, "7 up": 2}',
        '{"0": ["n01", "café"], "1": ["n02", "dog, wild"], "2": ["n03", "7 up"]}',
        '{"size": 3, "id2label": {"0": "café", "1": "dog, wild", "2": "7 up"}}',
        '[{"id": 2, "name": "7 up"}, {"id": 0, "name": "café"}, {"id": 1, "name": "dog, wild"}]',
        "{0: 'café',\n 1: 'dog, wild',\n 2: '7 up'}",
        "CLASSES = (\n    'café',\n    'dog, wild',\n    '7 up',\n)\n",
        "nc: 3\nnames:\n  0: café\n  1: dog, wild  # rare\n  2: 7 up\n\ntrain: images",
        "names:\n- café\n- 'dog, wild'\n- 7 up\n",
        "names: ['café', 'dog, wild', 7 up]\nnc: 3\n",
        'names:\n- "caf\\xE9"\n- dog,\n  wild\n- 7 up\nnc: 3\n',
        "names: {0: café, 1: 'dog, wild', 2: 7 up}\n",
        'path: "C:\\Users"\nnames:  # all\n\t0: café\n\t1: dog, wild\n\t2: 7 up\n',
        "names:\n0: café\n1: dog, wild\n2: 7 up",
    ],
)
def test_label_files_as_people_and_programs_write_them(read, text, encoding):
    assert read(text, 3, encoding) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ["1 star", "2 stars", "3 stars"],
        ["0 fingers", "1 finger", "2 fingers"],
        ["20 km/h", "30 km/h", "stop"],
        ["1 dollar", "5 euros", "10 yen"],
        ["0 to 9", "10 to 19", "20 to 29"],
        ["7 up", "3 musketeers", "5 gum"],
        ["none", "1 dollar", "2 euros"],
        ["class 0", "class 1", "class 2"],
        ["4:3", "16:9", "1:1"],
        ["0°", "90°", "犬"],
        ["0", "1", "7"],
        ["#", "[PAD]", "# of"],
        ["[PAD]", "[UNK]", "{"],
        ["label", "name", "class"],
        ["n01440764 tench, Tinca tinca", "n01443537 goldfish", "n01484850 shark"],
        ["01440764 tench", "01443537 goldfish", "01484850 shark"],
        ["tench, Tinca tinca", "1, 2 or 3", "cat"],
    ],
)
def test_names_stay_whole(read, names):
    assert read("\n".join(names), 3) == dict(enumerate(names))


@pytest.mark.parametrize(
    ("text", "count", "labels"),
    [
        ("cat\n\ndog", 3, {0: "cat", 2: "dog"}),
        ("0  cat\n\n5  stop sign\n", 6, {0: "cat", 5: "stop sign"}),
        ("0 cat\n5 stop sign\n", 6, {0: "cat", 5: "stop sign"}),
        ("1 person\n2 bicycle\n4 bus", 5, {1: "person", 2: "bicycle", 4: "bus"}),
        ("ClassId,SignName\n1,stop\n2,yield", 3, {1: "stop", 2: "yield"}),
        ("Signs\n1: stop\n2: yield", 3, {1: "stop", 2: "yield"}),
        ('item {\n name: "/m/1"\n id: 1\n display_name: "cat"\n}\n', 2, {1: "cat"}),
    ],
)
def test_classes_without_a_name(read, text, count, labels):
    assert read(text, count) == labels


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\n", "no labels"),
        ("background\na\nb\nc", "has 4 names: remove .* 'background'"),
        ("a\nb\nc\nd\n\nand 255 is void", "has 4 names: remove the extra one"),
        ("class_name\na\nb", "has 2 names: add the missing one"),
        ("a\nb", "has 2 names: add the missing one"),
        ("1 cat\n2 dog\n3 cow", "numbered 1 to 3: .* number them from 0"),
        ("1,person\n2,bicycle\n4,bus", "numbered 1 to 4"),
        ("0 cat\n1 dog\n1 cow", "class 1 has two names"),
        ("0 cat\ndog\n2 cow", "line 2 has no class number"),
        ("O,cat\n1,dog\n2,cow", "line 1 could be a header, or class 0"),
        ("id,name\n,cat\n1,dog\n2,cow", "line 2 could be a header, or class 0"),
        ("dog;l\ncat;0\ncow;2", "line 1 could be a header, or class 1"),
        ("O: cat\n1: dog\n2: cow", "line 1 could be a header, or class 0"),
        ("id,name,count\n0,a,5\n1,b,6\nTotal,,11", "line 4: 'Total' is no class number"),
        ("0,/m/09,cat\n1,/m/0y,dog\n2,/m/0z,cow", "head it with 'name'"),
        ("id,name\n0,a\n1,b\n2,c, d", "line 4 has 3 cells"),
        ("a,b,name\n0,1,x\n1,0,y\n2,2,z", "could be column 1 or 2"),
        ("{0: 'a',\n1: 'b',\n2: 'c'", "is neither"),
        ("names:\n  0: a\n  1: b\n  1: c\n  2: d", "class 1 has two names"),
        ("names: [a, b, 'c]", "not YAML"),
        ("names:\n- a\n- b: big\n- c", "as YAML"),
        ('{"n01": "a", "n02": "b", "n03": "c"}', "as JSON"),
    ],
)
def test_labels_that_could_name_classes_wrongly_are_refused(read, text, message):
    with pytest.raises(InputError, match=f"names.txt.*{message}"):
        read(text, 3)


def test_names_in_yaml_stay_text(read):
    assert read("names: [no, 007, 'it''s']", 3) == {0: "no", 1: "007", 2: "it's"}


@pytest.mark.parametrize(
    ("name", "encoding"), [("é", "cp1252"), ("кот", "cp1251"), ("犬", "shift_jis")]
)
def test_a_legacy_encoding_is_not_guessed(read, name, encoding):
    with pytest.raises(InputError, match="line 2 is not UTF-8"):
        read(f"dog\n{name}", 2, encoding)


def test_numbered_letters_of_both_cases_are_not_units(read):
    assert read("0 a\n1 A\n2 s\n3 S", 4) == dict(enumerate("aAsS"))


def test_the_models_own_labels_count_lines():
    assert embedded_labels("x", b"1 dollar\n2 euros") == {0: "1 dollar", 1: "2 euros"}

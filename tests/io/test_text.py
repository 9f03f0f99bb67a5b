import numpy as np
import pytest

from qrt import InputError
from qrt.io.labels import parse_labels
from qrt.io.tables import parse_json, parse_table
from tests.kit import tensor


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2\n3,4e1",
        "1.5,-2\r\n\r\n3,40\r\n,\r\n",
        "1.5,-2\r3,40\r",
        'Größe; März 2024\n\n"a","b"\n"1.5", "-2",\n3, 40,\n',
        "sep=;\na;b\n1,5;-2\n3;40\n",
        "# a comment, with 3 words\n1.5\t-2\n3\t40\n",
        "  1.5   -2\n  3     40  # the end\n",
    ],
)
def test_tables_as_people_save_them(text, encoding):
    assert parse_table(text.encode(encoding)).tolist() == [[1.5, -2], [3, 40]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n", "no numbers"),
        ("1,2,3\n3\n4,5,6", "line 2 has 1 values, but line 1 has 3"),
        ("1,,2\n", "line 1, column 2: ''"),
        ("1,N/A\n2,3", "line 1, column 2: 'N/A'"),
        ("N/A,N/A\n2,3", "line 1, column 1: 'N/A'"),
        ("#DIV/0!,1\n2,3", "line 1, column 1: '#DIV/0!'"),
        ("x\n#DIV/0!\n2", "line 2, column 1: '#DIV/0!'"),
        ("x\n(1.5)\n2", r"line 2, column 1: '\(1.5\)'"),
        ("1,2\ntotal,3", "line 2, column 1: 'total'"),
        ("1,234;5", "line 1: the comma in '1,234' could mark decimals or thousands"),
        ("1,5;2.5", "could mark decimals or thousands"),
    ],
)
def test_a_table_that_is_unclear_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_table(text.encode())


@pytest.mark.parametrize(
    "text", ["[1,", "[[1], [2, 3]]", "[1, null]", '{"a": 1, "a": 2}', "[" * 9999]
)
def test_json_that_is_no_array_is_refused(text):
    with pytest.raises(InputError):
        parse_json(text.encode())


def test_json_by_name_and_with_strings(read):
    words = tensor((2,), "string", name="words")
    assert read("x.json", '{"words": ["a", "é"]}', words).arrays[0].tolist() == [b"a", "é".encode()]


@pytest.mark.parametrize(
    ("name", "text"), [("x.csv", "1,2"), ("x.csv", "1.0,2.0"), ("x.json", "[1,2]")]
)
def test_numbers_are_real_values_unless_said_to_be_stored(read, name, text):
    quantized = tensor((1, 2), "int8", 0.5, 10)
    assert read(name, text, quantized).arrays[0].tolist() == [[12, 14]]
    assert read(name, text, quantized, stored=True).arrays[0].tolist() == [[1, 2]]


def test_a_header_of_numbers_is_pointed_out(read):
    assert "if it is a header" in read("x.csv", "0,1,2\n7,8,9", tensor((1, 3))).warnings[0]
    assert not read("x.csv", "0,1,2", tensor((1, 3))).warnings


def test_a_large_identifier_keeps_its_digits(read):
    assert read("x.csv", f"{2**53 + 1}", tensor((1,), "int64")).arrays[0] == np.int64(2**53 + 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("café\r\ndog, wild\r\n\r\n", {0: "café", 1: "dog, wild"}),
        ("0°\n90°", {0: "0°", 1: "90°"}),
        ("€", {0: "€"}),
        ("cat\n\ndog", {0: "cat", 2: "dog"}),
        ("0  cat\n\n5  stop sign\n", {0: "cat", 5: "stop sign"}),
        ("1:cat\n0: dog", {0: "dog", 1: "cat"}),
        ("0,cat\n1\tdog", {0: "cat", 1: "dog"}),
        ("0\n1\n7", {0: "0", 1: "1", 2: "7"}),
        ("7 up\ncola", {0: "7 up", 1: "cola"}),
        ("20 km/h\n30 km/h\n50 km/h", {0: "20 km/h", 1: "30 km/h", 2: "50 km/h"}),
    ],
)
def test_labels(text, labels, encoding):
    assert parse_labels(text.encode(encoding)) == labels


@pytest.mark.parametrize("data", [b"\n\n", b"\x89PNG\0\0\0\x81\x8d", b"0 cat\n1 dog\n1 cow"])
def test_what_is_no_list_of_labels_is_refused(data):
    with pytest.raises(InputError):
        parse_labels(data)


@pytest.mark.parametrize(
    ("text", "shape", "expected", "warns"),
    [
        ("0,5\n1,25\n2,75", (1, 3), [[0.5, 1.25, 2.75]], False),
        ("0,5\n1,25\n2,75", (1, 2), [[0, 5], [1, 25], [2, 75]], False),
        ("0,5\n1,25", (1, -1), [[0, 5], [1, 25]], True),
        ("a,b\n0,5\n1,25", (1, -1), [[0, 5], [1, 25]], False),
        ("Wert\n0,5\n1,25", (1, -1), [[0.5, 1.25]], False),
        ("0,5\n1,05", (1, -1), [[0.5, 1.05]], False),
        ("\uff10\uff0e\uff15\n2", (1, -1), [[0.5, 2]], False),
        ("1\n2\n\n4", (1, -1), [[1, 2, 4]], True),
        ("1\n\n2\n\n4", (1, -1), [[1, 2, 4]], False),
        ("2\n-1,5", (1, -1), [[2, -1.5]], False),
    ],
)
def test_one_column_as_people_write_it(read, text, shape, expected, warns):
    sample = read("x.csv", text, tensor(tuple(map(abs, shape)), signature=shape))
    np.testing.assert_allclose(sample.arrays[0], expected, rtol=1e-6)
    assert bool(sample.warnings) == warns


@pytest.mark.parametrize(
    "text",
    [
        'index,mid,display_name\n0,/m/09,cat\n1,/m/0y,"dog, wild"\n',
        "id;name;count\r\n1;dog, wild;7\r\n0;cat;9\r\n",
        ',label\n0,cat\n1,"dog, wild"',
        '0,cat\n1,"dog, wild"',
        'cat\n"dog, wild"',
        '["cat", "dog, wild"]',
        '{\n "0": "cat",\n "1": "dog, wild"\n}',
        '{"dog, wild": 1, "cat": 0}',
        '{"0": ["n01", "cat"], "1": ["n02", "dog, wild"]}',
    ],
)
def test_labels_as_tables_and_json(text):
    assert parse_labels(text.encode()) == {0: "cat", 1: "dog, wild"}


def test_lines_that_only_look_like_json_or_a_table_are_names():
    for names in ["[PAD]", "[UNK]"], ["tench, Tinca tinca", "1, 2 or 3", "cat"]:
        assert parse_labels("\n".join(names).encode()) == dict(enumerate(names))
    with pytest.raises(InputError, match="as JSON"):
        parse_labels(b'{"id2label": {"0": "cat"}}')


@pytest.mark.parametrize(
    ("text", "encoding"), [("é", "cp1252"), ("кот", "cp1251"), ("犬", "shift_jis")]
)
def test_a_legacy_encoding_is_read_with_a_warning_that_names_the_assumption(text, encoding):
    warnings = []
    assert parse_labels(f"{text}\ndog".encode(encoding), warnings)[1] == "dog"
    assert len(warnings) == 1 and "Windows-1252" in warnings[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_needs_no_warning(encoding):
    warnings = []
    assert parse_labels("0°\n犬".encode(encoding), warnings) == {0: "0°", 1: "犬"}
    assert not warnings

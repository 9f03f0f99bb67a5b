import numpy as np
import pytest

from qrt import InputError
from qrt.io.numbers import parse_json, parse_table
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
        "Rate: 100,,\n,,\na,b,\nm,s,\n1.5,-2,\n3,40,\n",
        "```csv\n1.5,-2\n3,40\n```\n",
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
    ("text", "message"),
    [
        ("[1,", "not JSON"),
        ("[[1], [2, 3]]", "differ in length"),
        ("[1, null]", "no null"),
        ('{"a": 1, "a": 2}', "same key twice"),
        ("[" * 9999, "not JSON"),
    ],
    ids=range(5),
)
def test_json_that_is_no_array_is_refused(text, message):
    with pytest.raises(InputError, match=message):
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


@pytest.mark.parametrize(
    ("text", "shape", "expected"),
    [
        ("0,1,2", (1, 3), [[0, 1, 2]]),
        ("0,1,2\n3,4,5", (1, 3), [[0, 1, 2], [3, 4, 5]]),
        ("0,1,2\n7,8,9", (2, 3), [[0, 1, 2], [7, 8, 9]]),
        ("0,1\n7,8\n9,6", (2, 2), [[7, 8], [9, 6]]),
        ("0,1,2,3\n0.5,7.0,8.0,9.0", (1, 4), [[0.5, 7, 8, 9]]),
        (",0,1\n0,7,8\n1,9,6", (1, 2), [[7, 8], [9, 6]]),
        ("day,a,b\n2024-05-01,7,8\n2024-05-02,9,6", (1, 2), [[7, 8], [9, 6]]),
        (",a,b\n0,7,8\n1,9,6", (1, 2), [[7, 8], [9, 6]]),
    ],
)
def test_rows_and_columns_that_are_no_data(read, text, shape, expected):
    assert read("x.csv", text, tensor(shape)).arrays[0].tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1,2\n7,8,9", "could be data or pandas's header"),
        ("0,5\n1,25", "line 1: '0,5' could be one number or two"),
        ("1\n2\n\n4", "line 3 is blank"),
        ('x\n""\n2\n4', "line 2 is blank"),
        ('1\n""\n3', "line 2 is blank"),
        ('1\n2\n""\n', "line 3 is blank"),
        ("a,b,c\n1.5,2,\n3,4,", "the column 'c' has no values"),
    ],
)
def test_what_the_inputs_shape_does_not_settle_is_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read("x.csv", text, tensor((1, 1), signature=(1, -1)))


@pytest.mark.parametrize("header", ["", "weight\n"])
@pytest.mark.parametrize("first", ["about 1.5", "ca. 2", "1.5 kg", "<0.1", "~2", "l.5", "-", "TBD"])
def test_a_mistyped_first_value_is_no_title(read, header, first):
    text = f"{header}{first}\n2\n3\n4"
    with pytest.raises(InputError, match="could be a value or a title"):
        read("x.csv", text, tensor((1, 1), signature=(1, -1)))
    assert read("x.csv", text, tensor((1, 3))).arrays[0].tolist() == [[2, 3, 4]]


@pytest.mark.parametrize(
    "title", ["sensor 1", "ch1", "PM2.5", "Temp (25 C)", "2024 sales\n", "x\n---"]
)
def test_a_title_may_have_a_number(title):
    assert parse_table(f"{title}\n2\n3".encode()).tolist() == [[2], [3]]


def test_a_line_may_hold_a_whole_picture():
    assert parse_table(b",".join([b"255"] * 40_000)).shape == (1, 40_000)


def test_a_large_identifier_keeps_its_digits(read):
    assert read("x.csv", f"{2**53 + 1}", tensor((1,), "int64")).arrays[0] == np.int64(2**53 + 1)


@pytest.mark.parametrize(
    ("text", "shape", "expected"),
    [
        ("0,5\n1,25\n2,75", (1, 3), [[0.5, 1.25, 2.75]]),
        ("0,5\n1,25\n2,75", (1, 2), [[0, 5], [1, 25], [2, 75]]),
        ("a,b\n0,5\n1,25", (1, -1), [[0, 5], [1, 25]]),
        ("Wert\n0,5\n1,25", (1, -1), [[0.5, 1.25]]),
        ("0,5\n1,05", (1, -1), [[0.5, 1.05]]),
        ("\uff10\uff0e\uff15\n2", (1, -1), [[0.5, 2]]),
        ("1\n2\n\n4", (1, 3), [[1, 2, 4]]),
        ("1\n\n2\n\n4", (1, -1), [[1, 2, 4]]),
        ("2\n-1,5", (1, -1), [[2, -1.5]]),
    ],
)
def test_one_column_as_people_write_it(read, text, shape, expected):
    sample = read("x.csv", text, tensor(tuple(map(abs, shape)), signature=shape))
    np.testing.assert_allclose(sample.arrays[0], expected, rtol=1e-6)
    assert not sample.warnings

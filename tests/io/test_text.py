"""Files of text, and tables that hold it."""

import tracemalloc
from pathlib import Path

import pytest

from qrt.errors import InputError
from qrt.io.datasets import read_dataset
from qrt.io.files import File
from qrt.io.text_files import may_be_text, read_texts

ROWS = [('it is "good", very', "pos"), ("# 1 bad film", "neg"), ("café; a film", "pos")]
CSV = '"it is ""good"", very",pos\n# 1 bad film,neg\ncafé; a film,pos\n'
TABLES = {
    "plain.csv": CSV,
    "headed.csv": f"Reviews of May\n\nReview,Sentiment\n{CSV},\n",
    "declared.csv": f"sep=,\ntext,label\n{CSV}",
    "excel.csv": 'label;text\npos;"it is ""good"", very"\nneg;# 1 bad film\npos;"café; a film"\n',
    "pandas.csv": ",text,label\n" + "".join(f"{n},{x}\n" for n, x in enumerate(CSV.splitlines())),
    "tabs.txt": "".join(f"{label}\t{text}\n" for text, label in ROWS),
    "hub.jsonl": '{"text": "it is \\"good\\", very", "label": "pos"}\n'
    '{"label": "neg", "text": "# 1 bad film"}\n\n{"text": "caf\\u00e9; a film", "label": "pos"}',
}


def texts(content, name="a.txt"):
    data = content if isinstance(content, bytes) else content.encode()
    return [(line.number, line.text) for line in read_texts(File(Path(name), data))]


def labelled(path, split="test"):
    examples = read_dataset(path, split, lambda x: may_be_text(x) and x.is_file()).examples
    return [(example.content.text, example.label) for example in examples]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_as_editors_save_them(encoding, end):
    content = end.join(["a, b ", "", "# é\u2028one\x0cline", "", " ", ""]).encode(encoding)
    assert texts(content) == [(1, "a, b"), (2, ""), (3, "# é\u2028one\x0cline")]


def test_an_old_encoding_is_refused_with_its_line():
    with pytest.raises(InputError, match="line 5001 is not UTF-8"):
        texts(b"fine\n" * 5000 + "café\n".encode("cp1252"))


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_a_long_file_is_not_held_in_memory(tmp_path, name):
    (tmp_path / name).write_text(("a few words " * 40 + "\n") * 10_000)
    tracemalloc.start()
    count = sum(1 for _ in read_texts(File(tmp_path / name)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 10_000 and peak < 1_000_000


@pytest.mark.parametrize("name", TABLES)
def test_tables_of_texts_and_labels(tmp_path, name):
    (tmp_path / name).write_text(TABLES[name], "utf-8")
    assert labelled(tmp_path / name) == ROWS


def test_a_cell_may_hold_lines_and_a_tab_needs_no_quotes():
    assert texts('text,n\n"one\n\ntwo",1\nthree,2\n', "a.csv") == [(2, "one\n\ntwo"), (5, "three")]
    stray = 'sentence\tlabel\n"open\t0\n"shut" up\t1\n'
    assert texts(stray, "a.tsv") == [(2, '"open'), (3, '"shut" up')]


def test_the_end_of_a_sentence_is_not_taken_for_a_column():
    with pytest.raises(InputError, match="could end a text or be a part of it"):
        texts("a dog barks at me, loudly\nthe cat sleeps all day, mostly\n", "a.csv")


def test_a_header_of_unknown_words_stands_above_classes():
    rows = "ham,see you soon\nspam,win it now\n" * 2
    assert texts(f"v1,v2\n{rows}", "a.csv")[0] == (2, "see you soon")
    assert texts(rows, "a.csv")[0] == (1, "see you soon")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("text,label\ngood,1\nwell, good,1\nbad,0\n", "line 3 has 3 cells"),
        ("text\nwell, good\nwell, bad\n", "line 2 has 2 cells"),
        ('text,label\n"good,1\nbad,0\n', "line 2: .* check the quotes"),
        ("text,label\ngood,1\nbad,\nfine,1\n", "line 3 has no label"),
        ("s1,s2,label\nit is a film,it is so good,1\n", "column 1 or 2"),
        ("a good film\na bad film\n", "a text and its label"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, content, words):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=words):
        labelled(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("files", "data"),
    [
        ({"neg.txt": "bad\n\nworse\n", "pos.txt": "good", "README.txt": "about"}, ""),
        ({"neg/1.txt": "bad", "neg/2.txt": "worse", "pos/1.txt": "good", "urls.txt": "x"}, ""),
        ({"train/neg.txt": "bad\nworse", "train/pos.txt": "good", "test/pos.txt": "fine"}, ""),
        ({"a.txt": "bad\nworse", "b.txt": "good", "list.csv": "a.txt,neg\nb.txt,pos"}, "list.csv"),
        (
            {"a.csv": "text,label,split\nbad,neg,train\nworse,neg,train\ngood,pos,train\nx,,test"},
            "a.csv",
        ),
    ],
)
def test_each_line_of_a_class_is_an_example(tmp_path, files, data):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    assert labelled(tmp_path / data, "train") == [("bad", "neg"), ("worse", "neg"), ("good", "pos")]

"""Text as the input of a command."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest

import qrt as api
from qrt.format import load
from qrt.format.metadata import read_metadata
from qrt.format.writer import write_model
from qrt.format.writer.metadata import MetadataEditor
from qrt.tokenizing.files import read_tokenizer
from tests.kit import GraphBuilder, constant, one_operator, tensor, variable
from tests.kit.containers import litertlm_file, task_file
from tests.kit.language import sentencepiece_model
from tests.kit.text import (
    CLS,
    GOOD,
    NAMES,
    PAD,
    POSITIONS,
    SEP,
    UNK,
    VOCABULARY,
    echo,
    library_tokenizer,
    sentiment,
    with_metadata,
    with_own_vocabulary,
)

pytest.importorskip("tokenizers")

LINES = ["The Café is good.", "", "bad films, unheard of", "very " * 500 + "good"]
REVIEWS = [
    (f"{'the film is ' * (n % 2)}{'very ' * (n // 2)}{word}", label)
    for n in range(6)
    for word, label in (("bad", "neg"), ("good", "pos"))
]
GIVEN = "--tokenizer", "vocab.txt"
NAMELESS = "args_0", "args_1", "args_2"


@pytest.fixture(autouse=True)
def files(saved):
    saved(VOCABULARY, "vocab.txt")
    saved("\n".join(LINES).encode(), "lines.txt")
    saved("".join(f"{text},{label}\n" for text, label in REVIEWS).encode(), "reviews.csv")


@pytest.fixture
def fed(qrt):
    """For each line, the values of each of a model's outputs."""

    def run(model, *arguments):
        finished = qrt("run", model, *arguments, "--no-jit", "--json", "--values")
        assert finished.status == 0, finished.err
        records = map(json.loads, finished.out.splitlines())
        return [[np.ravel(x["values"]).tolist() for x in record["outputs"]] for record in records]

    return run


def expected(length=None, most=8):
    oracle = library_tokenizer()
    oracle.enable_truncation(most)
    oracle.enable_padding(length=length, pad_id=PAD)
    return [[x.ids, x.attention_mask, x.type_ids] for x in map(oracle.encode, LINES)]


@pytest.mark.parametrize(
    "names", [NAMES, NAMELESS, ("input_word_ids", "input_mask", "segment_ids")]
)
@pytest.mark.parametrize("type", ["int32", "int64"])
def test_inputs_are_those_of_the_library(fed, saved, names, type):
    library_tokenizer().save("tokenizer.json")
    model = saved(echo(8, names, type))
    for tokenizer in "tokenizer.json", "vocab.txt", ".":
        assert fed(model, "lines.txt", "--tokenizer", tokenizer) == expected(8)


def test_a_free_length_gets_no_padding_and_ends_with_the_positions(fed, saved):
    assert fed(saved(echo(None, NAMELESS)), "lines.txt", *GIVEN) == expected(most=POSITIONS)


def test_a_mask_of_the_padding_is_inverted(fed, saved):
    model = saved(echo(8, ("src", "src_key_padding_mask", "types")))
    masks = [mask for _, mask, _ in fed(model, "lines.txt", *GIVEN)]
    assert masks == [[1 - x for x in mask] for _, mask, _ in expected(8)]


def test_inputs_that_look_alike_are_not_guessed_at(qrt, fed, saved):
    graph = GraphBuilder()
    a, b, ids = (graph.input(tensor((1, 8), "int32", name=x)) for x in ("a", "b", "ids"))
    sums = [graph.operator("ADD", [x, a], [tensor((1, 8), "int32")]) for x in (ids, b)]
    model = saved(graph.model(*sums))
    assert "--zeros a" in qrt("run", model, "lines.txt", *GIVEN, "--no-jit").err
    assert fed(model, "lines.txt", *GIVEN, "--zeros", "a") == [x[:2] for x in expected(8)]


def test_a_model_s_own_tokenizer(fed, saved):
    content = library_tokenizer().to_str().encode()
    compressed = len(content).to_bytes(8, "little") + zlib.compress(content)
    for model in (
        with_own_vocabulary(echo(8, NAMELESS)),
        litertlm_file({"TF_LITE_TEXT_ENCODER": echo(), "HF_Tokenizer_Zlib": compressed}),
        task_file({"encoder.tflite": echo(), "tokenizer.json": content}),
    ):
        assert fed(saved(model), "lines.txt") == expected(8)
        assert fed(saved(model), "lines.txt", "lines.txt") == 2 * expected(8)  # as a job


def row_model(length):
    return one_operator("CAST", [tensor((1, length), "int32")], [tensor((1, length), "int32")])


def test_sentencepiece_frames_a_text_with_its_start_and_end(fed, saved):
    pieces = sentencepiece_model(pad_id=3)
    oracle = pytest.importorskip("sentencepiece").SentencePieceProcessor(model_proto=pieces)
    ids = oracle.encode("the cat", add_bos=True, add_eos=True)
    unit = {"options": (5, {"model": [{"name": "sp.model"}]})}
    described = with_metadata(row_model(9), {"sp.model": pieces}, input_process_units=[unit])
    bundle = task_file({"TF_LITE_EMBEDDER": row_model(9), "TOKENIZER_MODEL": pieces})
    for model, text in (described, b"The Cat"), (bundle, b"the cat"):
        assert fed(saved(model), saved(text, "a.txt")) == [[ids + [3] * (9 - len(ids))]]


def test_a_model_of_words_takes_text_and_still_takes_ids(fed, saved):
    options = {"delimiter": r"[^\w\']+", "vocabulary": [{"name": "words.txt"}]}
    words = {"words.txt": b"<PAD> 0\n<START> 1\n<UNKNOWN> 2\nisn't 7\ngood 4\n"}
    model = with_metadata(
        row_model(5), words, inputs=[{"process_units": [{"options": (6, options)}]}]
    )
    assert fed(saved(model), saved(b"It isn't... good!", "a.txt")) == [[[1, 2, 7, 4, 0]]]
    for ids in b"5 4 3 2 1\n", b"My ids\na,b,c,d,e\n5,4,3,2,1", b"# by hand\n5e0 4e0 3e0 2e0 1e0":
        assert fed(saved(model), saved(ids, "a.txt")) == [[[5, 4, 3, 2, 1]]]
    assert fed(saved(model), saved(b"good\nin 1984\n42", "a.txt"))[0] == [[1, 4, 0, 0, 0]]


def test_a_string_input_needs_no_tokenizer(fed, saved):
    shape = constant(np.int32([1]))
    model = one_operator("RESHAPE", [tensor((1,), "string"), shape], [tensor((1,), "string")])
    assert fed(saved(model), "lines.txt") == [[[line]] for line in LINES]


def test_a_marker_in_a_text_stays_text(fed, saved):
    library_tokenizer().save("tokenizer.json")
    ((ids, _, _),) = fed(saved(echo()), saved(b"[SEP] good", "a.txt"), "--tokenizer", ".")
    assert ids[:6] == [CLS, UNK, UNK, UNK, GOOD, SEP]


def test_each_line_starts_from_a_fresh_state(fed, saved):
    graph, one = GraphBuilder(), constant(np.ones((1, 4), np.float32))
    ids = graph.input(tensor((1, 4), name="ids"))
    operands = [ids, one, constant(np.float32([[1]])), constant(np.float32([0])), variable((1, 1))]
    model = graph.model(graph.operator("RNN", operands, [tensor((1, 1))]))
    found = fed(saved(model), saved(b"good\ngood", "a.txt"), *GIVEN)
    assert found == 2 * [[[CLS + GOOD + SEP + PAD]]]


def test_lines_become_rows_and_a_cut_is_told(qrt, saved):
    finished = qrt("run", saved(sentiment()), "lines.txt", *GIVEN, "-o", "rows.npy", "--json")
    rows = np.load("rows.npy")
    assert rows.shape == (4, 2) and rows[0, 1] > 0.9 and rows[2, 0] > 0.9
    assert (
        "1 of 4 texts is cut to the 8 tokens that the model takes, the first in line 4"
        in finished.err
    )
    assert finished.json["rows"] == 4
    assert "1  The Café is good." in qrt("run", "model.tflite", "lines.txt", *GIVEN).out


def test_a_job_is_not_resumed_with_another_tokenizer(qrt, saved):
    command = "run", saved(sentiment()), "lines.txt", "--no-jit", "-o", "all.jsonl", "--resume"
    assert qrt(*command, *GIVEN).status == 0
    assert "1 done earlier" in qrt(*command, *GIVEN).err
    other = saved(VOCABULARY + b"more\n", "other.txt")
    assert "no result of this model" in qrt(*command, "--tokenizer", other).err


@pytest.mark.parametrize(
    ("model", "arguments", "words"),
    [
        (echo, ["lines.txt"], "add --tokenizer"),
        (echo, ["empty.txt", *GIVEN], "has no text"),
        (echo, ["lines.txt", "--tokenizer", "large.txt"], "the tokenizer that it was trained with"),
        (echo, ["lines.txt", "--tokenizer", "reviews.csv"], "neither a tokenizer.json nor"),
        (echo, ["lines.txt", *GIVEN, "--draw", "vocab.txt"], "would be overwritten"),
        (lambda: echo(8, ("tokens", "mask", "kv_cache_k")), ["lines.txt", *GIVEN], "qrt generate"),
        (lambda: echo(1), ["lines.txt", *GIVEN], "too few tokens"),
        (
            lambda: one_operator("ABS", [tensor((4,))], [tensor((4,))]),
            ["lines.txt", *GIVEN],
            "token ids",
        ),
    ],
)
def test_mistakes(qrt, saved, model, arguments, words):
    saved(b"\n \n", "empty.txt")
    saved(b"".join(b"x%d\n" % n for n in range(99)) + VOCABULARY, "large.txt")
    finished = qrt("run", saved(model()), *arguments, "--no-jit")
    assert finished.status == 1 and words in finished.err


def test_quantize_and_eval(qrt, saved):
    model = saved(with_own_vocabulary(sentiment(12)))
    report = qrt("quantize", model, "reviews.csv", "-o", "q.tflite", "--no-jit", "--json").json
    assert report["calibrated_on"] + report["checked_on"] == len(REVIEWS)
    scores = qrt("eval", model, "q.tflite", "reviews.csv", "--no-jit", "--json").json["models"]
    assert [score["top1"]["correct"] for score in scores] == 2 * [len(REVIEWS)]
    assert qrt("compare", model, "q.tflite", "reviews.csv", "--no-jit", "--json").json["runs"] == 12


def test_quantize_from_python_leaves_out_empty_lines():
    report = api.quantize(sentiment(), "lines.txt", tokenizer="vocab.txt", activations="float")
    assert report.calibrated_on + report.checked_on == 3


def test_quantize_leaves_the_test_split_of_a_table_alone(saved):
    table = saved(b"text,label,split\ngood,1,train\nbad,0,train\nvery bad,0,test", "a.csv")
    report = api.quantize(sentiment(), table, tokenizer="vocab.txt", activations="float")
    assert report.calibrated_on + report.checked_on == 2


@pytest.mark.parametrize(("length", "trainable"), [(12, "head"), (None, "all")])
def test_train(qrt, saved, folder, length, trainable):
    (folder / "data").mkdir()
    for label, name in ("neg", "thumbs down"), ("pos", "applause"):
        texts = [text for text, own in REVIEWS[:6] if own == label]
        saved("\n".join(texts).encode(), f"data/{name}.txt")
    options = *GIVEN, "--trainable", trainable, "--learning-rate", 0.02, "--validation", 0
    assert qrt("train", saved(sentiment(length)), "data", "-o", "out.tflite", *options).status == 0
    found = qrt("run", "out.tflite", saved(b"a good film", "a.txt"), "--no-jit", "--json")
    assert found.json["predictions"][0]["classes"][0]["label"] == "applause"


def test_train_on_ratings(qrt, saved):
    lines = (f"{text},{4.5 if label == 'pos' else 1.5}\n" for text, label in REVIEWS)
    data = saved("".join(lines).encode(), "ratings.csv")
    options = *GIVEN, "--validation", 0, "--epochs", 60
    assert qrt("train", saved(sentiment(12)), data, "-o", "out.tflite", *options).status == 0
    assert qrt("eval", "out.tflite", data, "--no-jit", "--json").json["models"][0]["r2"] > 0.8


def test_a_tokenizer_stays_with_a_model_but_for_firmware():
    editor = MetadataEditor(load(sentiment()))
    editor.set_tokenizer(*read_tokenizer(Path("vocab.txt")).as_hub_file())
    model, carried = editor.finished()
    for name, expected in ("q.tflite", ["tokenizer.json"]), ("q.h", []):
        api.quantize(write_model(model, files=carried), "lines.txt", name, activations="float")
        assert list(read_metadata(load(name)).files) == expected

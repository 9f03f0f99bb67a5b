import io
import json
import re
import shutil
import struct
import zipfile

import numpy as np
import pytest

import qrt as api
from qrt.format import load
from qrt.format.files import find_model
from tests.kit import one_operator, tensor
from tests.kit.containers import externalized, litertlm_file, task_file
from tests.kit.quantizing import correlated, mlp
from tests.optimize.training.models import classifier, pictures

LARGE, SMALL = mlp(64, 64, 32), mlp(64, 32)
WEIGHTS_ONLY = "--activations", "float", "--no-jit"


def c_source(model):
    return f"char m[] = {{{', '.join(map(str, model))}}};".encode()


def test_a_job_takes_external_weights_along(qrt, saved, folder):
    model, weights = externalized((folder / "models/digits_int8.tflite").read_bytes())
    container = saved(litertlm_file({"TF_LITE_AUX": model, "TF_LITE_AUX.weights": weights}))
    pictures = "models/digits_sample.png", shutil.copy("models/digits_sample.png", "again.png")
    lines = qrt("run", container, *pictures, "--no-jit").out.splitlines()
    classes = [json.loads(line)["predictions"][0]["classes"][0]["index"] for line in lines]
    assert classes == [3, 3]


def test_the_path_that_a_bundle_suggests_works(qrt, saved, folder):
    model = (folder / "models/digits_int8.tflite").read_bytes()
    bundle = saved(task_file({"a.tflite": model, "b.tflite": model}), "two.task")
    refusal = qrt("inspect", bundle)
    assert refusal.status == 1 and "a.tflite, b.tflite" in refusal.err
    assert "CONV_2D" in qrt("inspect", refusal.err.split()[-1]).out


def test_either_model_of_a_pair_may_be_in_a_container(qrt, saved, folder):
    model = (folder / "models/digits_int8.tflite").read_bytes()
    saved(task_file({"a.tflite": model, "b.tflite": model}), "two.task")
    saved(c_source(model), "m.cc")
    for second in "two.task/b.tflite", "m.cc":
        pair = "models/digits_float32.tflite", second
        report = qrt("compare", *pair, "models/digits_sample.png", "--no-jit", "--json").json
        assert report["same_top_class"] == 1


def test_an_output_never_replaces_the_file_that_holds_the_model(qrt, saved, folder):
    model = (folder / "models/digits_int8.tflite").read_bytes()
    saved(c_source(model), "m.h")
    finished = qrt("run", "m.h/m", "models/digits_sample.png", "-o", "m.h")
    assert finished.status == 1 and "would be overwritten" in finished.err


def test_inspect_names_the_accelerator_that_a_file_was_compiled_for(qrt, saved):
    model = one_operator("edgetpu-custom-op", [tensor((1,))], [tensor((1,))])
    assert "compiled for an Edge TPU" in qrt("inspect", saved(model)).err


def is_quantized(path):
    return any(tensor.type == "int8" for tensor in load(path).graphs[0].tensors)


def test_litert_lm_reads_a_quantized_container_whole(qrt, saved, folder):
    builder = pytest.importorskip("litert_lm_builder.litertlm_builder")
    peek = pytest.importorskip("litert_lm_builder.litertlm_peek")
    decoder, weights = externalized(LARGE)
    kinds, made = builder.TfLiteModelType, builder.LitertLmFileBuilder()
    made.add_system_metadata(builder.Metadata("year", 2026, builder.DType.INT32))
    made.add_tflite_model(saved(decoder), kinds.PREFILL_DECODE, backend_constraint="cpu")
    made.add_tflite_weights(saved(weights, "weights"), kinds.PREFILL_DECODE)
    made.add_hf_tokenizer(saved(b"{}", "tokenizer.json"))
    made.add_generic_binary_data(saved(b"anything", "other"))
    made.add_tflite_model(saved(SMALL, "embedder.tflite"), kinds.EMBEDDER)
    with open("in.litertlm", "wb") as file:
        made.build(file)
    report = qrt("quantize", "in.litertlm", "-o", "out.litertlm", *WEIGHTS_ONLY, "--json").json

    def read(name):
        content, listing = (folder / name).read_bytes(), io.StringIO()
        peek.peek_litertlm_file(name, None, listing)
        system, *sections = re.split(r"Section \d+:", listing.getvalue())
        spans = [[*map(int, re.findall(r"Offset: +(\d+)", section))] for section in sections]
        assert all(begin % 16384 == 0 for begin, _ in spans)
        facts = [re.findall(r"(?:Key|Data Type):.*", part) for part in (system, *sections)]
        return facts, [content[begin:end] for begin, end in spans]

    (old_facts, old), (new_facts, new) = read("in.litertlm"), read("out.litertlm")
    (changed,) = set(new_facts[0]) - set(old_facts[0])
    assert "uuid" in changed and len(new_facts[0]) == len(old_facts[0])
    assert new_facts[1:] == [old_facts[1], *old_facts[3:]]  # The model holds its weights itself.
    assert new[1:3] == old[2:4] and is_quantized(new[0]) and is_quantized(new[3])
    assert report["bytes_after"] == (folder / "out.litertlm").stat().st_size


def test_each_float_model_of_a_bundle_is_quantized(qrt, saved, folder):
    done = (folder / "models/digits_int8.tflite").read_bytes()
    inner = task_file({"small.tflite": SMALL, "done.tflite": done})
    members = {"inner.task": inner, "large.tflite": mlp(64, 256, 32), "notes é.txt": b"text"}
    bundle = saved(task_file(members, zipfile.ZIP_DEFLATED), "in.task")
    finished = qrt("quantize", bundle, "-o", "out.task", *WEIGHTS_ONLY)
    assert "inner.task/done.tflite is copied as it is" in finished.err
    assert is_quantized("out.task/large.tflite")
    assert is_quantized("out.task/inner.task/small.tflite")
    assert load("out.task/inner.task/done.tflite").content == done
    content = (folder / "out.task").read_bytes()
    with zipfile.ZipFile("out.task") as archive:
        assert archive.namelist() == list(members) and archive.read("notes é.txt") == b"text"
        for member in archive.infolist():  # MediaPipe uses them in place
            lengths = struct.unpack_from("<HH", content, member.header_offset + 26)
            assert member.compress_type == zipfile.ZIP_STORED
            assert (member.header_offset + 30 + sum(lengths)) % 64 == 0


def test_a_chosen_model_changes_alone_and_keeps_its_float_ends(qrt, saved):
    saved(task_file({"a.tflite": LARGE, "b.tflite": SMALL}), "in.task")
    np.save("x.npy", correlated(40, 64))
    assert qrt("quantize", "in.task/b.tflite", "x.npy", "-o", "out.task", "--no-jit").status == 0
    assert load("out.task/a.tflite").content == LARGE and is_quantized("out.task/b.tflite")
    assert api.Executor("out.task/b.tflite").inputs[0].type == "float32"


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.tflite", b"TFL3"), ("a.circle", b"CIR0"), ("a.LITERTLM", b"RTLM"), ("a", b"RTLM")],
)
def test_the_name_decides_what_is_written(folder, name, start):
    source = litertlm_file({"TF_LITE_PREFILL_DECODE": SMALL, "SP_Tokenizer": b"pieces"})
    report = api.quantize(source, output=name, activations="float")
    assert report.content == (folder / name).read_bytes() and report.content[4:8] == start
    assert is_quantized(name)
    assert any("the model alone" in note for note in report.notes) == (start != b"RTLM")


@pytest.mark.parametrize("name", ["a.litertlm", "a.task", "a.zip", "a.onnx", "a.tflite.gz"])
def test_a_name_that_cannot_be_kept_to_is_refused_before_any_work(qrt, saved, folder, name):
    np.savez("data.npz", *pictures(12))
    for command in "quantize", "train":
        finished = qrt(command, saved(classifier("float32")), "data.npz", "-o", name)
        assert finished.status == 1 and "ame it .tflite" in finished.err
        assert not list(folder.glob("a.*"))


def test_a_trained_model_stays_in_its_container(qrt, saved):
    source = task_file({"net.tflite": classifier("float32"), "METADATA": b"kept"})
    np.savez("data.npz", *pictures(12))
    qrt("train", saved(source, "in.task"), "data.npz", "-o", "command.task", "--epochs", 1)
    api.Trainer(source, labels=["a", "b"]).save("python.task")
    for name in "command.task", "python.task":
        file = find_model(name)
        assert file.name == "net.tflite" and file.parts["METADATA"] == b"kept"
        assert file.content != classifier("float32")

import zipfile

import numpy as np
import pytest

import qrt
from qrt.format import file_of, load
from tests.kit import constant, one_operator, tensor
from tests.kit.containers import externalized, litertlm_file, task_file


def adding(number):
    return one_operator("ADD", [tensor((2,)), constant([float(number)] * 2)], [tensor((2,))])


def added(source):
    return qrt.Executor(source, jit=False).run(np.zeros(2, np.float32))[0][0]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="bundle"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return save


@pytest.mark.parametrize("pack", [litertlm_file, task_file])
def test_a_language_models_decoder_is_the_default_and_stays_mapped(pack, saved, monkeypatch):
    monkeypatch.setattr("qrt.format.snapshots.MAPPED_FROM", 0)
    path = saved(pack({"TF_LITE_EMBEDDER": adding(1), "TF_LITE_PREFILL_DECODE": adding(2)}))
    assert added(path) == added(path.read_bytes()) == 2
    assert added(path / "TF_LITE_EMBEDDER") == added(path / "tf_lite_embedder") == 1
    assert type(load(path).content.obj).__name__ == "FileMapping"


def test_sections_that_the_formats_own_builder_wrote(saved):
    builder = pytest.importorskip("litert_lm_builder")
    model, weights = externalized(adding(3))
    writer, role = builder.LitertLmFileBuilder(), builder.TfLiteModelType
    writer.add_tflite_model(str(saved(adding(1), "a.tflite")), role.EMBEDDER)
    writer.add_tflite_model(str(saved(model, "b.tflite")), role.PREFILL_DECODE)
    writer.add_tflite_weights(str(saved(weights, "b.bin")), role.PREFILL_DECODE)
    path = saved(b"")
    with path.open("wb") as file:
        writer.build(file)
    assert (added(path), added(path / "tf_lite_embedder")) == (3, 1)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_bundle_of_several_says_how_to_choose(method, saved):
    inner = task_file({"a.tflite": adding(1), "b.tflite": adding(2)}, method)
    path = saved(task_file({"hand.task": inner, "c.tflite": adding(3)}, method))
    with pytest.raises(qrt.InputError, match=r"hand.task, c.tflite. Choose.*bundle/hand.task$"):
        load(path)
    with pytest.raises(qrt.InputError, match=r"a.tflite, b.tflite.*bundle/hand.task/a.tflite$"):
        load(path / "hand.task")
    with pytest.raises(qrt.InputError, match=r"no d.tflite, but holds hand.task, c.tflite"):
        load(path / "d.tflite")
    with pytest.raises(qrt.ModelError, match="cannot hold more"):
        load(path / "c.tflite/more")
    assert (added(path / "hand.task/b.tflite"), added(path / "c.tflite")) == (2, 3)


def test_a_bundle_of_one_needs_no_choice():
    assert added(task_file({"a.tflite": adding(1), "__MACOSX/._a.tflite": b"x"})) == 1


def test_bundles_nest_only_so_deep():
    content = adding(1)
    for _ in range(5):
        content = task_file({"inner.task": content})
    with pytest.raises(qrt.ModelError, match="containers within containers"):
        load(content)


def test_each_model_has_its_own_weight_section(saved):
    (model, ones), (_, twos) = externalized(adding(1)), externalized(adding(2))
    sections = {"TF_LITE_EMBEDDER": model, "TF_LITE_EMBEDDER.weights": ones}
    sections |= {"TF_LITE_PREFILL_DECODE": model, "TF_LITE_PREFILL_DECODE.weights": twos}
    path = saved(litertlm_file(sections))
    embedder = load(path / "TF_LITE_EMBEDDER")
    assert (added(embedder), added(file_of(embedder)), added(path)) == (1, 1, 2)
    mapped = np.frombuffer(embedder.content.obj, np.uint8)
    assert np.shares_memory(embedder.graphs[0].tensors[1].data, mapped)


def test_weights_in_a_file_beside_the_model(saved):
    model, weights = externalized(adding(4), "weights.bin")
    path = saved(model, "model.tflite")
    with pytest.raises(qrt.ModelError, match=r"lacks its weights 'weights.bin'"):
        load(path)
    with pytest.raises(qrt.ModelError, match=r"'weights.bin', which is not with it"):
        load(model)
    saved(weights, "weights.bin")
    assert added(path) == added(file_of(load(path))) == 4


def test_weights_outside_the_models_folder_are_refused(saved, tmp_path):
    (tmp_path / "inner").mkdir()
    model, weights = externalized(adding(4), "../weights.bin")
    saved(weights, "weights.bin")
    with pytest.raises(qrt.ModelError, match="leads out of the model's folder"):
        load(saved(model, "inner/model.tflite"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offset": 2**63}, "cut short"),
        ({"length": 4}, "need 8 bytes"),
        ({"id": 1}, "does not say which"),
        ({"packing": "tiled"}, "packing 'tiled'"),
    ],
)
def test_bad_external_buffers(change, message):
    model, weights = externalized(adding(1), **change)
    with pytest.raises(qrt.Error, match=message):
        load(litertlm_file({"TF_LITE_AUX": model, "TF_LITE_AUX.weights": weights}))


def test_a_newer_litertlm_is_refused():
    with pytest.raises(qrt.UnsupportedError, match="version 2"):
        load(litertlm_file({"TF_LITE_AUX": adding(1)}, major=2))


@pytest.mark.parametrize("pack", [litertlm_file, task_file])
def test_a_damaged_container_raises_only_qrts_errors(pack):
    content = pack({"TF_LITE_PREFILL_DECODE": adding(1)})
    places = [*range(200), *range(len(content) - 100, len(content))]
    refused = 0
    for at in places:
        for damaged in content[:at], content[:at] + b"\xff" + content[at + 1 :]:
            try:
                load(damaged)
            except qrt.Error:
                refused += 1
    assert refused > 200


def c_array(content, name="g_model", literal="0x{:02x}".format):
    rows = (", ".join(map(literal, content[at : at + 12])) for at in range(0, len(content), 12))
    return f"unsigned char {name}[] = {{\n  " + ",\n  ".join(rows) + "\n};\n"


SOURCES = {
    "xxd": c_array(adding(5)) + "unsigned int g_model_len = 12;\n",
    "decimal": c_array(adding(5), literal=str),
    "signed": c_array(adding(5), literal=lambda byte: str(byte - 256 * (byte > 127))),
    "octal": c_array(adding(5), literal="0{:o}u".format),
    "comments": '/* © a[] = {1} */\n#include "m.h"\nalignas(8) const '
    + c_array(adding(5), literal="/* 1, */ {}".format).replace("\n}", ", // }\n}"),
    "attributes": c_array(adding(5)).replace("[]", "[N] __attribute__((aligned(16)))"),
    "a section": c_array(adding(5)).replace("[]", '[] __attribute__((section(".a=b")))'),
    "C++ attributes": c_array(adding(5)).replace("[]", " [[gnu::aligned(8)]] []"),
    "no equals sign": c_array(adding(5)).replace(" = ", ""),
    "std::array": c_array(adding(5))
    .replace("unsigned char g_model[] = {", "std::array<uint8_t, N> g_model = {{")
    .replace("\n}", "}}"),
    "xxd of a pipe": c_array(adding(5)).partition("{")[2].partition("}")[0],
    "other arrays": "float x[2] = {0.5f, 1};\n" + c_array(b"an input", "y") + c_array(adding(5)),
}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_a_c_array(source, encoding):
    assert bytes(load(source.replace("\n", "\r\n").encode(encoding)).content) == adding(5)


def test_one_of_several_c_arrays(saved):
    path = saved((c_array(adding(1), "small") + c_array(adding(2), "large")).encode(), "m.cc")
    with pytest.raises(qrt.InputError, match="small, large"):
        load(path)
    assert added(path / "large") == 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (c_array(b"not a model at all"), "none of its arrays"),
        ("extern const unsigned char g_model[];", "the file that has the values"),
        (c_array(adding(1))[:300], "does not end"),
        (c_array(adding(1)).replace("\n}", ", 256}"), "'256', which is no byte"),
    ],
    ids=range(4),
)
def test_bad_c_arrays(source, message):
    with pytest.raises(qrt.ModelError, match=message):
        load(source.encode())

import zipfile

import pytest

import qrt
from qrt.format import load
from qrt.format.metadata import (
    BUFFER_NAME,
    IDENTIFIER,
    SCHEMA,
    Preprocessing,
    TensorMetadata,
    read_metadata,
    root_record,
)
from qrt.format.writer import metadata as metadata_writer
from tests.kit import model_of, one_operator, tensor, write_flatbuffer

GRAPH = load(one_operator("ADD", [tensor((2,))] * 2, [tensor((2,))])).graphs[0]


def described(inputs=(), outputs=(), **fields):
    record = {"subgraphs": [{"inputs": inputs, "outputs": outputs}], **fields}
    content = write_flatbuffer(SCHEMA, "Model", record, IDENTIFIER)
    return model_of(GRAPH, metadata={BUFFER_NAME: content})


def normalized(mean, std):
    return {"process_units": [{}, {"options": (1, {"mean": mean, "std": std})}]}


def test_a_model_without_metadata():
    metadata = read_metadata(load(model_of(GRAPH)))
    assert metadata.inputs == (TensorMetadata(),) * 2
    assert (metadata.name, dict(metadata.files)) == ("", {})


def test_inputs():
    image = {"name": "image", "content": {"properties": (2, {"color_space": 1})}}
    sound = {"content": {"properties": (4, {"sample_rate": 16000})}}
    metadata = read_metadata(load(described([image | normalized([1], [2]), sound], name="Net")))
    assert metadata.name == "Net"
    assert metadata.inputs == (
        TensorMetadata(name="image", mean=(1,), std=(2,), color_space="RGB"),
        TensorMetadata(sample_rate=16000),
    )


def test_a_new_normalization_keeps_what_qrt_has_no_use_for():
    group, custom = {"name": "g", "tensor_names": ("a", "ü")}, {"name": "c", "data": b"\1\2"}
    subgraph = {
        "inputs": [{"dimension_names": ["x"]}],
        "output_groups": [group],
        "custom": [custom],
    }
    content = write_flatbuffer(SCHEMA, "Model", {"subgraphs": [subgraph]}, IDENTIFIER)
    source = load(model_of(GRAPH, metadata={BUFFER_NAME: content}))
    model, _ = metadata_writer.with_preprocessing(source, {0: Preprocessing((1,), (2,))})
    (kept,) = root_record(model)["subgraphs"]
    assert (list(kept["output_groups"]), list(kept["custom"])) == ([group], [custom])
    assert kept["inputs"][0]["dimension_names"] == ("x",)
    assert read_metadata(model).inputs[0].std == (2,)


def test_labels_zipped_onto_the_model(tmp_path):
    files = [{"name": "about.txt", "type": 1}, {"name": "labels.txt", "type": 2}]
    path = tmp_path / "model.tflite"
    path.write_bytes(described(outputs=[{"files": files}]))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", b"cat\ndog\n")
    metadata = read_metadata(load(path))
    assert metadata.outputs[0].label_files == ("labels.txt",)
    assert dict(metadata.files) == {"labels.txt": b"cat\ndog\n"}
    damaged = read_metadata(load(path.read_bytes().replace(b"dog", b"fox")))
    with pytest.raises(qrt.ModelError, match=r"cannot unpack 'labels\.txt'"):
        damaged.files["labels.txt"]


@pytest.mark.parametrize(
    "content",
    [
        described([normalized([0], [0])]),
        described([normalized([0, 0], [1, 1, 1])]),
        model_of(GRAPH, metadata={BUFFER_NAME: b"{}"}),
        model_of(GRAPH, metadata={BUFFER_NAME: b"\xff\0\0\0M001"}),
    ],
    ids=range(4),
)
def test_damaged_metadata_does_not_stop_the_model_from_loading(content):
    model = load(content)
    with pytest.raises(qrt.ModelError, match="TFLITE_METADATA cannot be read"):
        read_metadata(model)

"""What is written, as the format's generated code and the real peers read it."""

import io
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from qrt.format import load, writer
from qrt.format.schema import TFLITE
from qrt.format.writer import model_record, write_flatbuffer, write_model
from qrt.format.writer.versions import needed_version
from qrt.graph import Model, Signature
from qrt.graph import builder as building
from tests.kit import (
    GraphBuilder,
    blockwise,
    constant,
    model_of,
    one_operator,
    run_peer,
    sparse,
    tensor,
)

DEMO = Path(__file__).parents[2] / "models" / "digits_int8.tflite"
X = tensor((2, 3))


def generated(content):
    """The whole file as plain data, read by code that qrt does not share."""

    def plain(value):
        if isinstance(value, (list, np.ndarray)):
            return [plain(item) for item in value]
        if hasattr(value, "__dict__"):
            return {key: plain(item) for key, item in vars(value).items()}
        return value

    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    return plain(schema.ModelT.InitFromPackedBuf(content))


def test_fields_that_no_kernel_reads_survive():
    graph = GraphBuilder()
    scratch = graph.add(tensor((9,), "uint8"))
    weights = blockwise(np.ones((2, 8)), [1, 2, 3, 4], 4)
    y = graph.operator("Mine", [X, scratch, weights, sparse(constant(np.eye(4)))], [X], size=7)
    z = graph.operator("NEG", [graph.operator("ADD", [y, y], [X])], [X])
    record = model_record(load(model_of(graph.build(z), signatures={"go": 0})))
    main = record["subgraphs"][0]
    main["debug_metadata_index"] = 2
    main["tensors"][0].update(has_rank=False, variant_tensors=[{"shape": (3,), "type": "INT8"}])
    main["tensors"][1]["quantization"] = {"min": [-1], "max": [2], "details": (1, {"custom": b"a"})}
    main["operators"][0].update(debug_metadata_index=0, mutating_variable_inputs=[True, False])
    main["operators"][0]["inputs"][1] = scratch
    main["operators"][1]["builtin_options"] = None
    main["operators"][2]["builtin_options"] = 42, {}  # NegOptions, which has no fields
    record["operator_codes"][1]["version"] = 4
    content = write_flatbuffer(TFLITE.schema, "Model", record, TFLITE.identifier)
    assert generated(write_model(load(content))) == generated(content)


@pytest.mark.parametrize("source_has_ranks", [False, True])
def test_tensors_that_a_rewrite_adds_state_their_rank_as_the_others_do(source_has_ranks):
    graph = GraphBuilder()
    x = graph.input(replace(X, annotations={"has_rank": source_has_ranks}))
    (written,) = load(write_model(Model((graph.build(graph.operator("NEG", [x], [X])),)))).graphs
    assert {x.annotations.get("has_rank", True) for x in written.tensors} == {source_has_ranks}


def test_labels_and_metadata_survive():
    model = load(DEMO)
    content = write_model(model)
    with zipfile.ZipFile(io.BytesIO(content)) as ours, zipfile.ZipFile(DEMO) as theirs:
        assert ours.read("digits_labels.txt") == theirs.read("digits_labels.txt")
    assert load(content).metadata == model.metadata
    assert write_model(load(content)) == content
    x = np.arange(-32, 32, dtype=np.int8).reshape(1, 8, 8, 1)
    np.testing.assert_array_equal(run_peer(content, x), run_peer(DEMO.read_bytes(), x))


@pytest.mark.parametrize("room", [2**20, 10])
def test_buffers_are_aligned_shared_and_inside_if_they_fit(room, monkeypatch):
    monkeypatch.setattr(writer, "MAX_INLINE_BYTES", room)
    odd, shared = constant(np.int8([91, 92, 93])), constant(np.float32([1.25, 2.5, 7]))
    model = load(GraphBuilder().model(odd, shared, shared, odd))
    content = write_model(model)
    for item in (odd, shared):
        assert content.count(item.data.tobytes()) == 1
        assert content.index(item.data.tobytes()) % 16 == 0
    assert bool(generated(content)["buffers"][1]["offset"]) == (room == 10)
    assert load(content).graphs[0].tensors[2].data.tolist() == [1.25, 2.5, 7]


@pytest.mark.parametrize(
    ("name", "types", "options", "version"),
    [
        ("CONV_2D", "float32 float32 float32", {}, 1),
        ("CONV_2D", "int8 int8 int8", {}, 3),
        ("CONV_2D", "int16 int8 int16", {}, 4),
        ("CONV_2D", "int8 int4 int8", {}, 7),
        ("CONV_2D", "float32 int8 float32", {}, 2),
        ("DEPTHWISE_CONV_2D", "float32 float32 float32", {"dilation_h_factor": 2}, 2),
        ("FULLY_CONNECTED", "int8 int8 int8", {}, 4),
        ("FULLY_CONNECTED", "int8 int8 int8", {"keep_num_dims": True}, 5),
        ("FULLY_CONNECTED", "float32 int8 float32", {"asymmetric_quantize_inputs": True}, 9),
        ("FULLY_CONNECTED", "int16 int4 int16", {}, 13),
    ],
)
def test_a_new_operator_declares_the_version_that_it_needs(name, types, options, version):
    x, w, y = (tensor((2, 2), t, None if t == "float32" else 0.5) for t in types.split())
    graph = load(one_operator(name, [x, w, None], [y], **options)).graphs[0]
    assert needed_version(graph.operators[0], graph.tensors) == version
    operators = (replace(graph.operators[0], version=None),)
    written = load(write_model(Model((replace(graph, operators=operators),))))
    assert written.graphs[0].operators[0].version == version


def test_a_rewritten_graph_keeps_its_signature():
    graph = GraphBuilder()
    graph.add(constant([5.0]))
    y = graph.operator("ABS", [X], [X])
    metadata = {"min_runtime_version": b"1.5.0", "note": b"kept"}
    model = load(model_of(graph.build(y), signatures={"go": 0}, metadata=metadata))

    rewrite = building.GraphBuilder.rewriting(model.graphs[0])
    z = rewrite.operator("NEG", rewrite.inputs, [building.activation("z", (2, 3))])
    rewritten = building.without_unused_tensors(rewrite.build(z))
    content = write_model(building.with_graph(model, 0, rewritten))

    assert [item.name for item in rewritten.tensors] == ["t1", "z"]
    assert vars(load(content).signatures["go"]) == vars(Signature(0, {"t1": 0}, {"t2": 1}))
    assert list(load(content).metadata) == ["note"]
    assert run_peer(content, np.ones((2, 3), "f"))[0].tolist() == [[-1] * 3] * 2

"""Well-formed files, held against the format's generated code and the real peers."""

import importlib
import re
from dataclasses import replace

import numpy as np
import pytest

from qrt.format import load
from qrt.format.operator_table import CIRCLE_BUILTINS
from qrt.format.schema import CIRCLE, DTYPES, OPTIONS_OF, TFLITE
from qrt.format.writer import model_record
from qrt.graph import OMITTED, Signature, Sparsity
from tests.format.trailing import with_trailing_buffers
from tests.kit import (
    GraphBuilder,
    blockwise,
    constant,
    litert_only,
    model_of,
    one_operator,
    peer_interpreter,
    random_array,
    run_peer,
    sparse,
    tensor,
    variable,
    write_flatbuffer,
)

X = tensor((2, 3))


def first_operator(model):
    return load(model).graphs[0].operators[0]


def reloaded(item):
    graph = GraphBuilder()
    return load(graph.model(item)).graphs[0].tensors[0]


def generated_model(name, content):
    if name in CIRCLE_BUILTINS.values():
        pytest.importorskip("circle_schema")
        module = importlib.import_module("circle_schema.v0_10.circle.Model")
    else:
        module = pytest.importorskip("ai_edge_litert.schema_py_generated")
    return module.ModelT.InitFromPackedBuf(content)


def distinct_value(field):
    """Not the default, and not that of a neighbour. Returns it as qrt has it, and as stored."""
    if field.kind in ("string", "bytes"):
        text = f"text{field.slot}"
        return text if field.kind == "string" else text.encode(), list(text.encode())
    if field.type in CIRCLE.schema.enums:
        number = max(CIRCLE.schema.enums[field.type][1])
        value = CIRCLE.schema.member(field.type, number)
    elif field.type == "bool":
        value = number = not field.default
    elif re.search("subgraph|computations", field.name):
        value = number = 1 + field.slot
    else:
        value = number = {"float": 0.5, "long": 1 << 40}.get(field.type, 1 << 20) + field.slot
    return ((value, value), [number] * 2) if field.kind == "tuple" else (value, number)


@pytest.mark.parametrize("name", OPTIONS_OF)
def test_options_agree_with_the_generated_code(name):
    union, _, table = OPTIONS_OF[name]
    callee = GraphBuilder().build()

    def both(**options):
        graph = GraphBuilder()
        graph.operator(name, [X], [X], **options)
        content = model_of(graph.build(1), *[callee] * 8)
        operator = generated_model(name, content).subgraphs[0].operators[0]
        theirs = operator.builtinOptions if union == "builtin_options" else operator.builtinOptions2
        return first_operator(content).options, {k.lower(): v for k, v in vars(theirs).items()}

    fields = CIRCLE.schema.fields(table)
    calls = {f.name: 1 for f in fields if f.kind == "scalar" and "subgraph" in f.name}
    defaults, their_defaults = both(**calls)
    assert len(defaults) == len(their_defaults)
    for field in fields:
        value, stored = distinct_value(field)
        ours, theirs = both(**calls | {field.name: value})
        key = field.name.replace("_", "")
        assert ours == defaults | {field.name: value}
        found = theirs.pop(key)
        assert (list(found) if isinstance(stored, list) else found) == stored
        assert theirs == {k: v for k, v in their_defaults.items() if k != key}
        if field.kind == "scalar" and field.name not in calls:
            members = CIRCLE.schema.enums.get(field.type, ("", {}))[1]
            assert defaults[field.name] == members.get(their_defaults[key], their_defaults[key])


@litert_only
def test_codes_agree_with_the_generated_code():
    from ai_edge_litert import schema_py_generated as generated

    assert all(getattr(generated.BuiltinOperator, n) == c for c, n in TFLITE.operators.items())
    assert all(getattr(generated.TensorType, n.upper()) == c for c, n in enumerate(DTYPES))


@pytest.mark.parametrize("code", CIRCLE_BUILTINS)
def test_circle_operators(code):
    name = CIRCLE_BUILTINS[code]
    content = one_operator(name, [X], [X])
    assert content[4:8] == b"CIR0"
    assert generated_model(name, content).operatorCodes[0].builtinCode == code
    generated = importlib.import_module("circle_schema.v0_10.circle.BuiltinOperator")
    assert getattr(generated.BuiltinOperator, first_operator(content).name) == code


@pytest.mark.parametrize("options", [None, (9, {"beta": 2.0})])
def test_absent_or_foreign_options_give_the_defaults(options):
    record = model_record(load(one_operator("UNIQUE", [X], [X])))
    record["subgraphs"][0]["operators"][0]["builtin_options"] = options
    content = write_flatbuffer(TFLITE.schema, "Model", record, TFLITE.identifier)
    assert first_operator(content).options == {"idx_out_type": "INT32"}


def test_custom_options():
    options = {"count": 3, "scale": 0.5, "on": True, "name": "é", "sizes": (1, 2), "map": {"a": 1}}
    operator = first_operator(one_operator("Mine", [X], [X], **options))
    assert (operator.name, operator.is_custom) == ("Mine", True)
    assert operator.options == options | {"custom_options": operator.options["custom_options"]}


@pytest.mark.parametrize("raw", [b"", b"\1", np.int32([1, 2, 2]).tobytes(), b"\xff\x24\1"])
def test_custom_options_that_are_no_map(raw):
    options = first_operator(one_operator("Mine", [X], [X], custom_options=raw)).options
    assert options == {"custom_options": raw}


@pytest.mark.parametrize("type", ["float16", "float32", "uint8", "int64", "bool", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_constants(type, shape):
    array = random_array(shape, type)
    np.testing.assert_array_equal(reloaded(constant(array)).data, array, strict=True)


@pytest.mark.parametrize(
    ("type", "raw", "values"),
    [
        ("int4", b"\x8f\x07", [-1, -8, 7]),
        ("uint4", b"\x8f\x07", [15, 8, 7]),
        ("int2", b"\xe4\x02", [0, 1, -2, -1, -2]),
        ("bfloat16", b"\xc0\x3f\x00\xc0", [1.5, -2]),
        ("float8_e4m3fn", b"\x7e\xb8\x01", [448, -1, 2**-9]),
        ("float8_e5m2", b"\x7b\xbc\x01", [57344, -1, 2**-16]),
    ],
)
def test_narrow_types_are_widened(type, raw, values):
    model = load(GraphBuilder().model(constant(values, type=type)))
    assert model_record(model)["buffers"][1]["data"] == raw
    assert model.graphs[0].tensors[0].data.tolist() == values


def test_strings():
    texts = constant([b"a", b"", "é".encode()])
    assert reloaded(texts).data.tolist() == texts.data.tolist()
    model = one_operator("GATHER", [texts, tensor((2,), "int32")], [tensor((2,), "string")])
    assert run_peer(model, np.int32([2, 0]))[0].tolist() == ["é".encode(), b"a"]


@pytest.mark.parametrize("block", [None, (1, 1, 4), (2, 1, 2)])
@pytest.mark.parametrize("type", ["float32", "int8"])
def test_sparse_constants_are_densified_as_the_peer_does(type, block):
    dense = random_array((4, 3, 8), type) * (random_array((4, 3, 8)) > 1)
    model = one_operator("DENSIFY", [sparse(constant(dense), block)], [tensor(dense.shape, type)])
    np.testing.assert_array_equal(run_peer(model)[0], dense)
    np.testing.assert_array_equal(load(model).graphs[0].tensors[0].data, dense, strict=True)


def test_a_sparse_traversal_order_transposes():
    dense = np.arange(6, dtype="f").reshape(2, 3)
    by_columns = replace(constant(dense), sparsity=Sparsity((1, 0), (), (3, 2)))
    model = one_operator("DENSIFY", [by_columns], [X])
    assert dense.T.tobytes() in model
    assert load(model).graphs[0].tensors[0].data.tolist() == dense.tolist()


@litert_only
def test_blockwise_scales_are_those_that_the_peer_uses():
    weights = blockwise(random_array((4, 64), "int8") >> 4, random_array((4, 2)) ** 2, 32)
    model = one_operator("FULLY_CONNECTED", [tensor((64, 64)), weights, None], [tensor((64, 4))])
    loaded = load(model).graphs[0].tensors[1]
    real = loaded.data * loaded.quantization.scales.repeat(32, axis=1)
    (theirs,) = run_peer(model, np.eye(64, dtype="f"), reference=False)
    np.testing.assert_allclose(theirs, real.T, atol=1e-4)


@pytest.mark.parametrize(
    ("axes", "block_size", "expected"), [([0], 0, ((2,), 0, 0)), ([0, 1], 4, ((2, 1), 0, 4))]
)
def test_multi_axis_quantization(axes, block_size, expected):
    record = model_record(load(GraphBuilder().model(blockwise(np.ones((2, 4)), [1, 2], 4))))
    details = {"scales": 1, "zero_points": -1, "block_size": block_size}
    record["subgraphs"][0]["tensors"][0]["quantization"] = {
        "details": (3, details | {"quantized_dimensions": axes})
    }
    content = write_flatbuffer(TFLITE.schema, "Model", record, TFLITE.identifier)
    found = load(content).graphs[0].tensors[0].quantization
    assert (found.scales.shape, found.axis, found.block_size) == expected
    assert found.scales.ravel().tolist() == [1, 2]


def test_tensors_and_signatures_are_as_the_peer_sees_them():
    graph = GraphBuilder()
    x = graph.input(tensor((1, 2), "int8", 0.5, -3, name="x", signature=(-1, 2)))
    weights = constant(np.int8([[1, 2], [3, 4]]), [0.25, 0.125], axis=1)
    y = graph.operator("MUL", [x, weights], [tensor((2, 2), "int8", 2.0, 7, name="y")])
    content = model_of(graph.build(y), signatures={"go": 0}, metadata={"note": b"text"})
    model, peer = load(content), peer_interpreter(content)
    for ours, theirs in zip(model.graphs[0].tensors, peer.get_tensor_details(), strict=True):
        assert (ours.name, ours.dtype) == (theirs["name"], theirs["dtype"])
        assert (ours.shape_signature or ours.shape) == tuple(theirs["shape_signature"])
        quantization = theirs["quantization_parameters"]
        assert ours.quantization.scales.tolist() == quantization["scales"].tolist()
        assert ours.quantization.zero_points.tolist() == quantization["zero_points"].tolist()
        assert ours.quantization.axis == quantization["quantized_dimension"]
    assert peer.get_signature_list() == {"go": {"inputs": ["x"], "outputs": ["y"]}}
    assert vars(model.signatures["go"]) == {"graph": 0, "inputs": {"x": x}, "outputs": {"y": y}}
    assert model.metadata == {"note": b"text"}


def test_state_and_intermediates_need_no_value():
    model = one_operator("LSTM", [X, None, variable((2,))], [X], intermediates=[tensor((4,))])
    operator = first_operator(model)
    assert (operator.inputs, operator.intermediates) == ((0, OMITTED, 1), (3,))


def test_buffers_and_custom_options_past_the_flatbuffer():
    content = with_trailing_buffers(one_operator("Mine", [X, constant([1.0, 2.0])], [X], size=7))
    assert content.index(np.float32([1, 2]).tobytes()) > content.index(b"Mine")
    graph = load(content).graphs[0]
    assert (graph.tensors[1].data.tolist(), graph.operators[0].options["size"]) == ([1, 2], 7)


class TestWhatOldToolsWrite:
    def test_a_bias_with_its_filters_axis(self):
        assert reloaded(constant([1, 2], [0.5, 0.25], axis=3)).quantization.axis == 0

    def test_a_zero_scale_is_no_quantization(self):
        graph = load(one_operator("CAST", [tensor((1,), "uint8", 0.0)], [X])).graphs[0]
        assert graph.tensors[0].quantization is None

    @pytest.mark.parametrize(
        ("shape", "loaded", "signature"),
        [((-1, 4), (1, 4), (-1, 4)), ((2**31 - 1,) * 4, (2**31 - 1,) * 4, None)],
    )
    def test_placeholder_shapes(self, shape, loaded, signature):
        x = load(one_operator("ABS", [tensor(shape)], [X])).graphs[0].tensors[0]
        assert (x.shape, x.shape_signature) == (loaded, signature)

    @pytest.mark.parametrize(("name", "inputs"), [("RESHAPE", (1,)), ("Mine", (1, OMITTED))])
    def test_placeholder_inputs(self, name, inputs):
        graph = GraphBuilder()
        y = graph.operator(name, [X, graph.add(tensor((), "int32"))], [X])
        assert first_operator(graph.model(y)).inputs == inputs

    @pytest.mark.parametrize("stale", [Signature(1, {}, {}), Signature(0, {"x": 9}, {"y": 1})])
    def test_a_stale_signature_is_left_out(self, stale):
        graph = load(one_operator("ABS", [X], [X])).graphs[0]
        assert list(load(model_of(graph, signatures={"a": stale, "b": 0})).signatures) == ["b"]

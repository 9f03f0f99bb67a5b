"""A damaged or hostile file loads, or raises a qrt.Error that says what is wrong."""

import contextlib

import numpy as np
import pytest

import qrt
from qrt.format import load
from qrt.format.custom_options import decode_map
from qrt.format.schema import TFLITE
from qrt.format.writer import model_record
from qrt.limits import limits
from tests.kit import (
    GraphBuilder,
    blockwise,
    constant,
    model_of,
    sparse,
    tensor,
    write_flatbuffer,
)

X = tensor((2, 3))
HUGE = 2**31 - 1


def sample():
    """Tensors: 0 input, 1 per-channel, 2 sparse, 3 strings, 4 blockwise, 5 and 6 results."""
    graph = GraphBuilder()
    constants = [
        constant(np.ones((2, 3), np.int8), [0.5, 0.25]),
        sparse(constant(np.eye(4, dtype="f")), (2, 2)),
        constant(["a", "bc"]),
        blockwise(np.ones((2, 8)), [1, 2, 3, 4], 4),
    ]
    y = graph.operator("Mine", [X, *constants], [X], sizes=[1, 2], name="a")
    z = graph.operator("IF", [y], [X], then_subgraph_index=1, else_subgraph_index=1)
    return model_of(graph.build(z), GraphBuilder().build(), signatures={"go": 0})


def edited(path, **fields):
    record = model_record(load(sample()))
    table = {"model": record, "graph": record["subgraphs"][0]}
    table |= table["graph"] | {"buffers": record["buffers"]}
    for step in path.split("."):
        table = table[int(step) if step.isdigit() else step]
    table.update(fields)
    return written(record)


def written(record):
    return write_flatbuffer(TFLITE.schema, "Model", record, TFLITE.identifier)


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        ("model", {"subgraphs": []}, "no graph"),
        ("model", {"operator_codes": []}, "has code 0"),
        ("model", {"metadata": [{"buffer": 99}]}, "buffer 99"),
        ("graph", {"inputs": [0, 0]}, "an input twice"),
        ("graph", {"outputs": [-1]}, "names tensor -1"),
        ("graph", {"operators": []}, "output reads tensor 6 't6', which has no value"),
        ("operators.0", {"inputs": [-2]}, "names tensor -2"),
        ("operators.0", {"intermediates": [99]}, "names tensor 99"),
        ("operators.0", {"inputs": [6]}, "form a cycle"),
        ("operators.0", {"inputs": [5]}, "form a cycle"),
        ("operators.0", {"outputs": [0]}, "writes tensor 0 't0', which already has a value"),
        ("operators.0", {"outputs": [1]}, "writes tensor 1"),
        ("operators.1", {"outputs": [6, 5]}, "writes tensor 5"),
        ("operators.0", {"outputs": []}, "IF, reads tensor 5 't5', which has no value"),
        ("operators.0", {"large_custom_options_offset": 2**63}, "points outside"),
        ("operators.1.builtin_options.1", {"else_subgraph_index": 2}, "calls graph 2"),
        ("operators.1.builtin_options.1", {"else_subgraph_index": -1}, "calls graph -1"),
        ("operators.1.builtin_options.1", {"else_subgraph_index": 0}, "recursive"),
        ("buffers.1", {"offset": 2, "size": 2**64 - 1}, "points outside"),
        ("buffers.3", {"data": np.int32([2, 16, 99, 17]).tobytes()}, "outside their buffer"),
        ("tensors.0", {"type": 99}, "99 is no TensorType"),
        ("tensors.0", {"shape": [1] * 17}, "rank above 16"),
        ("tensors.0", {"shape": [HUGE] * 3, "is_variable": True}, "limit on tensor bytes"),
        ("tensors.0", {"external_buffer": 1}, "in another file"),
        ("tensors.1", {"buffer": 99}, "tensor 1 't1': buffer 99"),
        ("tensors.1", {"shape": [2, 4]}, "need 8 bytes, but its buffer has 6"),
        ("tensors.1", {"shape": [2**16] * 4}, "need 18,446,744,073,709,551,616 bytes"),
        ("tensors.1", {"shape": [-2, -3]}, "cannot have the shape"),
        ("tensors.1", {"shape": [0, HUGE, HUGE, HUGE]}, "limit on tensor bytes"),
        ("tensors.1", {"type": "RESOURCE"}, "cannot be a constant"),
        ("tensors.1.quantization", {"quantized_dimension": 1}, "2 scales do not fit axis 1"),
        ("tensors.1.quantization", {"quantized_dimension": -2}, "do not fit axis -2"),
        ("tensors.1.quantization", {"scale": [1, np.nan]}, "not finite"),
        ("tensors.1.quantization", {"scale": [1, -1]}, "negative scale"),
        ("tensors.1.quantization", {"zero_point": [0, 0, 0]}, "3 zero points"),
        ("tensors.1.quantization", {"zero_point": [0, 128]}, "outside int8"),
        ("tensors.2", {"shape": [4, 2**30]}, "limit on tensor bytes"),
        ("tensors.2", {"shape": [4, 2]}, "indices do not fit"),
        ("tensors.2", {"shape": [4, 5]}, "do not divide"),
        ("tensors.2.sparsity", {"traversal_order": [0, 1, 2, 2]}, "fit its rank"),
        ("tensors.2.sparsity", {"block_map": [1, 1]}, "fit its rank"),
        ("tensors.2.sparsity.dim_metadata.1", {"array_indices": None}, "missing"),
        ("tensors.3", {"shape": [1]}, "1 strings, but its buffer has 2"),
        ("tensors.4.quantization.details.1", {"scales": 0}, "no constant"),
        ("tensors.4.quantization.details.1", {"zero_points": 2}, "no constant"),
        ("tensors.4.quantization.details.1", {"block_shape": [2, 2]}, "more than the last axis"),
        ("tensors.4.quantization.details.1", {"block_size": 0}, "blocks of 0"),
        ("tensors.4.quantization.details.1", {"block_size": 2}, "4 scales for 8 blocks"),
    ],
)
def test_refusals(path, fields, message):
    with pytest.raises(qrt.Error, match=message):
        load(edited(path, **fields))


def test_mutations_raise_only_errors_of_qrt():
    content, rng = sample(), np.random.default_rng(0)
    words = [0, 1, 2, 5, 64, HUGE, 2**31, 2**32 - 1]
    refused = 0
    for at in range(len(content) // 4):
        mutant = np.frombuffer(content, "<u4").copy()
        mutant[at] = rng.choice(words)
        for damaged in (mutant.tobytes(), content[: 4 * at]):
            refused += 1
            with contextlib.suppress(qrt.Error):
                load(damaged)
                refused -= 1
    assert refused > len(content) // 4


@pytest.mark.parametrize(
    "shared",
    [
        {"tensors": [{}] * 200},
        {"tensors": [{"name": "x" * 10_000}]},
        {"tensors": [{"type": "BOOL", "shape": [10_000 + n], "buffer": 1} for n in range(99)]},
        {"operators": [{"custom_options": bytes(10_000)}]},
    ],
)
def test_shared_tables_cannot_multiply_the_work(shared):
    record = {
        "operator_codes": [{"builtin_code": 32, "custom_code": "Mine"}],
        "buffers": [{}, {"data": bytes(11_000)}],
        "subgraphs": [shared] * 200,
    }
    with pytest.raises(qrt.ModelError, match="over and over"):
        load(written(record))


def test_shared_flexbuffer_vectors_cannot_multiply_the_work():
    """{"k": v}, where each vector holds the one before it twice."""

    def nested(depth):
        raw, start = bytearray(b"k\0\0"), 3
        for _ in range(depth):
            at = len(raw) + 1
            raw += bytes([2, at - start, at + 1 - start, 40, 40])
            start = at
        end = len(raw)
        return bytes(raw) + bytes([1, end + 1, 1, 1, 1, end + 5 - start, 40, 2, 36, 1])

    assert decode_map(nested(2)) == {"k": (((), ()), ((), ()))}
    assert decode_map(nested(45)) == {}


def test_dense_levels_cannot_claim_values_that_are_not_there():
    record = model_record(load(sample()))
    levels = [{"dense_size": 2**14}] * 2
    record["subgraphs"][0]["tensors"][2].update(
        shape=[2**14] * 2, sparsity={"traversal_order": [0, 1], "dim_metadata": levels}
    )
    with pytest.raises(qrt.ModelError, match="more values than its buffer has"):
        load(written(record))


@pytest.mark.parametrize(
    ("field", "needed"),
    [("operators", 2), ("tensors", 8), ("nesting", 1), ("tensor_bytes", 64), ("arena_bytes", 80)],
)
def test_limits(field, needed, monkeypatch):
    content = sample()
    monkeypatch.setattr(limits, field, needed)
    load(content)
    monkeypatch.setattr(limits, field, needed - 1)
    with pytest.raises(qrt.LimitError, match=f"limits.{field}, or set QRT_MAX_{field.upper()} "):
        load(content)
    monkeypatch.setenv(f"QRT_MAX_{field.upper()}", str(needed))
    load(content)


def test_a_limit_in_the_environment_must_be_a_number(monkeypatch):
    monkeypatch.setenv("QRT_MAX_OPERATORS", "many")
    with pytest.raises(qrt.InputError, match="QRT_MAX_OPERATORS must be a whole number"):
        load(sample())

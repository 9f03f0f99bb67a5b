"""From a Model to a file's bytes, by the loader's own table of fields."""

import flatbuffers
import numpy as np
from flatbuffers import flexbuffers

from qrt.format.encodings import NARROW_BITS, float8_values, sparse_positions
from qrt.format.operator_table import CIRCLE_BUILTINS
from qrt.format.schema import CIRCLE, OPTIONS_OF, TFLITE
from qrt.graph import OMITTED, Tensor

# The peers run every feature under any version of an operator that they have.
OLDEST_VERSIONS = {"BROADCAST_TO": 2}


def write_model(model, *, circle=None, trailing_buffers=False):
    """A .tflite file, or a .circle file if asked for or if an operator needs one.

    `trailing_buffers` stores constants and custom options past the flatbuffer, as in files
    over 2 GB.
    """
    if circle is None:
        names = {op.name for graph in model.graphs for op in graph.operators if not op.is_custom}
        circle = not names.isdisjoint(CIRCLE_BUILTINS.values())
    dialect = CIRCLE if circle else TFLITE
    root = model_record(model, dialect)

    def write():
        return write_flatbuffer(dialect.schema, "Model", root, dialect.identifier)

    if not trailing_buffers:
        return write()
    moved = [(record, "", record.pop("data")) for record in root["buffers"] if record.get("data")]
    for graph in root["subgraphs"]:
        moved += [
            (record, "large_custom_options_", record.pop("custom_options"))
            for record in graph["operators"]
            if "custom_options" in record
        ]
    for record, prefix, data in moved:
        record.update({f"{prefix}offset": 1, f"{prefix}size": len(data)})
    start, tail = len(write()), b""
    for record, prefix, data in moved:
        tail += bytes(-(start + len(tail)) % 16)
        record[f"{prefix}offset"] = start + len(tail)
        tail += data
    return write() + tail


def model_record(model, dialect=TFLITE):
    """The file's tables as dicts, which a test may damage before `write_flatbuffer`."""
    buffers = [{}]
    codes = {}

    def store(data):
        buffers.append({"data": bytes(data)})
        return len(buffers) - 1

    def graph_record(graph):
        tensors = list(graph.tensors)  # grows, as blockwise weights add their scales
        return {
            "tensors": [_tensor_record(tensor, tensors, store, dialect) for tensor in tensors],
            "operators": [
                _operator_record(op, codes.setdefault((op.name, op.is_custom), len(codes)))
                for op in graph.operators
            ],
            "inputs": graph.inputs,
            "outputs": graph.outputs,
            "name": graph.name,
        }

    return {
        "version": 3,
        "description": model.description,
        "subgraphs": [graph_record(graph) for graph in model.graphs],
        "operator_codes": [_code_record(*code, dialect) for code in codes],
        "metadata": [{"name": key, "buffer": store(data)} for key, data in model.metadata.items()],
        "signature_defs": [_signature_record(*item) for item in model.signatures.items()],
        "buffers": buffers,
    }


def _code_record(name, is_custom, dialect):
    code = _number_of("CUSTOM" if is_custom else name, dialect.operators)
    return {
        "deprecated_builtin_code": min(code, 127),
        "builtin_code": code,
        "custom_code": name if is_custom else None,
        "version": OLDEST_VERSIONS.get(name, 1),
    }


def _signature_record(key, signature):
    def entries(side):
        return [{"name": name, "tensor_index": at} for name, at in side.items()]

    return {
        "signature_key": key,
        "subgraph_index": signature.graph,
        "inputs": entries(signature.inputs),
        "outputs": entries(signature.outputs),
    }


def _operator_record(operator, code):
    record = {
        "opcode_index": code,
        "inputs": operator.inputs,
        "outputs": operator.outputs,
        "intermediates": operator.intermediates or None,
    }
    options = dict(operator.options)
    if operator.is_custom:
        raw = options.get("custom_options")
        record["custom_options"] = bytes(flexbuffers.Dumps(options) if raw is None else raw)
    elif operator.name in OPTIONS_OF:
        field, member, _ = OPTIONS_OF[operator.name]
        record[field] = member, options
    elif options:
        raise TypeError(f"{operator.name} takes no options")
    return record


def _tensor_record(tensor, tensors, store, dialect):
    record = {
        "name": tensor.name,
        "shape": tensor.shape,
        "shape_signature": tensor.shape_signature,
        "has_rank": True,
        "type": tensor.type.upper(),
        "is_variable": tensor.is_variable,
    }
    if tensor.data is not None:
        values = np.asarray(tensor.data, tensor.dtype).ravel()
        if tensor.sparsity:
            values = values[sparse_positions(tensor.shape, tensor.sparsity, tensor.size)]
            record["sparsity"] = _sparsity_record(tensor.sparsity)
        record["buffer"] = store(_encode(values, tensor.type))
    if tensor.quantization:
        record["quantization"] = _quantization_record(tensor, tensors, dialect)
    return record


def _quantization_record(tensor, tensors, dialect):
    quantization = tensor.quantization
    scales, zero_points = quantization.scales, quantization.zero_points
    if not quantization.block_size:
        return {
            "scale": scales,
            "zero_point": zero_points,
            "quantized_dimension": quantization.axis,
        }

    def append(role, data):
        name = f"{tensor.name}/{role}"
        tensors.append(Tensor(name, data.shape, data.dtype.name, data.dtype, data=data))
        return len(tensors) - 1

    details = {
        "scales": append("scales", scales.astype(np.float16)),
        "zero_points": append("zeros", np.int32(zero_points)) if zero_points.any() else OMITTED,
        "block_size": quantization.block_size,
    }
    return {"details": (_number_of("Blockwise", dialect.schema.unions["Details"]), details)}


def _sparsity_record(sparsity):
    def level_record(level):
        if isinstance(level, int):
            return {"format": "DENSE", "dense_size": level}
        segments, indices = ((1, {"values": array}) for array in level)
        return {"format": "SPARSE_CSR", "array_segments": segments, "array_indices": indices}

    return {
        "traversal_order": sparsity.traversal_order,
        "block_map": sparsity.block_map,
        "dim_metadata": [level_record(level) for level in sparsity.levels],
    }


def _encode(values, type):
    if type == "string":
        offsets = np.cumsum([4 * (len(values) + 2), *map(len, values)])
        return np.array([len(values), *offsets], "<i4").tobytes() + b"".join(values)
    if type == "bfloat16":
        return (values.view("<u4") >> 16).astype("<u2").tobytes()
    if type.startswith("float8"):
        return bytes(float8_values(type).tolist().index(value) for value in values)
    if type in NARROW_BITS:
        bits = np.unpackbits(values.view(np.uint8)[:, None], axis=1, bitorder="little")
        return np.packbits(bits[:, : NARROW_BITS[type]], bitorder="little").tobytes()
    return values.tobytes()


def _number_of(name, members):
    return {member: number for number, member in members.items()}[name]


def write_flatbuffer(schema, table, record, identifier):
    """Takes values as the loader's Reader gives them. A dict that occurs twice is written once."""
    builder = flatbuffers.Builder(1024)
    written = {}

    def number(field, value):
        return _number_of(value, schema.enums[field.type][1]) if isinstance(value, str) else value

    def write_object(field, value):
        if field.kind == "string":
            return builder.CreateString(value)
        if field.kind == "bytes":
            builder.Prep(16, len(value))
            return builder.CreateByteVector(bytes(value))
        if field.kind == "table":
            return write_table(field.type, value)
        if field.kind == "union":
            return write_table(schema.unions[field.type][value[0]], value[1])
        if field.kind == "tables":
            offsets = [write_table(field.type, item) for item in value]
            builder.StartVector(4, len(offsets), 4)
            for offset in reversed(offsets):
                builder.PrependUOffsetTRelative(offset)
            return builder.EndVector()
        numbers = [number(field, item) for item in value]
        return builder.CreateNumpyVector(np.array(numbers, "<" + field.format))

    def write_table(table, record):
        if (table, id(record)) in written:
            return written[table, id(record)]
        fields = schema.fields(table)
        if unknown := set(record) - {field.name for field in fields}:
            raise TypeError(f"{table} has no field {', '.join(unknown)}")
        given = [
            (field, record[field.name]) for field in fields if record.get(field.name) is not None
        ]
        objects = {f.name: write_object(f, value) for f, value in given if f.kind != "scalar"}
        builder.StartObject(fields[-1].slot + 1)
        for field, value in given:
            if field.kind == "scalar":
                prepend = getattr(
                    builder, f"Prepend{np.dtype('<' + field.format).name.title()}Slot"
                )
                prepend(field.slot, number(field, value), number(field, field.default))
                continue
            builder.PrependUOffsetTRelativeSlot(field.slot, objects[field.name], 0)
            if field.kind == "union":
                builder.PrependUint8Slot(field.slot - 1, value[0], 0)
        written[table, id(record)] = builder.EndObject()
        return written[table, id(record)]

    builder.Finish(write_table(table, record), identifier)
    return bytes(builder.Output())

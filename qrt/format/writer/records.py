"""A Model as the file's tables, each a dict."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from qrt.format.encodings import encode, sparse_positions
from qrt.format.flatbuffer import Record
from qrt.format.schema import OPTIONS_OF, TFLITE, Dialect, default_options
from qrt.format.writer.flatbuffer import number_of
from qrt.format.writer.versions import needed_version
from qrt.graph import OMITTED, Graph, Model, Operator, Quantization, Signature, Sparsity, Tensor
from qrt.graph.builder import constant
from qrt.graph.passes.origins import ORIGIN

_SCHEMA_VERSION = 3
_LARGEST_OLD_CODE = 127  # stands for every later operator in the one-byte field
_INDEX_VECTORS = {"uint16": 2, "uint8": 3}  # members of the union; 1 holds int32


def model_record(model: Model, dialect: Dialect = TFLITE) -> Record:
    buffers = _Buffers()
    codes: dict[tuple[str, bool, int], int] = {}
    graphs = [_GraphWriter(graph, dialect, buffers, codes).record() for graph in model.graphs]
    if not model.is_as_read:
        for graph in graphs:
            _agree_on_has_rank(graph["tensors"])
    return {
        "version": _SCHEMA_VERSION,
        "description": model.description,
        "subgraphs": graphs,
        "operator_codes": [_code_record(*code, dialect) for code in codes],
        "metadata": [{"name": k, "buffer": buffers.add(v)} for k, v in model.metadata.items()],
        "signature_defs": [_signature_record(*item) for item in model.signatures.items()],
        "buffers": buffers.records,
    }


def _agree_on_has_rank(tensors: list[Record]) -> None:
    """Old converters never set it, so the tensors that are added to their files must not either.

    LiteRT reads a shape's signature only where it is set, and MediaPipe then refuses a model whose
    output has a free batch that its input lacks.
    """
    if any(not x["has_rank"] and (x["shape"] or "buffer" in x) for x in tensors):
        for tensor in tensors:
            tensor["has_rank"] = False


class _Buffers:
    def __init__(self) -> None:
        self.records: list[Record] = [{}]  # by convention the first is empty
        self._constants: dict[tuple[int, int, str], tuple[int, np.ndarray]] = {}
        self._scales: dict[bytes, np.ndarray] = {}

    def shared_scales(self, scales: np.ndarray) -> np.ndarray:
        """As float16. Equal ones become one array, as signatures share blockwise weights."""
        stored = scales.astype(np.float16)
        return self._scales.setdefault(stored.tobytes(), stored).reshape(scales.shape)

    def add(self, data: bytes | memoryview) -> int:
        self.records.append({"data": data})
        return len(self.records) - 1

    def add_constant(self, values: np.ndarray, type: str) -> int:
        """Tensors that share their values in memory share a buffer."""
        key = values.ctypes.data, values.size, type
        if key not in self._constants:
            # Holding the array keeps its address from being used again.
            self._constants[key] = self.add(encode(values, type)), values
        return self._constants[key][0]


class _GraphWriter:
    def __init__(
        self,
        graph: Graph,
        dialect: Dialect,
        buffers: _Buffers,
        codes: dict[tuple[str, bool, int], int],
    ) -> None:
        self._graph, self._dialect, self._buffers, self._codes = graph, dialect, buffers, codes
        self._tensors = list(graph.tensors)
        self._indices = {tensor: at for at, tensor in enumerate(graph.tensors)}

    def record(self) -> Record:
        graph = self._graph
        operators = [self._operator(operator) for operator in graph.operators]
        return {
            **graph.annotations,
            # The list grows meanwhile, as blockwise weights add their scales.
            "tensors": [self._tensor(tensor) for tensor in self._tensors],
            "operators": operators,
            "inputs": graph.inputs,
            "outputs": graph.outputs,
            "name": graph.name,
        }

    def _index(self, tensor: Tensor) -> int:
        """Of a tensor that only the file refers to, so that a rewrite may have dropped it."""
        if tensor not in self._indices:
            self._indices[tensor] = len(self._tensors)
            self._tensors.append(tensor)
        return self._indices[tensor]

    def _operator(self, operator: Operator) -> Record:
        version = operator.version or needed_version(operator, self._graph.tensors)
        code = operator.name, operator.is_custom, version
        record = dict(operator.annotations)
        record.pop(ORIGIN, None)
        placeholders = record.pop("placeholders", {})
        record |= {
            "opcode_index": self._codes.setdefault(code, len(self._codes)),
            "inputs": [
                self._index(placeholders[position]) if position in placeholders else at
                for position, at in enumerate(operator.inputs)
            ],
            "outputs": operator.outputs,
            "intermediates": operator.intermediates or None,
        }
        options = dict(operator.options)
        if operator.is_custom:
            raw = options.get("custom_options")
            record["custom_options"] = bytes(flexbuffers.Dumps(options) if raw is None else raw)
        elif operator.name in OPTIONS_OF:
            field, member, _ = OPTIONS_OF[operator.name]
            had_none = field in record and options == default_options(operator.name)
            if not options.get("quant_spec"):  # LiteRT would parse even an empty one
                options.pop("quant_spec", None)
            if not had_none:
                record[field] = member, options
        elif options:
            raise TypeError(f"{operator.name} takes no options")
        return record

    def _tensor(self, tensor: Tensor) -> Record:
        record = {
            "has_rank": True,
            **tensor.annotations,
            "name": tensor.name,
            "shape": tensor.shape,
            "shape_signature": tensor.shape_signature,
            "type": tensor.type.upper(),
            "is_variable": tensor.is_variable,
        }
        if tensor.data is not None:
            values = np.asarray(tensor.data, tensor.dtype).ravel()
            if tensor.sparsity:
                values = values[sparse_positions(tensor.shape, tensor.sparsity, tensor.size)]
                record["sparsity"] = _sparsity_record(tensor.sparsity)
            record["buffer"] = self._buffers.add_constant(values, tensor.type)
        if tensor.quantization:
            quantization = self._quantization(tensor.name, tensor.quantization)
            record["quantization"] = record.get("quantization", {}) | quantization
        return record

    def _quantization(self, name: str, quantization: Quantization) -> Record:
        details = quantization.annotations.get("details")
        if quantization.block_size and not details:
            member = number_of("Blockwise", self._dialect.schema.unions["Details"])
            scales = self._buffers.shared_scales(quantization.scales)
            details = member, _blockwise_details(name, quantization, scales)
        if details:
            member, fields = details
            fields = {k: self._index(v) if isinstance(v, Tensor) else v for k, v in fields.items()}
            return {**quantization.annotations, "details": (member, fields)}
        return {
            "scale": quantization.scales,
            "zero_point": quantization.zero_points,
            "quantized_dimension": quantization.axis,
        }


def _blockwise_details(name: str, quantization: Quantization, scales: np.ndarray) -> dict[str, Any]:
    zero_points = constant(f"{name}/zero_points", quantization.zero_points.astype(np.int32))
    return {
        "scales": constant(f"{name}/scales", scales),
        "zero_points": zero_points if quantization.zero_points.any() else OMITTED,
        "block_size": quantization.block_size,
    }


def _code_record(name: str, is_custom: bool, version: int, dialect: Dialect) -> Record:
    if not is_custom and name.startswith("BUILTIN_"):  # newer than qrt's table
        code = int(name.removeprefix("BUILTIN_"))
    else:
        code = number_of("CUSTOM" if is_custom else name, dialect.operators)
    return {
        "deprecated_builtin_code": min(code, _LARGEST_OLD_CODE),
        "builtin_code": code,
        "custom_code": name if is_custom else None,
        "version": version,
    }


def _signature_record(key: str, signature: Signature) -> Record:
    def entries(side: Mapping[str, int]) -> list[Record]:
        return [{"name": name, "tensor_index": at} for name, at in side.items()]

    return {
        "signature_key": key,
        "subgraph_index": signature.graph,
        "inputs": entries(signature.inputs),
        "outputs": entries(signature.outputs),
    }


def _sparsity_record(sparsity: Sparsity) -> Record:
    def level_record(level: int | tuple[np.ndarray, np.ndarray]) -> Record:
        if isinstance(level, int):
            return {"format": "DENSE", "dense_size": level}
        segments, indices = ((_INDEX_VECTORS.get(a.dtype.name, 1), {"values": a}) for a in level)
        return {"format": "SPARSE_CSR", "array_segments": segments, "array_indices": indices}

    return {
        "traversal_order": sparsity.traversal_order,
        "block_map": sparsity.block_map,
        "dim_metadata": [level_record(level) for level in sparsity.levels],
    }

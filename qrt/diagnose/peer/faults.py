"""Where a peer is known to be wrong, as in docs/numerics.md."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qrt.graph import OMITTED, Graph, Operator, Tensor, is_quantized


@dataclass(frozen=True)
class _Use:
    """An operator with its tensors. The second input of a product is its weights."""

    inputs: Sequence[Tensor]
    output: Tensor
    options: Mapping[str, Any]

    def types(self) -> tuple[str, ...]:
        return tuple(tensor.type for tensor in self.inputs[:2])

    def rank(self) -> int:
        return max(len(tensor.shape) for tensor in self.inputs)

    def weight_scales(self) -> list[float]:
        quantization = self.inputs[1].quantization
        return quantization.scales.ravel().tolist() if quantization else []

    def is_hybrid(self) -> bool:
        return self.types() == ("float32", "int8")

    def has_long_byte_rows(self) -> bool:
        return self.types()[0] in ("int8", "uint8") and self.output.shape[-1:] >= (512,)

    def is_grouped(self) -> bool:
        return self.inputs[0].shape[-1:] != self.inputs[1].shape[-1:]

    def input_type(self, position: int) -> str | None:
        return self.inputs[position].type if position < len(self.inputs) else None

    def has_channel_scales(self) -> bool:
        return any(x.quantization and not x.quantization.per_tensor for x in self.inputs)

    def requantizes(self) -> bool:
        before, after = self.inputs[0].quantization, self.output.quantization
        if not (before and after and is_quantized(self.output)):
            return False
        return (before.scale, before.zero_point) != (after.scale, after.zero_point)

    def pads_with_a_zero_point(self) -> bool:
        quantization, widths = self.output.quantization, self.inputs[-1].data
        return bool(quantization and quantization.zero_point and (widths is None or widths.any()))


@dataclass(frozen=True)
class _PeerFault:
    operators: str
    applies: Callable[[_Use], object]
    text: str
    only_reference: bool = False
    crashes: bool = False  # as opposed to giving a wrong result


_LONG_SOFTMAX = _PeerFault(
    "SOFTMAX",
    _Use.has_long_byte_rows,
    "aborts in an 8-bit SOFTMAX whose exponentials add up to 512 or more",
    only_reference=True,
    crashes=True,
)
_OF_TFLITE_RUNTIME = (
    _PeerFault(
        "SUM", lambda op: op.output.type == "int8", "is wrong on int8 SUM", only_reference=True
    ),
    _PeerFault("SUM", lambda op: op.output.type == "int16", "is wrong on int16 SUM"),
    _PeerFault(
        "FULLY_CONNECTED",
        lambda op: len(op.weight_scales()) > 1 and len(op.output.shape) != 2,
        "is wrong on per-channel FULLY_CONNECTED with an output of other rank than 2",
    ),
    _PeerFault(
        "FULLY_CONNECTED BATCH_MATMUL",
        lambda op: op.is_hybrid() and len(op.weight_scales()) > 1,
        "is wrong on dynamic-range products with per-channel scales",
    ),
    _PeerFault(
        "CONV_2D",
        lambda op: op.is_hybrid() and len(op.weight_scales()) > len({*op.weight_scales()}) == 1,
        "is wrong on dynamic-range CONV_2D whose per-channel scales are all equal",
    ),
    _PeerFault(
        "BATCH_MATMUL", lambda op: op.options.get("adj_x"), "is wrong on BATCH_MATMUL with adj_x"
    ),
    _PeerFault(
        "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED",
        lambda op: "int4" in op.types(),
        "is wrong on int4 weights",
    ),
    _PeerFault(
        "TFLite_Detection_PostProcess",
        lambda op: op.options.get("use_regular_nms"),
        "puts boxes with tied scores in another order",
    ),
    _PeerFault(
        "ADD SUB MUL DIV MAXIMUM MINIMUM SQUARED_DIFFERENCE BITWISE_XOR RIGHT_SHIFT",
        lambda op: op.rank() > 4 and len({tensor.shape for tensor in op.inputs}) > 1,
        "crashes on some broadcasts above rank 4",
        crashes=True,
    ),
    _PeerFault(
        "SOFTMAX",
        _Use.has_long_byte_rows,
        "is wrong on an 8-bit SOFTMAX whose exponentials add up to 512 or more",
        only_reference=True,
    ),
)
_OF_BOTH_DESKTOP_PEERS = (
    _PeerFault(
        "CONV_2D",
        lambda op: op.is_hybrid() and op.is_grouped() and len(op.weight_scales()) == 1,
        "is wrong on dynamic-range grouped CONV_2D with one weight scale",
    ),
    _PeerFault(
        "BATCH_MATMUL",
        lambda op: op.is_hybrid() and op.rank() > 3,
        "is wrong on dynamic-range BATCH_MATMUL with two batch axes",
    ),
    _PeerFault(
        "CONV_2D DEPTHWISE_CONV_2D",
        lambda op: op.types() == ("int16", "int16"),
        "is wrong on int16 convolutions with int16 weights",
    ),
    _PeerFault(
        "DEPTHWISE_CONV_2D",
        lambda op: op.types() == ("int16", "int4"),
        "is wrong on int16 DEPTHWISE_CONV_2D with int4 weights",
    ),
    _PeerFault(
        "LOCAL_RESPONSE_NORMALIZATION",
        lambda op: True,
        "leaves one channel out of LOCAL_RESPONSE_NORMALIZATION's window",
        only_reference=True,
    ),
    _PeerFault(
        "RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL",
        lambda op: not (op.options.get("seed") or op.options.get("seed2")),
        "draws other random numbers, as it should, since the operator has no seed",
    ),
)
_OF_MICRO = (
    _PeerFault(
        "DEQUANTIZE EMBEDDING_LOOKUP UNIDIRECTIONAL_SEQUENCE_LSTM",
        _Use.has_channel_scales,
        "is wrong on DEQUANTIZE, EMBEDDING_LOOKUP and LSTM with per-channel scales",
    ),
    _PeerFault(
        "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED",
        lambda op: any(tensor.sparsity for tensor in op.inputs),
        "reads sparse weights as if they were dense",
    ),
    _PeerFault(
        "DEPTHWISE_CONV_2D",
        lambda op: op.types()[0] == "int16" and op.input_type(2) == "int32",
        "is wrong on int16 DEPTHWISE_CONV_2D with an int32 bias",
    ),
    _PeerFault(
        "TRANSPOSE_CONV",
        lambda op: op.output.type == "int16" and op.input_type(3) == "int32",
        "is wrong on int16 TRANSPOSE_CONV with an int32 bias",
    ),
    _PeerFault("RELU6", _Use.requantizes, "ignores the output's scale and zero point in RELU6"),
    _PeerFault(
        "SPACE_TO_BATCH_ND",
        _Use.pads_with_a_zero_point,
        "pads with 0 in SPACE_TO_BATCH_ND, and not with the zero point",
    ),
)
_FAULTS = {  # by the peer's numerics profile
    "tflite": (*_OF_TFLITE_RUNTIME, *_OF_BOTH_DESKTOP_PEERS, _LONG_SOFTMAX),
    "litert": (*_OF_BOTH_DESKTOP_PEERS, _LONG_SOFTMAX),
    "micro": (*_OF_MICRO, _LONG_SOFTMAX),
}


def known_faults(
    graph: Graph, operator: Operator, numerics: str, kernels: str, *, crashes: bool = False
) -> list[str]:
    """Each completes "the peer ...". `numerics` names the peer, by its profile."""
    inputs = [graph.tensors[at] for at in operator.inputs if at != OMITTED]
    return [
        fault.text
        for fault in _FAULTS[numerics]
        if operator.name in fault.operators.split()
        and fault.crashes == crashes
        and (kernels == "reference" or not fault.only_reference)
        and inputs
        and operator.outputs
        and fault.applies(_Use(inputs, graph.tensors[operator.outputs[0]], operator.options))
    ]


def explain_refusal(message: str) -> list[str]:
    """These show only in the peer's own words."""
    if "quantized_dimension must be in range [0, 1)" in message:
        return ["refuses a rank-1 bias with a stale quantized_dimension"]
    return []

"""Where a peer is known to be wrong, as in docs/numerics.md."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qrt.graph import OMITTED, Graph, Operator, Tensor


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


@dataclass(frozen=True)
class Fault:
    operators: str
    applies: Callable[[_Use], object]
    text: str
    only_2_14: bool = False
    only_reference: bool = False
    crashes: bool = False  # as opposed to giving a wrong result


_FAULTS = (
    Fault(
        "SUM",
        lambda op: op.output.type == "int8",
        "is wrong on int8 SUM",
        only_2_14=True,
        only_reference=True,
    ),
    Fault("SUM", lambda op: op.output.type == "int16", "is wrong on int16 SUM", only_2_14=True),
    Fault(
        "FULLY_CONNECTED",
        lambda op: len(op.weight_scales()) > 1 and op.rank() > 2,
        "is wrong on per-channel FULLY_CONNECTED with an input above rank 2",
        only_2_14=True,
    ),
    Fault(
        "FULLY_CONNECTED BATCH_MATMUL",
        lambda op: op.is_hybrid() and len(op.weight_scales()) > 1,
        "is wrong on dynamic-range products with per-channel scales",
        only_2_14=True,
    ),
    Fault(
        "CONV_2D",
        lambda op: op.is_hybrid() and len(op.weight_scales()) > len({*op.weight_scales()}) == 1,
        "is wrong on dynamic-range CONV_2D whose per-channel scales are all equal",
        only_2_14=True,
    ),
    Fault(
        "BATCH_MATMUL",
        lambda op: op.options.get("adj_x"),
        "is wrong on BATCH_MATMUL with adj_x",
        only_2_14=True,
    ),
    Fault(
        "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED",
        lambda op: "int4" in op.types(),
        "is wrong on int4 weights",
        only_2_14=True,
    ),
    Fault(
        "TFLite_Detection_PostProcess",
        lambda op: op.options.get("use_regular_nms"),
        "puts boxes with tied scores in another order",
        only_2_14=True,
    ),
    Fault(
        "ADD SUB MUL DIV MAXIMUM MINIMUM SQUARED_DIFFERENCE BITWISE_XOR RIGHT_SHIFT",
        lambda op: op.rank() > 4 and len({tensor.shape for tensor in op.inputs}) > 1,
        "crashes on some broadcasts above rank 4",
        only_2_14=True,
        crashes=True,
    ),
    Fault(
        "CONV_2D",
        lambda op: op.is_hybrid() and op.is_grouped() and len(op.weight_scales()) == 1,
        "is wrong on dynamic-range grouped CONV_2D with one weight scale",
    ),
    Fault(
        "BATCH_MATMUL",
        lambda op: op.is_hybrid() and op.rank() > 3,
        "is wrong on dynamic-range BATCH_MATMUL with two batch axes",
    ),
    Fault(
        "CONV_2D DEPTHWISE_CONV_2D",
        lambda op: op.types() == ("int16", "int16"),
        "is wrong on int16 convolutions with int16 weights",
    ),
    Fault(
        "DEPTHWISE_CONV_2D",
        lambda op: op.types() == ("int16", "int4"),
        "is wrong on int16 DEPTHWISE_CONV_2D with int4 weights",
    ),
    Fault(
        "LOCAL_RESPONSE_NORMALIZATION",
        lambda op: True,
        "leaves one channel out of LOCAL_RESPONSE_NORMALIZATION's window",
        only_reference=True,
    ),
    Fault(
        "SOFTMAX",
        _Use.has_long_byte_rows,
        "aborts in an 8-bit SOFTMAX whose exponentials add up to 512 or more",
        only_reference=True,
        crashes=True,
    ),
    Fault(
        "SOFTMAX",
        _Use.has_long_byte_rows,
        "is wrong on an 8-bit SOFTMAX whose exponentials add up to 512 or more",
        only_2_14=True,
        only_reference=True,
    ),
    Fault(
        "RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL",
        lambda op: not (op.options.get("seed") or op.options.get("seed2")),
        "draws other random numbers, as it should, since the operator has no seed",
    ),
)


def known_faults(
    graph: Graph, operator: Operator, numerics: str, kernels: str, *, crashes: bool = False
) -> list[str]:
    """Each completes "the peer ...". `numerics` names the peer, by its profile."""
    inputs = [graph.tensors[at] for at in operator.inputs if at != OMITTED]
    return [
        fault.text
        for fault in _FAULTS
        if operator.name in fault.operators.split()
        and fault.crashes == crashes
        and (numerics == "tflite" or not fault.only_2_14)
        and (kernels == "reference" or not fault.only_reference)
        and fault.applies(_Use(inputs, graph.tensors[operator.outputs[0]], operator.options))
    ]


def explain_refusal(message: str, kernels: str) -> list[str]:
    """These show only in the peer's own words."""
    if "quantized_dimension must be in range [0, 1)" in message:
        return ["refuses a rank-1 bias with a stale quantized_dimension"]
    if "Didn't find op" in message and kernels == "reference":
        return ["has fewer reference kernels than others: try --kernels optimized"]
    return []

"""Normalizations, and circle's rotary position embedding."""

from __future__ import annotations

from qrt.backend_cpu.arithmetic.output_stage import activation_range, require_output_quantization
from qrt.backend_cpu.checks import moved_input
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import FLOAT, QUANTIZED, Trait, operator
from qrt.backend_cpu.scales import affine
from qrt.cker.lrn import LRNParams, lrn
from qrt.cker.nn import normalization
from qrt.graph import Shape


def _shape_with_channels(node: Node) -> Shape:
    shape = moved_input(node).shape
    node.require(shape, "its input needs an axis")
    return shape


def _require_per_channel(node: Node, position: int, channels: int) -> None:
    tensor = moved_input(node, position)
    problem = f"input {position} needs one value, or one for each of {channels} channels"
    node.require(tensor.size in (1, channels), problem)


@operator(
    "L2_NORMALIZATION", FLOAT + QUANTIZED, Trait.INT8 | Trait.NORMALIZES, output_range=(-1, 1)
)
def configure_l2_normalization(node: Node) -> Layer:
    x, shape = node.input(), _shape_with_channels(node)
    if node.options.get("fused_activation_function", "NONE") != "NONE":
        raise node.unsupported("a fused activation")
    if x.type in FLOAT:
        return Layer(normalization.l2_normalize, [shape])
    params = normalization.L2Params(affine(node, x), affine(node, node.output))
    if x.type == "int16":
        return Layer(normalization.int16_l2_normalize, [shape], params)
    require_output_quantization(node, 1 / 128, 128 if x.type == "uint8" else 0)
    return Layer(normalization.fixed_point_l2_normalize, [shape], params)


@operator("LOCAL_RESPONSE_NORMALIZATION", FLOAT)
def configure_local_response_normalization(node: Node) -> Layer:
    options = node.options
    node.require(options["radius"] >= 0, "the radius is negative")
    size = 2 * options["radius"] + 1
    # TFLite's alpha multiplies the window's sum, and oneDNN's its mean.
    params = LRNParams(
        local_size=size,
        alpha=options["alpha"] * size,
        beta=options["beta"],
        k=options["bias"],
        axis=-1,
    )
    shape = _shape_with_channels(node)
    return Layer(lrn, [shape], params, window_reads=node.input().size * min(size, shape[-1]))


@operator("INSTANCE_NORM", FLOAT)
def configure_instance_norm(node: Node) -> Layer:
    shape = moved_input(node).shape
    node.require(len(shape) in (3, 4), "its input must be NHWC, or batch, channels and length")
    axis = 1 if len(shape) == 3 else 3
    _require_per_channel(node, 1, shape[axis])
    _require_per_channel(node, 2, shape[axis])
    epsilon = node.options.get("epsilon") or 1e-5
    params = normalization.NormParams(epsilon, axis, *activation_range(node))
    return Layer(normalization.instance_norm, [shape], params, operands=(0, 1, 2))


@operator("RMS_NORM", FLOAT)
def configure_rms_norm(node: Node) -> Layer:
    shape = _shape_with_channels(node)
    _require_per_channel(node, 1, shape[-1])
    params = normalization.NormParams(node.options.get("epsilon") or 1e-6)
    return Layer(normalization.rms_norm, [shape], params, operands=(0, 1))


@operator("ROPE", FLOAT)
def configure_rope(node: Node) -> Layer:
    shape, mode = _shape_with_channels(node), node.options.get("mode", "GPT_NEOX")
    node.require(shape[-1] % 2 == 0, "the last axis must have an even size")
    if mode not in ("GPT_NEOX", "GPT_J"):
        raise node.unsupported(f"mode {mode}")
    for position in (1, 2):
        table = moved_input(node, position).shape
        fits = all(size in (1, full) for size, full in zip(table[::-1], shape[::-1]))
        node.require(
            fits and len(table) <= len(shape) and table[-1:] == shape[-1:],
            f"input {position} must broadcast to input 0, and match its last axis",
        )
    params = normalization.RopeParams(interleaved=mode == "GPT_J")
    return Layer(normalization.rope, [shape], params, operands=(0, 1, 2))

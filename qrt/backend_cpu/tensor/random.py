"""Operators that draw random numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qrt.backend_cpu.checks import integers_of, require_outputs, valid_shape
from qrt.backend_cpu.layer import Environment, Layer, Node, Role
from qrt.backend_cpu.registry import FLOAT, INTEGERS, operator
from qrt.cker.tensor import random
from qrt.graph.state import StateArray

Sampler = Callable[..., tuple[np.ndarray, random.Stream]]


@dataclass(frozen=True, eq=False)
class DrawParams:
    sampler: Sampler
    sample: random.SampleParams
    stream: StateArray  # which the runtime seeds


def draw(params: DrawParams, *operands: np.ndarray, environment: Environment) -> np.ndarray:
    words = environment.arrays[params.stream.name]
    values, stream = params.sampler(params.sample, random.Stream(*words.tolist()), *operands)
    words[:] = np.array(stream, np.uint64)
    return values


def _drawing(node: Node, sampler: Sampler, sizes: Sequence[int], operands: Sequence[int]) -> Layer:
    """Each operator has a stream of its own, which goes on from run to run."""
    sample = random.SampleParams(valid_shape(node, sizes), node.output.dtype)
    params = DrawParams(sampler, sample, node.context.state.streams[node.operator])
    return Layer(draw, [sample.shape], params, operands, Role.STATEFUL, takes_environment=True)


@operator("RANDOM_UNIFORM", INTEGERS)
@operator("RANDOM_STANDARD_NORMAL", INTEGERS)
def configure_random(node: Node) -> Layer:
    require_outputs(node, "float32")
    sample = random.uniform if node.name == "RANDOM_UNIFORM" else random.standard_normal
    return _drawing(node, sample, node.sizes(0), ())


@operator("MULTINOMIAL", FLOAT)
def configure_multinomial(node: Node) -> Layer:
    require_outputs(node, INTEGERS)
    rows, classes = node.input(rank=2).shape
    node.require(classes, "it needs at least one class")
    return _drawing(node, random.multinomial, (rows, *integers_of(node, 1, 1)), (0,))


@operator("STABLEHLO_RNG_BIT_GENERATOR", ["uint64"])
def configure_rng_bit_generator(node: Node) -> Layer:
    """Nothing but the file's output says how many bits to make."""
    state, use_threefry = node.input(rank=1), node.options.get("algorithm") == "THREEFRY"
    fits = state.size == 2 or (state.size == 3 and not use_threefry)
    node.require(fits, "the state must hold two numbers, or three for Philox")
    require_outputs(node, "uint64", (*INTEGERS, "uint32", "uint64"))
    bits = node.outputs[1]
    params = random.BitsParams(valid_shape(node, bits.shape), bits.dtype, use_threefry)
    return Layer(random.random_bits, [state.shape, params.shape], params)

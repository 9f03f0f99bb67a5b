"""What kernels take on a typical core of an instruction set.

Tiles and algorithms are chosen from these figures and a layer's shapes. Only the ranking of the
choices has to be right.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class CostModel:
    """In cycles, unless a name says otherwise."""

    # Between one dot product and the next, by the type of the weights.
    byte_dot: float
    word_dot: float
    float_dot: float
    separate_add: float  # the factor on those, where the addition is an instruction of its own
    dot_latency: float  # before an accumulator can take its next dot product
    load: float
    instruction: float  # any other one on vectors

    # Of a matrix product's tile.
    # Loads that hide behind arithmetic are still not free.
    hidden_input: float
    hidden_weights: float
    epilogue_per_four: float  # Four accumulators narrow to one register of bytes.
    setup: float
    setup_per_register: float  # of channels
    # A larger tile is more code to compile, so it has to earn that. So many double its cost.
    costly_accumulators: int

    l1_bytes: int
    l2_bytes_per_cycle: float
    memory_bytes_per_cycle: float
    cached_bytes: int  # of a layer's weights, which are taken to stay in cache between runs

    def dot(self, weight_bytes: int) -> float:
        return {1: self.byte_dot, 2: self.word_dot, 4: self.float_dot}[weight_bytes]


SKYLAKE = CostModel(
    byte_dot=0.5,
    word_dot=0.5,
    float_dot=0.5,
    separate_add=1.3,
    dot_latency=5,
    load=0.5,
    instruction=0.5,
    hidden_input=1 / 16,
    hidden_weights=1 / 8,
    epilogue_per_four=8,
    setup=16,
    setup_per_register=4,
    costly_accumulators=120,
    l1_bytes=32 * 1024,
    l2_bytes_per_cycle=20,
    memory_bytes_per_cycle=4.5,
    cached_bytes=512 * 1024,
)
"""Or Zen 3. Fitted to timings of MobileNet's and ResNet's layers, with AVX2 and AVX-512."""

# The Arm cores' instructions are as LLVM's models of their pipelines have them. No figure was
# timed on hardware, so those for memory are cautious guesses.
CORTEX_A72 = CostModel(
    byte_dot=2,
    word_dot=1,
    float_dot=1,
    separate_add=1,
    dot_latency=10,
    load=1,
    instruction=0.8,
    hidden_input=1 / 2,
    hidden_weights=1 / 2,
    epilogue_per_four=14,
    setup=20,
    setup_per_register=2,
    costly_accumulators=300,
    l1_bytes=32 * 1024,
    l2_bytes_per_cycle=8,
    memory_bytes_per_cycle=2,
    cached_bytes=256 * 1024,
)

CORTEX_A76 = CostModel(
    byte_dot=0.5,
    word_dot=1,
    float_dot=0.5,
    separate_add=1,
    dot_latency=4,
    load=0.5,
    instruction=0.5,
    hidden_input=1 / 8,
    hidden_weights=1 / 8,
    epilogue_per_four=8,
    setup=16,
    setup_per_register=0,
    costly_accumulators=300,
    l1_bytes=64 * 1024,
    l2_bytes_per_cycle=16,
    memory_bytes_per_cycle=4,
    cached_bytes=512 * 1024,
)

# One instruction at a time, with no cache. Code takes flash, so a larger tile has much to earn.
CORTEX_M4 = CostModel(
    byte_dot=1,
    word_dot=1,
    float_dot=1,
    separate_add=1,
    dot_latency=1,
    load=0,
    instruction=1,
    hidden_input=2,
    hidden_weights=2,
    epilogue_per_four=24,
    setup=24,
    setup_per_register=4,
    costly_accumulators=30,
    l1_bytes=2**31,
    l2_bytes_per_cycle=4,
    memory_bytes_per_cycle=4,
    cached_bytes=2**31,
)

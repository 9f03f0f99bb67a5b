"""The operators that work on a graph's inputs as they came, ahead of its first learned features.

Raw values may have a large offset, as a sensor's do, or cancel, as a sound's do in a DFT that is
written as a product. So these operators keep float32 under `precision="half"`.
"""

from __future__ import annotations

from qrt.backend_cpu.registry import MULTIPLYING, Trait, has_trait
from qrt.graph import OMITTED
from qrt.graph.extents import capacity
from qrt.planning.configure import Call, ConfiguredGraph

_FEWEST_FEATURES = 8  # A layer with fewer channels may only filter a signal, or convert colours.


def past_the_front_end(configured: ConfiguredGraph) -> set[int]:
    """The numbers of the Calls that read features, and not only raw values."""
    features, numbers = set[int](), set[int]()
    for call in configured.calls:
        computed = [at for at in call.operands if at != OMITTED and not _is_constant(call, at)]
        # Raw values stay raw beside features, as in a concatenation, but not in sums with them.
        combined = all if has_trait(call.operator, Trait.SAME_SCALE) else any
        if computed and combined(at in features for at in computed):
            numbers.add(call.number)
        if call.number in numbers or _makes_features(call):
            features.update(call.results)
    return numbers


def _is_constant(call: Call, at: int) -> bool:
    return call.tensors[at].has_data and not call.tensors[at].is_variable


def _makes_features(call: Call) -> bool:
    """Whether it is a layer that mixes its input into many channels, or looks up an embedding."""
    operator = call.operator
    if not has_trait(operator, MULTIPLYING | Trait.LOOKUP) or operator.name == "DEPTHWISE_CONV_2D":
        return False
    has_weights = any(at != OMITTED and _is_constant(call, at) for at in operator.inputs)
    shape = call.tensors[call.results[0]].shape
    return has_weights and bool(shape) and capacity(shape[-1]) >= _FEWEST_FEATURES

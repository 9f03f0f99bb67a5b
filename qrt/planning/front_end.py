"""The operators that keep float32 under `precision="half"`, since they need its digits or range.

Raw inputs may have a large offset, as a sensor's do, or cancel, as a sound's do in a DFT that is
written as a product. And the logarithm after a filter bank magnifies its smallest results.
"""

from __future__ import annotations

from qrt.backend_cpu.registry import MULTIPLYING, Trait, data_input, has_trait
from qrt.graph import OMITTED, Operator
from qrt.graph.extents import capacity
from qrt.planning.configure import Call, ConfiguredGraph

_FEWEST_FEATURES = 8  # A layer with fewer channels may only filter a signal, or convert colours.


def past_the_front_end(configured: ConfiguredGraph) -> set[int]:
    """The numbers of the Calls that read features, not only raw values, and feed no LOG."""
    features, numbers, spectral = set[int](), set[int](), _before_logarithms(configured)
    for call in configured.calls:
        computed = [at for at in call.operands if at != OMITTED and not _is_constant(call, at)]
        # Raw values stay raw beside features, as in a concatenation, but not in sums with them.
        combined = all if has_trait(call.operator, Trait.SAME_SCALE) else any
        reads_features = bool(computed) and combined(at in features for at in computed)
        if reads_features or _makes_features(call):
            features.update(call.results)
        if reads_features and spectral.isdisjoint(call.results):
            numbers.add(call.number)
    return numbers


def _before_logarithms(configured: ConfiguredGraph) -> set[int]:
    """The tensors that reach a LOG through no activation."""
    tensors = set[int]()
    for call in reversed(configured.calls):
        passes_on = not (tensors.isdisjoint(call.results) or _activates(call.operator))
        if passes_on or call.operator.name == "LOG":
            tensors.update(call.operands)
    return tensors


def _activates(operator: Operator) -> bool:
    is_fused = operator.options.get("fused_activation_function", "NONE") != "NONE"
    return is_fused or has_trait(operator, Trait.ACTIVATION) or operator.name in ("EXP", "SOFTMAX")


def _is_constant(call: Call, at: int) -> bool:
    return call.tensors[at].has_data and not call.tensors[at].is_variable


def _makes_features(call: Call) -> bool:
    """Whether it is a layer that mixes its input into many channels, or looks up an embedding."""
    operator = call.operator
    if has_trait(operator, Trait.LOOKUP):
        return _is_constant(call, operator.inputs[data_input(operator)])
    if not has_trait(operator, MULTIPLYING) or operator.name == "DEPTHWISE_CONV_2D":
        return False
    has_weights = any(at != OMITTED and _is_constant(call, at) for at in operator.inputs)
    shape = call.tensors[call.results[0]].shape
    return has_weights and bool(shape) and capacity(shape[-1]) >= _FEWEST_FEATURES

"""Recognize a language model by its signatures, and tell what each input is for."""

from __future__ import annotations

from dataclasses import dataclass, replace

from qrt.errors import ModelError, UnsupportedError
from qrt.graph import Model, Tensor
from qrt.graph.passes.widening import widened
from qrt.language.dataflow import Dataflow, Padding
from qrt.limits import limits

LOGITS = "logits"
# The role of an input, by the names that exporters give it.
ROLES = {
    "tokens": "tokens",
    "token_ids": "tokens",
    "embeddings": "embeddings",
    "per_layer_embeddings": "per_layer_embeddings",
    "input_pos": "positions",
    "positions": "positions",
    "mask": "mask",
    "attn_mask": "mask",
    "local_mask": "local_mask",
    "mask_local": "local_mask",
    "attn_mask_local": "local_mask",
    "local_attn_mask": "local_mask",
    "param_tensor": "span",
}
# A longer prefill is hardly faster for each token, and a chat's next turn would repeat more of it.
_LONG_ENOUGH_PREFILL = 128


@dataclass(frozen=True, eq=False)
class Forward:
    """A forward pass: a signature that appends `length` tokens to the cache."""

    key: str
    length: int
    inputs: dict[str, Tensor]  # those in ROLES, in the graph's order
    cache: dict[str, Tensor]  # the inputs that come back as outputs of the same name
    slot_masks: tuple[str, ...] = ()  # the masks with a column for each position, unlike a ring's
    padding: Padding | None = None  # None if padding would stay in the state

    def named(self, role: str) -> str | None:
        return next((name for name in self.inputs if ROLES[name] == role), None)

    @property
    def positions(self) -> str:
        return next(name for name in self.inputs if ROLES[name] == "positions")


@dataclass(frozen=True)
class DecoderSpec:
    decode: Forward
    prefills: list[Forward]
    capacity: int  # of the cache, in tokens
    logits: Tensor
    # For each tensor of the cache that has a slot for each position, the axis of those.
    # A ring buffer and a recurrent layer's state have none.
    slot_axes: dict[str, int]
    slice_updates: list[str]  # those that a DYNAMIC_UPDATE_SLICE writes, whose layout may change

    @property
    def forwards(self) -> list[Forward]:
        return [*self.prefills, self.decode]

    @property
    def vocabulary(self) -> int:
        return self.logits.shape[-1]


def decoder_spec(model: Model) -> DecoderSpec:
    """Of several sizes of cache, it takes the largest."""
    forwards = [forward for key in model.signatures if (forward := _forward(model, key))]
    decodes = [f for f in forwards if f.length == 1 and LOGITS in model.signatures[f.key].outputs]
    if not decodes:
        found = (
            f"its signatures are {list(model.signatures)}" if model.signatures else "it has none"
        )
        raise ModelError(
            "it is not a language model that qrt can generate with. That takes a signature from "
            f"one token, its position and a KV cache to logits and that cache, but {found}. "
            "`qrt run` runs other models"
        )
    flows = {forward: Dataflow(model, forward.key) for forward in decodes}
    decode = max(decodes, key=lambda f: (_capacity(f, flows[f]), "decode" in f.key))
    capacity = _capacity(decode, flows[decode])
    prefills = _prefills(forwards, decode, capacity)
    for forward in (decode, *prefills):
        _check_inputs(model, forward)
    signature = model.signatures[decode.key]
    logits = widened(model.graphs[signature.graph].tensors[signature.outputs[LOGITS]])
    if not (logits.shape and logits.size and capacity):
        raise ModelError("its logits or its KV cache are empty")
    flows |= {forward: Dataflow(model, forward.key) for forward in prefills}
    slot_axes = {
        name: axis
        for name, axis in _written_axes(decode, flows[decode]).items()
        if decode.cache[name].shape[axis] == capacity
    }
    slice_updates = [
        name
        for name in slot_axes
        if all(flows[f].is_slice_update(name) for f in (decode, *prefills))
    ]
    rolling = decode.cache.keys() - slot_axes.keys()
    prefills = [
        replace(
            f, slot_masks=_slot_masks(f, decode, capacity), padding=_padding(f, flows[f], rolling)
        )
        for f in prefills
    ]
    decode = replace(decode, slot_masks=_slot_masks(decode, decode, capacity))
    return DecoderSpec(decode, prefills, capacity, logits, slot_axes, slice_updates)


def _forward(model: Model, key: str) -> Forward | None:
    signature = model.signatures[key]
    graph, names = model.graphs[signature.graph], {at: x for x, at in signature.inputs.items()}
    tensors = {names[at]: widened(graph.tensors[at]) for at in graph.inputs if at in names}
    inputs = {name: tensor for name, tensor in tensors.items() if name in ROLES}
    cache = {name: tensors[name] for name in signature.outputs if name in tensors.keys() - inputs}
    by_role = {ROLES[name]: tensor for name, tensor in inputs.items()}
    positions = by_role.get("positions")
    if not (cache and positions and positions.size and by_role.keys() & {"tokens", "embeddings"}):
        return None
    return Forward(key, positions.shape[-1] if positions.shape else 1, inputs, cache)


def _prefills(forwards: list[Forward], decode: Forward, capacity: int) -> list[Forward]:
    """Those that are worth compiling."""
    fitting = [
        f
        for f in forwards
        if f.key.startswith("prefill") and 1 < f.length <= capacity
        if _shapes(f) == _shapes(decode)
    ]
    longest = min((f.length for f in fitting if f.length >= _LONG_ENOUGH_PREFILL), default=capacity)
    return [forward for forward in fitting if forward.length <= longest]


def _check_inputs(model: Model, forward: Forward) -> None:
    taken = model.signatures[forward.key].inputs.keys()
    if unknown := taken - forward.inputs - forward.cache.keys():
        raise UnsupportedError(f"qrt does not know what to give {forward.key} as {min(unknown)!r}")
    if any(-1 in (tensor.shape_signature or ())[1:] for tensor in forward.cache.values()):
        raise UnsupportedError("its KV cache has no fixed length: export it without dynamic shapes")
    for name, tensor in (forward.inputs | forward.cache).items():
        limits.check("tensor_bytes", tensor.nbytes, f"the input {name!r}")
        if "mask" in ROLES.get(name, "") and not (tensor.shape and tensor.size):
            raise ModelError(f"its {name} cannot be {tensor}")


def _shapes(forward: Forward) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in forward.cache.items()}


def _written_axes(decode: Forward, flow: Dataflow) -> dict[str, int]:
    return {name: axis for name in decode.cache if (axis := flow.slot_axis(name)) is not None}


def _capacity(decode: Forward, flow: Dataflow) -> int:
    if slots := _mask_width(decode, "mask"):
        return slots
    sizes = [decode.cache[name].shape[axis] for name, axis in _written_axes(decode, flow).items()]
    return max(sizes or [max(tensor.shape, default=0) for tensor in decode.cache.values()])


def _mask_width(forward: Forward, role: str) -> int:
    """It is 0 if the forward pass takes no such mask."""
    name = forward.named(role)
    return forward.inputs[name].shape[-1] if name and forward.inputs[name].shape else 0


def _slot_masks(forward: Forward, decode: Forward, capacity: int) -> tuple[str, ...]:
    """A local mask is one of them where sliding layers keep every position too."""
    return tuple(
        name
        for name, tensor in forward.inputs.items()
        if "mask" in ROLES[name] and tensor.shape[-1] == capacity
        if _mask_width(decode, ROLES[name]) in (0, capacity)
    )


def _padding(prefill: Forward, flow: Dataflow, rolling: set[str]) -> Padding | None:
    if not rolling:  # Later tokens overwrite it.
        return Padding()
    ring_slots = _mask_width(prefill, "local_mask") - prefill.length
    if 0 < ring_slots < prefill.length:  # The ring gets the end of the prefill, whatever that is.
        return None
    return flow.padding(rolling, prefill.named("tokens"), prefill.positions, prefill.named("span"))

"""Recognize a language model by its signatures, and tell what each input is for."""

from __future__ import annotations

from dataclasses import dataclass

from qrt.errors import ModelError, UnsupportedError
from qrt.graph import OMITTED, Model, Tensor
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


@dataclass(frozen=True, eq=False)
class Forward:
    """A forward pass: a signature that appends `length` tokens to the cache."""

    key: str
    length: int
    inputs: dict[str, Tensor]  # those in ROLES
    cache: dict[str, Tensor]  # the inputs that come back as outputs of the same name


@dataclass(frozen=True)
class DecoderSpec:
    decode: Forward
    prefills: list[Forward]
    capacity: int  # of the cache, in tokens
    vocabulary: int
    # Whether the cache is a slot for each position, so that a later token can overwrite one.
    # A ring buffer and a recurrent layer's state are not.
    can_rewind: bool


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
    decode = max(decodes, key=lambda forward: (_capacity(model, forward), "decode" in forward.key))
    prefills = [
        f for f in forwards if f.key.startswith("prefill") and _shapes(f) == _shapes(decode)
    ]
    for forward in (decode, *prefills):
        _check_inputs(model, forward)
    signature, capacity = model.signatures[decode.key], _capacity(model, decode)
    logits = model.graphs[signature.graph].tensors[signature.outputs[LOGITS]]
    if not (logits.shape and logits.size and capacity):
        raise ModelError("its logits or its KV cache are empty")
    can_rewind = all(_slots(model, decode, name) == capacity for name in decode.cache)
    prefills = [forward for forward in prefills if forward.length <= capacity]
    return DecoderSpec(decode, prefills, capacity, logits.shape[-1], can_rewind)


def _forward(model: Model, key: str) -> Forward | None:
    signature = model.signatures[key]
    tensors = {
        name: model.graphs[signature.graph].tensors[at] for name, at in signature.inputs.items()
    }
    inputs = {name: tensor for name, tensor in tensors.items() if name in ROLES}
    cache = {name: tensors[name] for name in signature.outputs if name in tensors.keys() - inputs}
    by_role = {ROLES[name]: tensor for name, tensor in inputs.items()}
    positions = by_role.get("positions")
    if not (cache and positions and positions.size and by_role.keys() & {"tokens", "embeddings"}):
        return None
    return Forward(key, positions.shape[-1] if positions.shape else 1, inputs, cache)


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


def _capacity(model: Model, decode: Forward) -> int:
    for name, tensor in decode.inputs.items():
        if ROLES[name] == "mask" and tensor.shape:
            return tensor.shape[-1]
    slots = max(_slots(model, decode, name) for name in decode.cache)
    return slots or max(max(tensor.shape, default=0) for tensor in decode.cache.values())


def _slots(model: Model, decode: Forward, name: str) -> int:
    """How many tokens a tensor of the cache holds, or 0 if no slot of it is seen to be written.

    The operator that writes one also takes the token's slice: the same shape but for a 1.
    """
    signature = model.signatures[decode.key]
    graph, cache = model.graphs[signature.graph], decode.cache[name]
    old, new = signature.inputs[name], signature.outputs[name]
    writer = next((op for op in graph.operators if new in op.outputs and old in op.inputs), None)
    for at in writer.inputs if writer else ():
        shape = graph.tensors[at].shape if at != OMITTED else ()
        differences = [(whole, part) for whole, part in zip(cache.shape, shape) if whole != part]
        if len(shape) == len(cache.shape) and [part for _, part in differences] == [1]:
            return differences[0][0]
    return 0

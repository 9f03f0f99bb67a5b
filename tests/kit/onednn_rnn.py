"""The real oneDNN's RNN primitive, behind the arguments of qrt.cker.rnn."""

import numpy as np

from tests.kit.onednn import BACKWARD, TRAINING, Primitive

_DIRECTIONS = ["left2right", "right2left", "bidirectional_concat", "bidirectional_sum"]
_ACTIVATIONS = {"relu": 0x1F, "tanh": 0x2F, "logistic": 0xAF}
_NAMES = {"vanilla_rnn": "vanilla_rnn", "vanilla_gru": "gru", "lbr_gru": "lbr_gru"}
_TENSORS = [
    *("src_layer", "src_iter", "src_iter_c"),
    *("weights_layer", "weights_iter", "weights_peephole", "weights_projection", "bias"),
    *("dst_layer", "dst_iter", "dst_iter_c"),
]
_LSTM_ONLY = ("src_iter_c", "weights_peephole", "weights_projection", "dst_iter_c")


def run_onednn(params, diffs=None, **inputs):
    """Every tensor by its name. Given the diff_dst tensors in `diffs`, every gradient too."""
    is_lstm = params.cell_kind == "vanilla_lstm"
    names = [name for name in _TENSORS if is_lstm or name not in _LSTM_ONLY]
    tensors = {name: np.array(array, np.float32, order="C") for name, array in inputs.items()}
    width = tensors["src_iter"].shape[-1] * (2 if params.direction.endswith("concat") else 1)
    tensors["dst_layer"] = np.zeros((*tensors["src_layer"].shape[:2], width), np.float32)
    for name in {"src_iter", "src_iter_c"} & tensors.keys():
        tensors[name.replace("src", "dst")] = np.zeros_like(tensors[name])

    def primitive(way, prop_kind, arrays, forward=None):
        name = f"lstm_{way}_v3" if is_lstm else f"{_NAMES[params.cell_kind]}_{way}"
        arguments = [_DIRECTIONS.index(params.direction), *arrays, 0]
        if params.cell_kind == "vanilla_rnn":
            arguments = [_ACTIVATIONS[params.activation_kind], *arguments, float(params.alpha), 0.0]
        return Primitive(name, prop_kind, *arguments, forward=forward)

    forward = primitive("forward", TRAINING, map(tensors.get, names))
    forward.run(**tensors)
    if diffs:
        # Backward wants the input channels innermost.
        for name in {"weights_layer", "weights_iter", "weights_projection"} & tensors.keys():
            tensors[name] = np.moveaxis(np.moveaxis(tensors[name], 2, -1).copy(), -1, 2)
        tensors |= {f"diff_{name}": np.zeros(x.shape, np.float32) for name, x in tensors.items()}
        tensors |= {name: np.array(diff, np.float32) for name, diff in diffs.items()}
        arrays = map(tensors.get, [*names, *(f"diff_{name}" for name in names)])
        primitive("backward", BACKWARD, arrays, forward).run(**tensors)
    return tensors

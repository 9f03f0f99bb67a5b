"""The numerics profiles: the few rounding choices on which the peers disagree. And precisions."""

from __future__ import annotations

from typing import NamedTuple

from qrt.errors import InputError


class Numerics(NamedTuple):
    """Read where Params are built. A profile is never a second set of kernels."""

    name: str
    float32_scale_product: bool = True  # input scale times a per-tensor weight scale
    float64_fully_connected: bool = False  # round(accumulator * scale), not double rounding
    hybrid_zero_point_last: bool = False  # added to a dynamic-range input after rounding it
    fine_hybrid_inputs: bool = False  # such an input is quantized at least as finely as by XNNPACK
    hybrid_input_blocks: bool = False  # and FULLY_CONNECTED scales it block by block
    hybrid_rnn_repeats: bool = True  # a time-major bidirectional one runs once for each step
    int64_sums_without_bias: bool = False  # for int16 products, where no bias type says so
    float32_scale_ratio: bool = True  # of the scales in elementwise operators and SVDF
    saturating_cast: bool = False  # from floats to integers, which otherwise wrap
    coarse_int16_equality: bool = False  # in steps of 1/256, as 8-bit comparisons are
    basic_lstm_ties_up: bool = False  # in the right shift of the uint8 basic LSTM's product
    table_softmax: bool = False  # a float table of exponentials, not fixed point
    float32_softmax_tables: bool = False  # the int16 SOFTMAX's, which are otherwise made in float64
    int16_like_int8: bool = False  # RSQRT and SQUARED_DIFFERENCE in fixed point, not through floats
    int16_add_by_shifts: bool = True  # in ADD and SUB, where the scales are powers of two
    fixed_point_sigmoids: bool = False  # int8 LOGISTIC and TANH, not tables of float results
    unscaled_relu6: bool = False  # RELU6 clamps the stored values, and ignores its output's scale
    space_to_batch_pads_stored_zero: bool = False  # and not the zero point
    lstm_from_operators: bool = False  # the integer LSTM rounds as int16 LOGISTIC, TANH and MUL do


DEFAULT = Numerics(
    "default", fine_hybrid_inputs=True, hybrid_zero_point_last=True, hybrid_rnn_repeats=False
)
"""The integers of "tflite". Dynamic-range results are floats, with no bytes to match, and the
reference kernels quantize their inputs more coarsely than the XNNPACK that users come from."""

PROFILES = {
    profile.name: profile
    for profile in (
        DEFAULT,
        Numerics("tflite"),
        Numerics(
            "litert",
            float32_scale_product=False,
            float64_fully_connected=True,
            basic_lstm_ties_up=True,
            float32_scale_ratio=False,
            saturating_cast=True,
            coarse_int16_equality=True,
            hybrid_zero_point_last=True,
            int64_sums_without_bias=True,
        ),
        Numerics("onert", table_softmax=True),
        Numerics(
            "micro",
            int64_sums_without_bias=True,
            float32_scale_product=False,
            float32_scale_ratio=False,
            float32_softmax_tables=True,
            int16_like_int8=True,
            int16_add_by_shifts=False,
            fixed_point_sigmoids=True,
            unscaled_relu6=True,
            space_to_batch_pads_stored_zero=True,
            lstm_from_operators=True,
        ),
    )
}

GENERATING = DEFAULT._replace(name="generating", hybrid_input_blocks=True)
"""The Generator's. An outlier among the activations of a language model then coarsens only its
block. That is nearly free for one row at a time, where memory sets the pace, but not for many."""

FLOAT32, HALF = PRECISIONS = ("float32", "half")
"""Of the factors of float products. With HALF, native code may round them to 16 bits."""


def require_precision(name: str) -> None:
    if name not in PRECISIONS:
        raise InputError(f"unknown precision {name!r}: choose from {', '.join(PRECISIONS)}")


def profile_named(name: str) -> Numerics:
    if isinstance(name, str) and name == GENERATING.name:
        return GENERATING
    if name not in tuple(PROFILES):
        raise InputError(f"unknown numerics {name!r}: choose from {', '.join(PROFILES)}")
    return PROFILES[name]

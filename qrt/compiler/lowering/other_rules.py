"""Importing this registers the rules that most models do without."""

# ruff: noqa: F401

from qrt.compiler.lowering import (
    backward,
    control,
    conv3d,
    creation,
    detection,
    gated_delta,
    gather,
    indexing,
    int16_softmax,
    moments,
    narrow,
    normalization,
    random,
    recurrence,
    recurrent,
    resize,
    search,
    signal_filter_bank,
    signal_frames,
    spectral,
    svdf,
    unpooling,
)

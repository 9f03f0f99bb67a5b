"""Finite differences, as the judge of backward passes."""

import numpy as np


def numeric_gradient(function, x, diff_dst, step=1e-6):
    """Of sum(function(x) * diff_dst), by central differences. x is float64."""
    nudges = step * np.eye(x.size).reshape(x.size, *x.shape)
    rises = [np.vdot(function(x + nudge) - function(x - nudge), diff_dst) for nudge in nudges]
    return np.reshape(rises, x.shape) / (2 * step)

"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), a linear attention."""

from __future__ import annotations

import numpy as np


def gated_delta_update(
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    rates: np.ndarray,
    log_decays: np.ndarray,
    state: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """What the state gives for each token's query, and the state after the last token.

    The state is [batch, head, key, value]: for each head, a matrix that maps keys to values. The
    others start with [batch, head, token]. Neighbouring heads may share their queries and keys.
    """
    sharing = values.shape[1] // keys.shape[1]
    queries, keys = queries.repeat(sharing, axis=1), keys.repeat(sharing, axis=1)
    outputs = np.empty(values.shape, np.float32)
    for token in range(values.shape[2]):
        query, key = queries[:, :, token, :, None], keys[:, :, token, :, None]
        state = state * np.exp(log_decays[:, :, token, None, None])
        recalled = (state * key).sum(axis=2)
        delta = (values[:, :, token] - recalled) * rates[:, :, token, None]
        state = state + key * delta[:, :, None]
        outputs[:, :, token] = (state * query).sum(axis=2)
    return outputs, state

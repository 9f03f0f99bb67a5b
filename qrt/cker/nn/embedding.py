"""Kernels that look up rows of a table."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from qrt.cker.nn.narrow import NarrowWeights
from qrt.cker.tensor.gather import as_rows, checked_indices, row_numbers
from qrt.on_demand import dataclass


@dataclass(frozen=True, eq=False)
class EmbeddingParams:
    table: NarrowWeights
    dtype: np.dtype


def dequantized_rows(
    params: EmbeddingParams, ids: np.ndarray, computed: np.ndarray | None = None
) -> np.ndarray:
    """`computed` are the table's levels, unless it is a constant."""
    table = params.table
    if computed is not None:
        table = replace(table, stored=as_rows(computed, 1).view(table.stored.dtype))
    rows = table.real(checked_indices(ids, table.shape[0]).ravel())
    return rows.astype(params.dtype, copy=False)


@dataclass(frozen=True, eq=False)
class SparseEmbeddingParams:
    bags: tuple[int, ...]  # the sparse tensor's shape without its last axis
    combiner: str  # "SUM", "MEAN" or "SQRTN"


def embedding_bags(
    params: SparseEmbeddingParams,
    ids: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    table: np.ndarray,
) -> np.ndarray:
    """The weighted sum of the rows in each bag, divided by the combiner's norm of its weights."""
    bags = row_numbers(indices, params.bags)
    rows = as_rows(table, 1)[checked_indices(ids, len(table))]
    sums = np.zeros((math.prod(params.bags), rows.shape[1]), np.float32)
    np.add.at(sums, bags, rows * weights[:, None])
    if params.combiner != "SUM":
        used, members = np.unique(bags, return_inverse=True)
        totals = np.zeros(len(used), np.float32)
        np.add.at(totals, members, weights if params.combiner == "MEAN" else weights * weights)
        sums[used] /= (totals if params.combiner == "MEAN" else np.sqrt(totals))[:, None]
    return sums


def lookup_sorted(
    wanted: np.ndarray, keys: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The row of each wanted key, or zeros, and whether it was found."""
    places = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    rows, found = values[places], keys[places] == wanted
    rows[~found] = b"" if rows.dtype == object else 0
    return rows, found.astype(np.uint8)

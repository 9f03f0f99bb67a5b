"""The views of tensors that a user holds."""

from __future__ import annotations

import weakref

import numpy as np

from qrt.interpreter.errors import RunError


class _Loan:
    """The base of a view. It lives as long as the view or any slice of it."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self.__array_interface__ = array.__array_interface__


class Loans(set[weakref.ref[_Loan]]):
    """A set, so that asking whether there is any takes no Python call."""

    def lend(self, array: np.ndarray) -> np.ndarray:
        loan = _Loan(array)
        self.add(weakref.ref(loan, self.discard))
        return np.asarray(loan)

    def refusal(self) -> RunError:
        return RunError(
            "an array from tensor()() is still held, and would go stale: "
            "keep the function that tensor() returns, or use get_tensor()"
        )

"""A dataclass that is finished on demand behaves like any other."""

import copy
import dataclasses
import threading
from unittest import mock

import pytest

from qrt import on_demand


def classes():
    @on_demand.dataclass(frozen=True)
    class Base:
        size: int

    @on_demand.dataclass(frozen=True)
    class Derived(Base):
        cls: int = 2

    return Base, Derived


def test_the_first_instance_finishes_a_class_and_its_bases():
    base, derived = classes()
    assert not dataclasses.is_dataclass(derived)
    value = derived(1, cls=3)
    assert dataclasses.astuple(value) == (1, 3)
    assert dataclasses.replace(value, cls=2) == copy.copy(derived(1))
    assert repr(base(4)).endswith("Base(size=4)")
    with pytest.raises(dataclasses.FrozenInstanceError):
        value.size = 0


def test_a_class_that_ctrl_c_left_half_finished_is_finished_later():
    base, _ = classes()
    with (
        mock.patch("abc.update_abstractmethods", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        base(1)
    assert base(1).size == 1


def test_a_plain_subclass_finishes_its_base():
    class Plain(classes()[0]):
        pass

    assert Plain(1).size == 1


def test_a_first_instance_does_not_wait_for_planning():
    """A module may make one as it is imported, while a thread that plans waits for that module."""
    thread = threading.Thread(target=classes()[0], args=[1])
    with on_demand.planning:
        thread.start()
        thread.join(timeout=10)
        assert not thread.is_alive()

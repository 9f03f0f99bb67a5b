import copyreg
import io
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrt
from qrt.runtime import executor as executors
from qrt.runtime import pickles
from qrt.runtime.session import Session
from qrt.runtime.state import Snapshot
from tests.runtime.models import accumulator, floats


@pytest.mark.parametrize(
    "choices", [("add", None), ("add", None, None)], ids=["before feedback", "with it"]
)
def test_version_1_opens(choices):
    snapshot = Snapshot([], {"variable/total": floats(5, 6), ("initialized", 2): True})

    class Version1(pickle.Pickler):
        def reducer_override(self, value):
            if isinstance(value, qrt.Executor):
                return executors._bound, (value._session, *choices)
            if isinstance(value, Session):
                return (
                    copyreg.__newobj__,
                    (Session,),
                    (accumulator(), ("micro", False, 3), snapshot),
                )
            return NotImplemented

    Version1(file := io.BytesIO()).dump(qrt.Executor(accumulator()))
    opened = pickle.loads(file.getvalue())
    assert opened._session.options == ("micro", False, 3, (), "float32")
    assert_array_equal(opened.run(np.ones((1, 2), "f"))[0], [[6, 7]])


def test_a_later_version_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pickles, "VERSION", pickles.VERSION + 1)
        pickled = pickle.dumps(qrt.Executor(accumulator()))
    with pytest.raises(qrt.InputError, match="upgrade qrt"):
        pickle.loads(pickled)

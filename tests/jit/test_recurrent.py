import pytest

from tests.jit.harness import assert_native
from tests.kit.recurrent import lstm

pytestmark = pytest.mark.usefixtures("isa")


@pytest.mark.parametrize("kind", ["float32", "hybrid", "int8"])
@pytest.mark.parametrize(
    ("features", "options"),
    [
        ("", {"shape": (1, 1, 1), "cells": 1}),
        ("cifg peephole", {"shape": (2, 5, 9), "cells": 17, "time_major": False, "cell_clip": 0.5}),
        ("layer_norm projection", {"shape": (3, 6), "cells": 70, "outputs": 5, "proj_clip": 0.9}),
    ],
)
def test_lstm(kind, features, options):
    assert_native(lstm(kind, features, **options), tolerance=1e-4)

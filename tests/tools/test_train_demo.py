from pathlib import Path

import numpy as np
import pytest

import qrt
from tests.kit import assert_matches_peer

MODELS = Path(__file__).parents[2] / "models"
NAMES = [f"digits_{type}.tflite" for type in ("float32", "uint8", "int8")]


@pytest.mark.parametrize("name", NAMES)
def test_the_peer_runs_the_demo_and_agrees(name):
    assert_matches_peer((MODELS / name).read_bytes())


def test_the_scripts_models_and_the_shipped_ones_read_digits(tmp_path):
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    from tools.train_demo import main

    main(["--folder", str(tmp_path), "--epochs", "3"])
    x = (digits.images[:200, :, :, None] / 8 - 1).astype(np.float32)
    for path in (folder / name for folder in (tmp_path, MODELS) for name in NAMES):
        found = qrt.Executor(path).run(x)[0].argmax(axis=1)
        assert np.mean(found == digits.target[:200]) > 0.93, path
    assert (tmp_path / "digits_sample.png").stat().st_size
    labels = "digits_labels.txt"
    assert (tmp_path / labels).read_text() == (MODELS / labels).read_text()

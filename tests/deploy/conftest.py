from pathlib import Path

import pytest

from qrt.cli import main
from qrt.compiler import pipeline
from qrt.runtime import jit


@pytest.fixture
def precompiled(tmp_path, monkeypatch, capsys):
    """Saves a model and runs `qrt compile` on it. It gives both paths."""
    pytest.importorskip("llvmlite")
    monkeypatch.chdir(tmp_path)

    def make(content, *options, name="model"):
        Path(name).write_bytes(content)
        assert main(["compile", name, "-o", f"{name}.qrtc", *options]) == 0, capsys.readouterr().err
        return name, f"{name}.qrtc"

    return make


@pytest.fixture
def no_llvm(monkeypatch):
    """Call it to go on as if llvmlite were not installed."""
    return lambda: monkeypatch.setattr(jit, "_is_installed", lambda: False)


@pytest.fixture
def no_compiler(monkeypatch):
    """Call it to make any later plan fail that is not precompiled, even one in NumPy."""
    return lambda: monkeypatch.setattr(pipeline, "compile_configured", None)

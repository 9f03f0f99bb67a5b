"""Generated code suits the system that it runs on, and qrt does without it where it must."""

import ctypes
import os
import subprocess
import sys
import threading

import pytest

from qrt import host
from qrt.compiler import llvm
from qrt.executable import Executable
from tests.kit.platforms import needs_jit


@needs_jit
def test_a_frame_of_many_pages_on_a_new_thread():
    """Windows grows a thread's stack only when its pages are touched in order."""
    header = f"{host.CALLING_CONVENTION} i64 @far(i64 %x)"
    body = """
        %frame = alloca [32768 x i64]
        store volatile i64 %x, ptr %frame
        %back = load volatile i64, ptr %frame
        ret i64 %back"""
    code = llvm.compile([llvm.module_text({header: body}, [])], host.architecture(), ())
    executable, results = Executable(code.text), []
    far = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(executable.address + code.symbols["far"])
    thread = threading.Thread(target=lambda: results.append(far(42)))
    thread.start()
    thread.join()
    assert results == [42]


PROGRAM = """
import numpy as np, qrt
x = np.linspace(-1, 1, 64).reshape(1, 8, 8, 1)
for model in ("models/digits_int8.tflite", "models/digits_uint8.tflite"):
    assert np.array_equal(*(qrt.Executor(model, jit=jit).run(x)[0] for jit in (True, False)))
"""


@pytest.fixture
def warnings_beside(tmp_path, pytestconfig):
    """What PROGRAM prints to standard error, with these files in place of installed packages."""

    def run(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        environment = {"PYTHONPATH": str(tmp_path), "QRT_CACHE_DIR": str(tmp_path / "cache")}
        child = subprocess.run(
            [sys.executable, "-W", "always::RuntimeWarning", "-c", PROGRAM],
            cwd=pytestconfig.rootpath,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )
        assert child.returncode == 0, child.stderr
        return child.stderr

    return run


@needs_jit
@pytest.mark.parametrize(
    ("version", "cause"), [("0.43.0", "0.43.0 is installed"), ("0.50.0", "no libllvmlite")]
)
def test_an_llvmlite_that_cannot_serve_gives_one_warning(version, cause, warnings_beside):
    printed = warnings_beside(
        {
            "llvmlite/__init__.py": f"__version__ = {version!r}",
            "llvmlite/utils.py": "raise OSError('no libllvmlite')",
        }
    )
    assert printed.count("RuntimeWarning: ") == 1 and cause in printed


@needs_jit
def test_code_is_compiled_and_cached_without_blake3(warnings_beside, tmp_path):
    assert warnings_beside({"blake3.py": "raise ImportError"}) == ""
    assert list((tmp_path / "cache").iterdir())

"""The cache holds executable code. Whatever is wrong with it may only cost time."""

import gc
import os
import stat
from unittest import mock

import numpy as np
import pytest

import qrt
from qrt.image import cache
from qrt.jit import compiler
from tests.kit import one_operator, tensor

pytest.importorskip("llvmlite")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    compilations()  # The driver is compiled once for the process, and not counted below.
    monkeypatch.setenv("QRT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compilations(name="x"):
    """How often a new Executor calls LLVM."""
    gc.collect()
    model = one_operator("NEG", [tensor((77,), name=name)], [tensor((77,))])
    x = np.arange(77, dtype=np.float32)
    with mock.patch.object(compiler, "compile_object", wraps=compiler.compile_object) as compile:
        np.testing.assert_array_equal(qrt.Executor(model).run(x)[0], -x)
    return compile.call_count


def test_code_is_compiled_once_whatever_the_tensors_are_called(folder):
    assert [compilations(), compilations('"; ret void }')] == [1, 0]


@pytest.mark.parametrize(
    "damage",
    [lambda code: code[:-1], lambda code: code[:200] + b"\xcc" * 9 + code[209:], lambda code: b""],
)
def test_a_damaged_file_is_replaced(folder, damage):
    compilations()
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [compilations(), compilations()] == [1, 0]


def test_a_file_under_another_name_is_not_trusted(folder):
    cache.write("a", b"code")
    (folder / "a.qrtcode").rename(folder / "b.qrtcode")
    assert cache.read("b") is None


@posix_only
def test_only_its_user_can_touch_the_cache(folder):
    compilations()
    (file,) = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, file)] == [0o700, 0o600]
    file.chmod(0o666)
    assert compilations() == 1
    with mock.patch("os.geteuid", lambda: os.getuid() + 1):
        assert compilations() == 1


def test_a_cache_that_cannot_be_written_costs_only_time(folder):
    folder.write_text("a file in the folder's place")
    assert [compilations(), compilations()] == [1, 1]


def test_the_oldest_files_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 16 * 2500)
    for age, key in enumerate(("0a", "0b", "0c")):
        cache.write(key, bytes(1000))
        os.utime(folder / f"{key}.qrtcode", (age, age))
    assert [cache.read(f"0{key}") is not None for key in "abc"] == [False, True, True]
    os.utime(folder / "0c.qrtcode", (9, 9))  # b was used later
    cache.write("0d", bytes(1000))
    assert [cache.read(f"0{key}") is not None for key in "bcd"] == [True, False, True]


def test_the_cache_stays_within_its_bound(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 50_000)
    for number in range(256):
        cache.write(f"{number:02x}", bytes(1000))
    assert 40_000 < sum(file.stat().st_size for file in folder.iterdir()) <= 50_000

"""A model stays as it was when it was loaded, whatever becomes of its file."""

import gc
import mmap
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import qrt
from qrt import cache_folder
from qrt.format import load, snapshots
from qrt.mapping import FileMapping
from tests.kit import GraphBuilder, constant, tensor
from tests.kit.containers import externalized, litertlm_file, task_file
from tests.kit.platforms import needs_posix

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

WIDTH = 300


def model_of_weight(weight):
    """A run reads the rows where the model has them, and the product's weights from the pool."""
    graph, values = GraphBuilder(), np.full((WIDTH, WIDTH), weight, "f")
    table, weights = constant(values), constant(values[1:])
    ids = graph.input(tensor((1,), "int32", signature=(-1,)))
    rows = graph.operator("GATHER", [table, ids], tensor((1, WIDTH)))
    return graph.model(graph.operator("FULLY_CONNECTED", [rows, weights, None], tensor((1, 1))))


def weight_of(executor, rows=1):
    (result,) = np.unique(executor.run(np.full(rows, WIDTH - 1, "i4"))[0])
    return np.sqrt(result / WIDTH)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    gc.collect()  # An earlier test's copy of the same model would serve.
    monkeypatch.setenv("QRT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(snapshots, "MAPPED_FROM", 0)
    return tmp_path / "cache"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").write_bytes(model_of_weight(2))
    return tmp_path / "model"


@pytest.fixture(params=["small", "cached", "cache off", "no cache folder", "nowhere to write"])
def is_mapped(request, cache, monkeypatch):
    """Each way to hold a model."""
    if request.param == "small":
        monkeypatch.setattr(snapshots, "MAPPED_FROM", 1 << 30)
    if request.param == "cache off":
        monkeypatch.setenv("QRT_MAX_CACHE_BYTES", "0")
    if request.param in ("no cache folder", "nowhere to write"):
        cache.write_text("a file in the folder's place")
    if request.param == "nowhere to write":
        monkeypatch.setenv("TMPDIR", str(cache))
        monkeypatch.setattr("tempfile.tempdir", str(cache))
        monkeypatch.setattr(snapshots, "_LARGE_TEMPORARY_FILES", str(cache))
    return request.param not in ("small", "nowhere to write")


@pytest.mark.parametrize("jit", [False, True])
def test_writing_over_a_model_changes_no_answer(path, is_mapped, jit):
    executor = qrt.Executor(path, jit=jit)
    path.write_bytes(model_of_weight(3))
    assert weight_of(executor) == 2
    assert weight_of(qrt.Executor(path, jit=jit)) == 3
    path.write_bytes(b"")
    assert [weight_of(executor, rows) for rows in (1, 5)] == [2, 2]
    path.write_bytes(model_of_weight(2))
    assert weight_of(qrt.Executor(path, jit=jit)) == 2


def test_a_large_model_takes_no_memory_of_its_own(path, is_mapped):
    first, second = load(path), load(shutil.copy(path, f"{path}2"))
    assert isinstance(first.content.obj, FileMapping) == is_mapped
    assert first.content.obj is second.content.obj


@needs_linux
@pytest.mark.parametrize(("file_system", "is_copied"), [("squashfs", False), ("overlay", True)])
def test_only_a_file_that_cannot_change_is_mapped_itself(
    path, cache, monkeypatch, file_system, is_copied
):
    device, mounts = path.stat().st_dev, path.with_name("mounts")
    mounts.write_text(
        "20 1 9999:1 / /opt ro - erofs /dev/loop1 ro\n"
        f"21 1 {os.major(device)}:{os.minor(device)} / / ro shared:1 - {file_system} image ro\n"
    )
    monkeypatch.setattr(snapshots, "_MOUNTS", mounts)
    model = load(path)
    assert cache.exists() == is_copied
    assert (str(path) in Path("/proc/self/maps").read_text()) != is_copied
    assert weight_of(qrt.Executor(model, jit=False)) == 2


def files_of(kind, weight):
    content, weights = externalized(model_of_weight(weight))
    return {
        "weights": {"model": content, "tflite_weights": weights},
        "task": {"model": task_file({"a.tflite": model_of_weight(weight)})},
        "litertlm": {"model": litertlm_file({"TF_LITE_A": content, "TF_LITE_A.weights": weights})},
    }[kind]


@pytest.mark.parametrize("kind", ["weights", "task", "litertlm"])
def test_writing_over_weights_or_a_container_changes_no_answer(tmp_path, kind):
    executors = []
    for weight in 2, 3:
        for name, content in files_of(kind, weight).items():
            (tmp_path / name).write_bytes(content)
        executors.append(qrt.Executor(tmp_path / "model"))
    assert [*map(weight_of, executors)] == [2, 3]


def test_a_change_between_the_samples_that_name_a_copy_is_seen(path, monkeypatch):
    monkeypatch.setattr(snapshots, "_name", lambda *_: "the same")
    first = qrt.Executor(path)
    path.write_bytes(model_of_weight(3))
    assert [weight_of(first), weight_of(qrt.Executor(path))] == [2, 3]


def test_a_file_that_changes_while_it_is_read_is_refused(path, is_mapped, monkeypatch):
    def name_and_truncate(*_):
        os.truncate(path, 1000)
        return "name"

    monkeypatch.setattr(snapshots, "_name", name_and_truncate)
    with pytest.raises(qrt.ModelError, match="changed while it was being read"):
        load(path)


def test_bytes_that_can_change_are_copied(path):
    content = bytearray(model_of_weight(2))
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        executors = [qrt.Executor(x) for x in (content, memoryview(content).toreadonly(), mapped)]
        file.write(model_of_weight(3))
    content[:] = model_of_weight(3)
    assert [*map(weight_of, executors)] == [2, 2, 2]


def test_emptying_the_cache_changes_no_answer(path):
    assert weight_of(executor := qrt.Executor(path)) == 2
    cache_folder.trim(0)
    assert [weight_of(executor, rows) for rows in (1, 5)] == [2, 2]


def test_a_damaged_copy_is_replaced(path, cache):
    load(path)
    gc.collect()
    (copy,) = cache.iterdir()
    copy.write_bytes(model_of_weight(3))
    assert weight_of(qrt.Executor(path)) == 2
    assert copy.read_bytes() == path.read_bytes()


def test_a_copy_leaves_the_cache_room_for_packed_weights(path, cache, monkeypatch):
    monkeypatch.setattr(qrt.limits, "cache_bytes", 2 * path.stat().st_size)
    assert isinstance(load(path).content.obj, FileMapping)
    assert not cache.exists()


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a tmpfs")
def test_a_temporary_copy_is_not_put_on_tmpfs(path, monkeypatch):
    monkeypatch.setenv("QRT_MAX_CACHE_BYTES", "0")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        executor = qrt.Executor(path)
        assert folder not in Path("/proc/self/maps").read_text()
        assert weight_of(executor) == 2


def test_a_file_that_is_no_model_is_not_copied(path, cache):
    path.write_bytes(bytes(range(256)) * 1000)
    with pytest.raises(qrt.ModelError, match=r"not a \.tflite"):
        load(path)
    assert not cache.exists()


@needs_posix
def test_a_device_is_refused():
    with pytest.raises(qrt.ModelError, match="a pipe or a device"):
        load(os.devnull)


@needs_linux
def test_executors_hold_no_file_descriptors(path, is_mapped):
    before, executors = len(os.listdir("/proc/self/fd")), []
    for weight in 4, 5, 6:
        path.write_bytes(model_of_weight(weight))
        executors.append(qrt.Executor(path))
        assert weight_of(executors[-1]) == weight
    assert len(os.listdir("/proc/self/fd")) <= before

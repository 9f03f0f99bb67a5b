"""A model that is given as bytes may be a secret, so none of it goes to a disk."""

import gc
import os
import pickle
import tempfile
from unittest import mock

import numpy as np
import pytest

import qrt
from qrt.bundle import cache
from qrt.compiler import pipeline
from qrt.format import snapshots
from qrt.interpreter import CompiledModel, Interpreter
from tests.kit import constant, one_operator, tensor
from tests.kit.containers import litertlm_file
from tests.kit.language import Network
from tests.kit.platforms import needs_jit

pytestmark = needs_jit

X = np.ones((1, 300), "f")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    gc.collect()
    monkeypatch.setenv("QRT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "MEMORY", cache._Memory())
    monkeypatch.setattr(snapshots, "MAPPED_FROM", 0)
    return tmp_path / "cache"


def dense():
    weights = constant(np.random.default_rng(0).normal(size=(300, 300)).astype("f"))
    return one_operator("FULLY_CONNECTED", [tensor((1, 300)), weights, None], [tensor((1, 300))])


def run_compiled_model(content):
    model = CompiledModel.from_buffer(content)
    model.run_by_index(0, model.create_input_buffers(0), model.create_output_buffers(0))


def run_from_memfd(content):
    if not hasattr(os, "memfd_create"):
        pytest.skip("needs memfd_create")
    with open(os.memfd_create("model"), "wb", buffering=0) as file:
        file.write(content)
        qrt.Executor(f"/proc/self/fd/{file.fileno()}").run(X)


def generate(model):
    return [*qrt.Generator(model).tokens([1], max_tokens=1)]


LANGUAGE_MODEL = litertlm_file(Network(separate_embedder=True, prefills=(4,)).models())
USES = {
    "bytes": lambda content: qrt.Executor(content).run(X),
    "bytearray": lambda content: qrt.Executor(bytearray(content)).run(X),
    "pickled": lambda content: pickle.loads(pickle.dumps(qrt.Executor(content))).run(X),
    "Interpreter": lambda content: Interpreter(model_content=content).allocate_tensors(),
    "CompiledModel": run_compiled_model,
    "memfd": run_from_memfd,
    "Generator": lambda _: generate(LANGUAGE_MODEL),
    "Trainer": lambda content: qrt.Trainer(content, loss="mean_squared_error").step(X, X),
}


def temporary_files(use, *arguments):
    with mock.patch("tempfile.TemporaryFile", wraps=tempfile.TemporaryFile) as opened:
        use(*arguments)
    return opened.call_count


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_nothing_is_written(use, folder):
    assert temporary_files(use, dense()) == 0
    assert not folder.exists()


def test_quantizing_spools_only_the_samples_and_their_outputs(folder, tmp_path):
    samples = np.random.default_rng(0).normal(size=(20, 300)).astype("f")
    assert temporary_files(qrt.quantize, dense(), samples) == 1
    assert not folder.exists()
    (path := tmp_path / "model.tflite").write_bytes(dense())
    assert temporary_files(qrt.quantize, path, samples) > 1


def plans(model):
    gc.collect()
    with mock.patch.object(
        pipeline, "compile_configured", wraps=pipeline.compile_configured
    ) as spy:
        qrt.Executor(model).run(X)
    count = spy.call_count
    spy.reset_mock()  # It holds what it was called with.
    return count


def test_a_process_compiles_it_once():
    assert [plans(dense()), plans(dense())] == [1, 0]


def test_the_same_model_by_its_path_is_cached_and_serves_its_bytes(tmp_path, monkeypatch):
    (path := tmp_path / "model.tflite").write_bytes(dense())
    in_use = qrt.Executor(dense())
    in_use.run(X)
    assert [plans(path), plans(path)] == [1, 0]
    monkeypatch.setattr(cache, "MEMORY", cache._Memory())
    assert plans(dense()) == 0


def test_every_model_of_a_container_on_disk_is_cached(tmp_path):
    (path := tmp_path / "model.litertlm").write_bytes(LANGUAGE_MODEL)
    with mock.patch.object(cache.MEMORY, "write") as write:
        generate(path)
    assert not write.called


def test_memory_keeps_the_newest_entries_within_its_bound(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_MEMORY_BYTES", 3000)
    for key in "abbc":
        cache.MEMORY.write(key, [key.encode() * 600, np.zeros(100, "i4")])
    assert cache.MEMORY.read("a") is None
    assert [cache.MEMORY.read(key).tobytes() for key in "bc"] == [
        key * 600 + bytes(400) for key in (b"b", b"c")
    ]

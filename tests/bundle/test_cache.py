"""The cache holds executable code and weights. Whatever is wrong with it may only cost time."""

import gc
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import qrt
from qrt.bundle import keys
from qrt.bundle.cache import DISK
from qrt.compiler import libllvm, pipeline
from qrt.compiler.kernels.packing import Pack
from tests.kit import GraphBuilder, constant, one_operator, tensor

pytest.importorskip("llvmlite")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")

X = np.ones((1, 300), "f")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    qrt.Executor(saved(dense(-1))).run(X)  # The driver is compiled once for the process.
    monkeypatch.setenv("QRT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def dense(weight, name="x"):
    weights = constant(np.full((300, 300), weight, "f"))
    return one_operator(
        "FULLY_CONNECTED", [tensor((1, 300), name=name), weights, None], [tensor((1, 300))]
    )


def saved(content):
    """Only a model that is on a disk is cached there."""
    Path("saved.tflite").write_bytes(content)
    return "saved.tflite"


def work(model=None, weight=1, x=X, **options):
    """How often a new Executor plans, packs and calls LLVM."""
    gc.collect()
    with (
        mock.patch.object(
            pipeline, "compile_configured", wraps=pipeline.compile_configured
        ) as plans,
        mock.patch.object(Pack, "fold", autospec=True, side_effect=Pack.fold) as packs,
        mock.patch.object(libllvm, "generate", wraps=libllvm.generate) as compiles,
    ):
        np.testing.assert_array_equal(
            qrt.Executor(model or saved(dense(weight)), **options).run(x)[0], 300 * weight
        )
    counts = plans.call_count, packs.call_count, compiles.call_count
    for spy in plans, packs:
        spy.reset_mock()  # They hold what they were called with.
    return counts


EVERYTHING, NOTHING = (1, 1, 1), (0, 0, 0)


def test_a_warm_start_neither_plans_nor_packs_nor_compiles():
    assert [work(), work()] == [EVERYTHING, NOTHING]


def test_code_is_compiled_once_whatever_the_weights_and_the_names_are():
    assert [work(), work(saved(dense(2, '"; ret void }')), 2)] == [EVERYTHING, (1, 1, 0)]


def test_weights_are_packed_once_for_all_shapes_and_operators():
    weight = 2049  # which float16 cannot hold, or a single row would have its own narrow copy
    graph, weights = GraphBuilder(), constant(np.full((300, 300), weight, "f"))
    x = graph.input(tensor((1, 300), signature=(-1, 300)))
    products = [
        graph.operator("FULLY_CONNECTED", [x, weights, None], tensor((1, 300))) for _ in range(3)
    ]
    model = saved(graph.model(*products))
    assert [work(model, weight, X.repeat(rows, 0))[1] for rows in (1, 50, 7)] == [1, 0, 0]


def test_a_model_that_is_changed_in_place_is_not_mistaken(tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(dense(1))
    work(path)
    gc.collect()
    before = path.stat()
    with open(path, "r+b") as file:
        file.write(dense(2))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert work(path, weight=2) == (1, 1, 0)


def test_other_limits_and_options_have_their_own_images(monkeypatch):
    work()
    assert work(numerics="litert") == (1, 0, 0)
    monkeypatch.setenv("QRT_MAX_ARENA_BYTES", "100")
    with pytest.raises(qrt.LimitError, match="arena bytes"):
        work()


def test_a_custom_operator_that_is_registered_again_is_not_mistaken():
    graph = GraphBuilder()
    repeated = graph.operator("Repeat", [tensor((2,))], tensor((2,)))
    model = saved(graph.model(graph.operator("NEG", [repeated], tensor((2,)))))
    for count in 2, 3:
        qrt.register_operator(
            "Repeat", lambda _, x, n=count: x.repeat(n), shapes=lambda _, n=count: [(2 * n,)]
        )
        assert qrt.Executor(model).run(np.ones(2, "f"))[0].tolist() == [-1] * 2 * count


SCRIPT = """if True:
    import sys, numpy as np, qrt
    print(qrt.Executor(sys.argv[1]).run(np.ones(2, "f"))[0][0], *sys.modules)
"""


def test_a_warm_process_imports_no_planner_until_qrt_changes(tmp_path):
    package = shutil.copytree(Path(qrt.__file__).parent, tmp_path / "qrt")
    (tmp_path / "model.tflite").write_bytes(one_operator("NEG", [tensor((2,))], [tensor((2,))]))

    def run():
        command = [sys.executable, "-c", SCRIPT, "model.tflite"]
        result, *modules = subprocess.check_output(command, cwd=tmp_path, text=True).split()
        heavy = (
            "llvmlite",
            "qrt.compiler",
            "qrt.cker",
            "qrt.planning.configure",
            "qrt.backend_cpu.layer",
        )
        return float(result), any(module.startswith(heavy) for module in modules)

    assert [run(), run()] == [(-1, True), (-1, False)]
    rules = package / "compiler/lowering/elementwise.py"
    rules.write_text(rules.read_text("utf-8").replace("operator.neg", "abs"), "utf-8")
    assert run() == (1, True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-300],
        lambda data: data[:-270] + b"\xcc" * 9 + data[-261:],
        lambda data: b"",
    ],
    ids=["cut", "changed", "empty"],
)
def test_any_damaged_file_is_replaced(folder, damage):
    work()
    files = sorted(folder.iterdir(), key=os.path.getsize)
    for file in files:
        gc.collect()
        file.write_bytes(damage(file.read_bytes()))
        work()
    assert work() == NOTHING
    gc.collect()
    files[-1].write_bytes(damage(files[-1].read_bytes()))  # the packed weights
    assert work()[:2] == (1, 1)


def test_a_file_under_another_name_is_not_trusted(folder):
    DISK.write("a", [b"code"])
    assert DISK.read("a").tobytes() == b"code"
    (folder / "a.qrtcode").rename(folder / "b.qrtcode")
    assert DISK.read("b") is None


@posix_only
def test_only_its_user_can_touch_the_cache(folder):
    work()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    for file in folder.iterdir():
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        file.chmod(0o666)
    assert work() == EVERYTHING
    with mock.patch("os.geteuid", lambda: os.getuid() + 1):
        assert work() == EVERYTHING


@pytest.mark.parametrize("home", ["~", "$HOME"])
def test_the_folder_may_start_at_home(tmp_path, monkeypatch, home):
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    monkeypatch.setenv("QRT_CACHE_DIR", f"{home}/cache")
    work()
    assert any((tmp_path / "home/cache").iterdir()) and not Path(home).exists()


@posix_only
@pytest.mark.parametrize("setting", ["", "~/cache", "$HOME/cache", "${XDG_CACHE_HOME}/qrt"])
def test_without_a_home_there_is_no_cache(monkeypatch, setting):
    monkeypatch.setenv("QRT_CACHE_DIR", setting)
    for variable in "HOME", "XDG_CACHE_HOME":
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("pwd.getpwuid", mock.Mock(side_effect=KeyError))
    assert work() == EVERYTHING
    assert os.listdir() == ["saved.tflite"]


def test_a_cache_that_cannot_be_written_costs_only_time(folder):
    folder.write_text("a file in the folder's place")
    assert [work(), work()] == [EVERYTHING] * 2


def test_with_the_cache_off_executors_still_share_an_image(folder, monkeypatch):
    monkeypatch.setenv("QRT_MAX_CACHE_BYTES", "0")
    first = qrt.Executor(saved(dense(1)))
    first.run(X)
    assert work() == NOTHING
    del first
    assert work() == EVERYTHING
    assert not folder.exists()


def test_the_oldest_files_make_room(folder, monkeypatch):
    monkeypatch.setattr(qrt.limits, "cache_bytes", 3000)
    for age, key in enumerate("abc"):
        DISK.write(key, [bytes(1000)])
        os.utime(folder / f"{key}.qrtcode", (age, age))
    assert [DISK.read(key) is not None for key in "abc"] == [False, True, True]
    os.utime(folder / "c.qrtcode", (9, 9))  # b was used later
    DISK.write("d", [bytes(1000)])
    assert [DISK.read(key) is not None for key in "bcd"] == [True, False, True]


def test_the_cache_stays_within_its_bound(folder, monkeypatch):
    monkeypatch.setattr(qrt.limits, "cache_bytes", 50_000)
    for number in range(100):
        DISK.write(keys.key_of(number), [bytes(1000)])
    assert 45_000 < sum(file.stat().st_size for file in folder.iterdir()) <= 50_000

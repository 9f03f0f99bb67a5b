"""qrt runs natively from a zip, and a freezer such as PyInstaller sees all that it needs."""

import ast
import errno
import importlib
import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import qrt
from qrt.bundle import release
from qrt.bundle.file import open_precompiled
from qrt.cli import main

PACKAGE = Path(qrt.__file__).parent
ROOT = Path(__file__).parents[1]


def module_name(file):
    parts = file.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


TREES = {module_name(file): ast.parse(file.read_bytes()) for file in PACKAGE.rglob("*.py")}


def imported_by_statements(*roots):
    """As a freezer finds them: it follows every import statement, whether or not it would run."""
    found, waiting = set(), list(roots)
    while waiting:
        if (name := waiting.pop()) in found:
            continue
        found.add(name)
        waiting.append(name.rpartition(".")[0])
        for node in ast.walk(TREES[name]) if name in TREES else ():
            if isinstance(node, ast.Import):
                waiting += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                waiting += [f"{node.module}.{alias.name}" for alias in node.names]
    return found


def imported_by_name(module):
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
            function, name = ast.unparse(node.func), node.args[0].value
            if function in ("on_demand.module", "on_demand.Module", "library"):
                yield name


@pytest.mark.parametrize("root", ["qrt", "qrt.interpreter", "qrt.cli"])
def test_import_statements_reach_all_that_is_imported_by_name(root):
    seen = imported_by_statements(root)
    needed = {name for name in TREES if name.startswith(root) and root != "qrt"}
    needed |= {name for module in seen & TREES.keys() for name in imported_by_name(module)}
    assert not needed - seen, "no import statement names these: see qrt/on_demand.py"


def test_every_module_of_operators_or_rules_is_imported_to_register_them():
    program = """
import sys
from qrt.backend_cpu import common_operators, operators
from qrt.compiler.lowering import attention, other_rules
print(*sys.modules)
"""
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    modules = {
        name for name in TREES if name.startswith(("qrt.backend_cpu", "qrt.compiler.lowering"))
    }
    assert not modules - set(imported)


def test_the_jit_imports_nothing_that_only_microcontrollers_need(tmp_path):
    program = """
import sys, qrt
qrt.Executor(sys.argv[1]).run([[[[0.0]] * 8] * 8])
print(*sys.modules)
"""
    command = [sys.executable, "-c", program, ROOT / "models/digits_int8.tflite"]
    empty_cache = {**os.environ, "QRT_CACHE_DIR": str(tmp_path)}
    imported = subprocess.check_output(command, env=empty_cache, text=True).split()
    theirs = ("targets.scalar", "cursors", "halves_rescale", "formulas", "overlap", "pressure")
    assert "qrt.compiler.pipeline" in imported
    assert not [name for name in imported if name.startswith("qrt") and name.endswith(theirs)]


def test_pyinstaller_finds_the_hook_and_the_hook_finds_its_files():
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    module, function = project["entry-points"]["pyinstaller40"]["hook-dirs"].split(":")
    (folder,) = getattr(importlib.import_module(module), function)()
    files = [Path(file) for file, _ in runpy.run_path(f"{folder}/hook-qrt.py")["datas"]]
    assert all(file.is_file() for file in files)
    assert {file.suffix for file in files} == {".tflite", ".png", ".py"}


def test_a_frozen_program_is_its_own_key(tmp_path, monkeypatch):
    monkeypatch.setattr(release, "__file__", str(tmp_path / "absent.pyc"))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "program"))
    found = []
    for content in b"one", b"two", b"one":
        (tmp_path / "program").write_bytes(content)
        found.append(release._checksum.__wrapped__())
    assert found[0] == found[2] != found[1]


def test_only_modules_that_plan_tell_a_release(tmp_path, monkeypatch):
    monkeypatch.setattr(release, "_PACKAGE", str(tmp_path))

    def checksum_with(name, content=b"pass\n"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
        return release._checksum.__wrapped__()

    first = checksum_with("limits.py")
    assert checksum_with("limits.py", b"pass\r\n") == first
    for name in "._limits.py", ".ipynb_checkpoints/limits.py", "cli/options.py":
        assert checksum_with(name) == first
    assert checksum_with("compiler/new.py") != first


def test_a_compiled_file_that_may_not_be_seen_is_not_called_absent(monkeypatch):
    def denied(path):
        raise PermissionError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch, pytest.raises(qrt.InputError, match="Permission denied"):
        patch.setattr(os, "stat", denied)  # Root would see into any folder.
        open_precompiled("private/model.qrtc")


def test_a_command_names_the_library_that_a_small_install_lacks(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert main(["run"]) == 1
    assert capsys.readouterr().err.endswith("error: a library is missing: pip install pillow\n")


def test_from_a_zip_it_compiles_and_caches_until_the_zip_changes(tmp_path):
    pytest.importorskip("llvmlite")
    archive = shutil.make_archive(str(tmp_path / "vendored"), "zip", PACKAGE.parent, "qrt")
    with zipfile.ZipFile(archive, "a") as wheel:
        for file in (ROOT / "models").glob("digits*"):
            wheel.write(file, f"qrt/models/{file.name}")
    environment = os.environ | {"PYTHONPATH": archive, "QRT_CACHE_DIR": str(tmp_path / "cache")}

    def output_of(program):
        command = [sys.executable, "-c", f"import sys, qrt.cli; {program}"]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    demo = "print(qrt.cli.main(['run']), qrt.__file__, 'llvmlite' in sys.modules)"
    key = "; print(qrt.bundle.release.release())"
    *_, status, file, has_compiled, first_key = output_of(demo + key)
    assert (status, has_compiled) == ("0", "True") and "vendored.zip" in file
    assert first_key == release.release()  # as from a folder
    assert output_of(demo + key)[-2:] == ["False", first_key]
    with zipfile.ZipFile(archive, "a") as wheel:
        wheel.writestr("qrt/compiler/new.py", "")
    assert output_of("pass" + key) != [first_key]
